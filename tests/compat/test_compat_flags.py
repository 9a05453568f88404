"""`theano.config`, `THEANO_FLAGS` and `.theanorc`."""

import os

import pytest

import graphc
from graphc.backends import devices
from graphc.compat import config as theano_config
from graphc.compat.config import change_flags, config
from tests.support import run_python

RC = "[global]\nfloatX = float32\ndevice = cpu\n\n[nvcc]\nfastmath = True\n[dnn.conv]\nalgo_fwd = time_once\n"


@pytest.fixture(autouse=True)
def read(monkeypatch, tmp_path):
    """Reads flags as the first `import theano` does, and forgets them afterwards."""
    monkeypatch.setattr(theano_config, "_values", {})
    for name in ("device", "floatX", "cache_dir"):
        monkeypatch.setattr(graphc.config, name, getattr(graphc.config, name))

    def read(flags="", files=(), own=""):
        paths = [tmp_path / f"rc{number}" for number in range(len(files))]
        for path, content in zip(paths, files, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        monkeypatch.setenv("THEANORC", os.pathsep.join(map(str, [*paths, tmp_path / "absent"])))
        monkeypatch.setenv("THEANO_FLAGS", flags)
        monkeypatch.setenv("GRAPHC_FLAGS", own)
        theano_config.read_flags()

    return read


@pytest.mark.parametrize(
    "content",
    [
        RC,
        RC.replace("\n", "\r\n").encode("utf-8-sig"),
        RC.encode("utf-16"),
        (RC + "# cut short").encode("utf-16")[:-1],
        "# a form feed\x0cor a separator\u2028ends no comment\n" + RC,
        ("# café\n" + RC).encode("cp1252"),
        RC.replace(" = ", ":").replace("floatX", "floatx").replace("global", "Global").replace("cpu", "CPU"),
        RC.replace("float32", "'float32'  # faster").replace("cpu", "cpu ; or gpu"),
        RC.replace("\ndevice", "\n    device").removeprefix("[global]"),
        "[global]\nfloatX = float64\n[blas]\nldflags = -L/lib\n  -lblas\n" + RC,
        RC.replace("\n\n", "\n[mode]=FAST_RUN\n"),
        RC.replace("floatX = float32", "precision = float32\nfloatX = %(precision)s"),
        "[DEFAULT]\nfloatX = float32\nrem as on Windows\n"
        + RC.replace("floatX = float32", "compiledir_format = C:\\50%"),
    ],
)
def test_theanorc_is_read_however_it_was_saved(content, read):
    read(files=[content])
    assert (graphc.config.floatX, graphc.config.device) == ("float32", "cpu")
    assert config.nvcc.fastmath is True and config.dnn.conv.algo_fwd == "time_once"


def test_later_sources_override_earlier_ones(read, monkeypatch):
    monkeypatch.setenv("USER", "ada")
    second = "[global]\nbase_compiledir = /scratch/%(user)s\n[nvcc]\nfastmath = False"
    read(" floatX = float64, gcc.cxxflags='-Wl,-s',,lib.cnmem=0.8", [RC, second], own="device=numpy")
    assert (graphc.config.floatX, graphc.config.device) == ("float64", "numpy")
    assert graphc.config.cache_dir == "/scratch/ada/graphc"
    assert (config.nvcc.fastmath, config.gcc.cxxflags, config.lib.cnmem) == (False, "-Wl,-s", 0.8)


@pytest.mark.parametrize(
    "flag",
    ["cast_policy=numpy+floatX", "int_division=floatX", "floatX=float16", "optimizer"],
)
def test_a_flag_that_theano_took_and_graphc_cannot_obey_is_warned_about(read, flag):
    with pytest.warns(UserWarning, match=flag.partition("=")[0]):
        read(flag)
    assert graphc.config.floatX == ("float32" if "float16" in flag else "float64")


def test_a_bad_flag_is_placed(read):
    with pytest.raises(ValueError, match=r"rc0, line 2: floatX must be float32 or float64, got 'single'"):
        read(files=["[global]\nfloatX = single"])
    with pytest.raises(ValueError, match=r"rc0, line 2: expected .* got 'device gpu'"):
        read(files=["[global]\ndevice gpu"])
    with pytest.raises(ValueError, match="THEANO_FLAGS: device must be cpu, gpu"):
        read("device=tpu")
    with pytest.warns(UserWarning, match="THEANO_FLAGS: the flag flaotX is unknown"):
        read("flaotX=float32")


@pytest.mark.parametrize("name", ["force_device", "profile", "NanGuardMode.inf_is_error"])
def test_a_misspelt_boolean_is_an_error_where_it_matters(read, name):
    with pytest.raises(ValueError, match=f"THEANO_FLAGS: {name} must be True or False, got 'Ture'"):
        read(f"{name}=Ture")
    for text, value in {"TRUE": True, "off": False, "1": True, "False": False}.items():
        read(f"{name}={text},openmp=Ture")
        assert getattr(config, name) is value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("device = gpu" + "9" * 5000, "line 1: device must be"),
        ("device = gpu\u0663", "line 1: device must be"),
        ("compiledir = " + "${" * 200_000, "line 1: cache_dir must be a folder"),
        ("[" + " " * 100_000 + "a", "line 1: expected"),
        (RC.encode("utf-16-le"), "is not text"),
        ("#" * (2**20 + 1), "longer than 1,048,576 bytes"),
    ],
    ids=range(6),
)
def test_a_wild_theanorc_gives_a_short_error(read, content, message):
    with pytest.raises(ValueError, match=f"rc0.*{message}") as caught:
        read(files=[content])
    assert len(str(caught.value)) < 400


def test_long_values_and_files_that_cannot_be_read_do_no_harm(read, monkeypatch):
    read(f"traceback.limit={'9' * 5000},gcc.cxxflags={'a' * 10**6}")
    assert len(config.gcc.cxxflags) == 10**6

    def refuse(path, mode):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(theano_config.flags, "open", refuse, raising=False)
    with pytest.warns(UserWarning, match=r"rc0 cannot be read \(Permission denied\)"):
        read(files=[RC])
    monkeypatch.setenv("THEANORC", os.pathsep.join(["~nobody-at-all/rc", "a" * 5000]))
    assert len(list(theano_config.flags.given())) == 0


def test_a_folder_in_theanorc_keeps_its_name_in_an_ascii_locale(tmp_path):
    (tmp_path / "rc").write_bytes(os.fsencode(f"compiledir = {tmp_path}/") + "café".encode())
    script = "from graphc.compat import config as c; c.read_flags(); c.cache.trusted_folder(create=True)"
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "GRAPHC_FLAGS": "", "THEANORC": str(tmp_path / "rc")}
    run_python("-c", script, environment=locale)
    assert "café".encode() in os.listdir(os.fsencode(tmp_path))


def test_a_missing_gpu_is_a_warning_unless_it_is_forced(read, monkeypatch):
    def choose(name):
        raise graphc.DeviceError(f"there is no {name}")

    monkeypatch.setattr(devices, "choose", choose)
    with pytest.warns(UserWarning, match="device=gpu1 cannot be used.*there is no cuda:1"):
        read("device=gpu1")
    assert (config.device, graphc.config.device) == ("gpu1", "cpu")
    with pytest.raises(graphc.DeviceError):
        read("device=cuda,force_device=True")


@pytest.mark.cuda
def test_device_gpu_means_cuda(read):
    read("device=gpu")
    assert (config.device, graphc.function([], []).device) == ("gpu", "cuda:0")


def test_flags_can_be_changed_for_a_while():
    config.warn.subtensor_merge_bug = True
    with change_flags({"warn.subtensor_merge_bug": False}, floatX="float32", compute_test_value="raise"):
        assert graphc.tensor.vector().dtype == "float32" and not config.warn.subtensor_merge_bug
        assert graphc.config.compute_test_value == "raise"
    assert (config.floatX, config.compute_test_value, config.warn.subtensor_merge_bug) == (
        "float64",
        "off",
        True,
    )
    assert (
        change_flags(mode="FAST_COMPILE")(lambda: config.mode)() == "FAST_COMPILE" and config.mode == "Mode"
    )


def test_a_program_may_set_its_flags_before_it_imports_theano(tmp_path):
    (tmp_path / "old.py").write_text(
        "import os\nos.environ['THEANO_FLAGS'] = 'floatX=float32,device=gpu'\nimport theano\n"
        "print(theano.tensor.matrix().dtype, theano.gpuarray.pygpu_activated, theano.function([], []).device)"
    )
    done = run_python("-m", "graphc", "run", "old.py", flags="device=numpy", cwd=tmp_path)
    assert done.stdout.split() == ["float32", "True", "numpy"]
