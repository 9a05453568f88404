import json
import os
import signal
import struct

import numpy as np
import pytest
import safetensors.numpy as safetensors

import graphc
import graphc.tensor as T
from graphc import nn, optim
from graphc.graph.types import DTYPES
from graphc.tensor.random import RandomStreams
from tests.support import ROOT, run_python


def training(device, seed):
    nn.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 1))
    masks = model.random_state()  # before there are any
    x, noise = T.fmatrix("x"), RandomStreams(seed)
    loss = T.sqr(model(x + noise.normal(x.shape, dtype="float32")) - 1).mean()
    optimiser = optim.Adam(model.parameters(), 0.01)
    step = graphc.function([x], loss, updates=optimiser.updates(loss), device=device)
    return step, {"model": model, "optimiser": optimiser, "dropout": masks, "noise": noise}


def test_a_resumed_run_gives_the_bits_of_an_unbroken_one(device, rng, tmp_path):
    batches = rng.normal(size=(6, 5, 6)).astype("float32")

    def finish(step, state, name):
        losses = [step(batch).tobytes() for batch in batches[3:]]
        graphc.save(state, tmp_path / name)
        return losses, (tmp_path / name).read_bytes()

    step, state = training(device, 1)
    for batch in batches[:3]:
        step(batch)
    state["optimiser"].lr /= 2
    graphc.save(state, tmp_path / "half")
    unbroken = finish(step, state, "unbroken")

    step, state = training(device, 2)
    graphc.load(state, tmp_path / "half")
    assert finish(step, state, "resumed") == unbroken
    with pytest.warns(UserWarning, match=r"also has `dropout\.3\.streams\.0`, for which"):
        graphc.load(state | {"dropout": {}}, tmp_path / "half")
    assert finish(step, state, "without the masks") != unbroken


def test_the_file_is_plain_safetensors_with_a_version(tmp_path):
    values = {dtype: np.arange(6).reshape(2, 3).astype(dtype).T for dtype in (*DTYPES, "float16")}
    values |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3)), "é/名": np.array([np.nan])}
    graphc.save({name: graphc.shared(x, borrow=True) for name, x in values.items()}, path := tmp_path / "a b")
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    assert header.pop("__metadata__") == {"graphc_format_version": "1"} and header.keys() == values.keys()
    state = {name: graphc.shared(np.ones_like(x)) for name, x in values.items()}
    graphc.load(state, path)
    for name, x in values.items():
        assert data[8 + length :][slice(*header[name]["data_offsets"])] == x.tobytes()
        assert header[name]["shape"] == list(x.shape)
        np.testing.assert_array_equal(state[name].get_value(), x, strict=True)


def test_the_file_of_format_version_1_opens():
    """Every release must pass this, with the file as it is."""
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout())
    model(T.fmatrix())
    optimiser, noise, epoch = optim.Adam(model.parameters()), RandomStreams(), graphc.shared(0)
    noise.uniform(())
    state = {"model": model, "optimiser": optimiser, "dropout": model.random_state(), "noise": noise}
    graphc.load(state | {"epoch": epoch}, ROOT / "tests/formats/checkpoint-1.safetensors")
    assert model[0].weight.get_value().tolist() == [[0, 1], [2, 3], [4, 5]]
    assert model[1].running_var.get_value().tolist() == [0, 1, 2]
    assert (optimiser.lr, epoch.get_value()) == (0.25, 7)
    assert optimiser.state_dict()["0.square"].tolist() == [[0, 1], [2, 3], [4, 5]]
    draws = [*model.random_state().state().values(), *noise.state().values()]
    assert [x.get_value().tolist() for x in draws] == [[0, 1], [0, 1]]


def test_pytorchs_files_load_with_their_narrow_floats_counts_and_tied_weights(tmp_path):
    import torch
    from safetensors.torch import save_file

    theirs = torch.nn.Sequential(torch.nn.Linear(3, 3).bfloat16(), torch.nn.BatchNorm1d(3).half())
    theirs.append(theirs[0])
    ours = nn.Sequential(tied := nn.Linear(3, 3), nn.BatchNorm1d(3), tied)
    values = {name: x.clone() for name, x in theirs.state_dict().items() if name != "0.bias"}
    save_file(values, tmp_path / "theirs")
    graphc.load(ours, tmp_path / "theirs")
    for name, x in ours.state_dict().items():
        np.testing.assert_array_equal(x, theirs.state_dict()[name].float().numpy(), strict=True)


A = np.ones(3, "float32")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"a": A, "c": A}, "lacks `b`; it has `c`, which the state lacks"),
        ({"a": A, "b": A[:2]}, r"`b` has shape \(3,\), but in .* it has shape \(2,\)"),
        ({"a": A, "b": np.full(3, 0.1)}, "`b` is float32, which cannot hold the float64 values"),
        ({"a": A, "b": A.astype("complex64")}, "`b` in .* is C64"),
        ("2", "format version 2, which needs a later graphc"),
        (b"PK\x03\x04 a zip, as torch.save writes", "is not a safetensors file"),
        (slice(-1), "is cut off"),
        (slice(20), "is cut off or damaged: it has 20 bytes"),
        (slice(0), "is cut off"),
    ],
)
def test_a_file_that_does_not_fit_says_why_and_changes_nothing(tmp_path, contents, message):
    if isinstance(contents, dict):
        contents = safetensors.save(contents)
    elif not isinstance(contents, bytes):
        whole = safetensors.save({"a": A, "b": A}, {"graphc_format_version": "2" if contents == "2" else "1"})
        contents = whole if contents == "2" else whole[contents]
    (tmp_path / "file").write_bytes(contents)
    state = {name: graphc.shared(0 * A) for name in "ab"}
    with pytest.raises(graphc.CheckpointError, match=message):
        graphc.load(state, tmp_path / "file")
    assert not any(x.get_value().any() for x in state.values())


def test_a_bad_state_or_path_is_named(tmp_path):
    w = graphc.shared(A)
    with pytest.raises(TypeError, match=r"`a\.b` must be a shared variable.*got ndarray"):
        graphc.save({"a": {"b": A}}, tmp_path / "file")
    with pytest.raises(TypeError, match=r"two variables have the name `a\.b`"):
        graphc.save({"a": {"b": w}, "a.b": graphc.shared(A)}, tmp_path / "file")
    for action in (graphc.save, graphc.load):
        with pytest.raises(FileNotFoundError, match="nowhere/file"):
            action({"w": w}, tmp_path / "nowhere/file")
        with pytest.raises(IsADirectoryError):
            action({"w": w}, tmp_path)
    assert not list(tmp_path.iterdir())
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="is a device or a pipe"):
        graphc.save({"w": w}, tmp_path / "pipe")
    safetensors.save_file({"a": A, "b": 2 * A}, tmp_path / "file")
    with pytest.raises(graphc.CheckpointError, match="`a` and `b` are one variable, but differ"):
        graphc.load({"a": w, "b": w}, tmp_path / "file")


OVERWRITE = """
import resource, signal, sys, numpy as np, graphc
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
import safetensors.numpy
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)), resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
graphc.save({"w": graphc.shared(np.zeros(9999))}, sys.argv[1])
"""


@pytest.mark.parametrize("on_full_disk", ["SIG_IGN", "SIG_DFL"], ids=["an error", "a kill"])
def test_a_save_that_is_cut_short_leaves_the_old_file(tmp_path, on_full_disk):
    graphc.save({"w": graphc.shared(A)}, path := tmp_path / "file")
    before, done = path.read_bytes(), run_python("-c", OVERWRITE, path, on_full_disk, check=False)
    assert path.read_bytes() == before
    if on_full_disk == "SIG_DFL":
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert f"OSError: {path} could not be written" in done.stderr and os.listdir(tmp_path) == ["file"]


def test_saving_follows_a_link_and_keeps_the_files_permissions(tmp_path):
    (link := tmp_path / "latest").symlink_to(path := tmp_path / "file")
    (usual := tmp_path / "usual").touch()
    graphc.save({"w": graphc.shared(A)}, link)
    assert link.is_symlink() and path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o640)
    graphc.save({"w": graphc.shared(2 * A)}, link)
    assert path.stat().st_mode & 0o777 == 0o640 and safetensors.load_file(path)["w"].tolist() == [2, 2, 2]
