"""The cache under crowds, kills, full and read-only disks, its limit, and folders that others can write."""

import dataclasses
import errno
import grp
import hashlib
import os
import pwd
import resource
import shutil
import signal
import subprocess
import tempfile
import time
import traceback
import warnings

import pytest

import graphc
import graphc.tensor as T
from graphc import cli, doctor
from graphc.toolchain import c_compiler, cache, eviction, loader, scratch, trust
from graphc.toolchain.cuda_compiler import compile_image, find_nvcc
from graphc.toolchain.failures import CompilerFailed, failure
from tests.support import run_python

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NOBODY = 65534


def answer(number=42):
    return c_compiler.load_library(c_compiler.find_compiler(), f"int f(void) {{ return {number}; }}").f()


def put(key, code=b"code"):
    return cache.cached(".choice", [str(key)], lambda: code)


def has(key):
    return cache.find(".choice", [str(key)]) is not None


def start(work):
    """Runs `work` in a forked child, which costs no imports."""
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    finally:
        os._exit(1)


def status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@pytest.fixture
def small(cache_dir, monkeypatch):
    monkeypatch.setattr(graphc.config, "cache_limit_mb", 1)
    return cache_dir


def test_eight_processes_fill_one_empty_cache_while_they_evict_from_it(small, monkeypatch):
    monkeypatch.setattr(graphc.config, "cache_dir", folder := small / "a b" / "it's $é")

    def work():
        assert answer() == 42
        for key in range(60):
            assert put(key, bytes([key]) * 50_000).code == bytes([key]) * 50_000
        assert answer() == 42

    assert [status(pid) for pid in [start(work) for _ in range(8)]] == [0] * 8
    assert not list(folder.glob(".partial-*"))
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= 2**20 + 8 * (2**16 + 50_032)


def test_a_kill_in_mid_write_leaves_no_entry_and_its_remains_go_later(cache_dir):
    def die():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the kernel kills it at the thousandth byte
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        limit_files(1000)
        put("a", bytes(5000))

    assert status(start(die)) == -signal.SIGXFSZ
    (partial,) = cache_dir.iterdir()
    assert partial.stat().st_size == 1000 and not has("a")
    assert status(start(lambda: put("a"))) == 0 and partial.exists()  # its writer might still be at work
    os.utime(partial, (0, time.time() - 7200))
    assert answer() == 42 and has("a") and not partial.exists()


def test_no_truncated_altered_or_misnamed_entry_is_found(cache_dir):
    path, other = put("a").path, put("b", b"other").path
    whole = path.read_bytes()
    cut = [whole[:n] for n in range(len(whole))]
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
    for damaged in [*cut, *flipped, whole + b"\0", other.read_bytes()]:
        path.write_bytes(damaged)
        assert not has("a") and put("a").code == b"code" and path.read_bytes() == whole


def test_the_format_of_an_entry_is_stable(cache_dir):
    name = hashlib.sha256(b"a\0b").hexdigest()[:40] + ".so"
    cache_dir.mkdir(0o755)
    (cache_dir / name).write_bytes(b"code" + hashlib.sha256(name.encode() + b"code").digest())
    (cache_dir / name).chmod(0o600)
    assert cache.find(".so", ["a", "b"]).code == b"code"


@pytest.mark.parametrize("fate", ["removed", "replaced", "truncated"])
def test_what_is_loaded_is_what_was_checked(cache_dir, monkeypatch, fate):
    assert answer(1) == 1
    (other,), cached = cache_dir.iterdir(), cache.cached

    def meddling(*arguments):
        entry = cached(*arguments)
        actions = {"removed": os.unlink, "replaced": other.replace, "truncated": lambda p: os.truncate(p, 99)}
        actions[fate](entry.path)
        return entry

    monkeypatch.setattr(cache, "cached", meddling)
    assert answer(2) == 2


def test_libraries_hold_no_descriptor_and_are_loaded_by_the_first_way_that_works(cache_dir, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError(errno.EACCES, "Permission denied")

    before = len(os.listdir("/dev/fd"))
    assert [answer(3), answer(4), answer(3)] == [3, 4, 3]
    monkeypatch.setattr(os, "memfd_create", refuse, raising=False)
    assert [answer(3), answer(4)] == [3, 4]
    monkeypatch.setattr(loader, "_from_temporary_folder", refuse)
    assert [answer(3), answer(4)] == [3, 4]
    assert len(os.listdir("/dev/fd")) <= before and len(list(cache_dir.iterdir())) == 2
    monkeypatch.setattr(loader, "_from_cache_folder", refuse)
    with pytest.raises(graphc.CompileError, match=r"cannot be loaded from memory \(Permission denied\)"):
        answer(3)


def test_a_full_cache_disk_warns_once_and_builds_once(cache_dir):
    def work():
        limit_files(1000)
        with pytest.warns(UserWarning, match="cannot write to its cache") as caught:
            assert put("a", bytes(5000)).code == put("b", bytes(5000)).code == bytes(5000)
        assert len(caught) == 1 and put("a", b"built again").code == bytes(5000)

    assert status(start(work)) == 0 and not list(cache_dir.iterdir())


@pytest.mark.parametrize("room", [0, 100, 4000])
def test_a_full_temporary_folder_is_not_blamed_on_a_kernel(cache_dir, room):
    x = T.dvector()
    graphc.function([x], x + 1, device="cpu")([1])  # so that the thread pool is not what fails

    def work():
        limit_files(room)
        tempfile.tempdir = None
        with pytest.raises(graphc.CompileError, match=r"^there is no room .* TMPDIR") as caught:
            graphc.function([x], T.tanh(x) * x, device="cpu")([1])
        assert not isinstance(caught.value, CompilerFailed) and "could not compile" not in str(caught.value)

    assert status(start(work)) == 0 and not list(cache_dir.glob("failed-*"))


@pytest.mark.sweep
@pytest.mark.cuda
@pytest.mark.parametrize("room", [0, 4000])
def test_a_full_temporary_folder_is_not_blamed_on_a_cuda_kernel(cache_dir, room):
    def work():
        limit_files(room)
        with pytest.raises(graphc.CompileError, match=r"^there is no room"):
            compile_image(find_nvcc(), "__global__ void f() {}", "sm_90")

    assert status(start(work)) == 0


def test_a_full_disk_is_told_from_a_mistake_whatever_the_compiler_says(cache_dir):
    said = f"<stdin>:9:1: fatal error: error writing to a.s: {os.strerror(errno.ENOSPC)}"
    assert "no room" in str(failure("cc", said, "int x;", ".c"))

    def work():
        limit_files(10)
        assert "no room" in str(failure("cc", "Kein Platz", "int x;", ".c"))
        with pytest.warns(UserWarning, match="cannot write"):
            mistake = failure("cc", "<stdin>:1:1: error: nonsense", "nonsense x;" * 9, ".c")
        assert isinstance(mistake, CompilerFailed) and "could not be kept" in str(mistake)
        scratch._remove()

    assert status(start(work)) == 0


def test_a_read_only_folder_is_read_and_new_code_still_runs(monkeypatch):
    def work():
        if not os.geteuid():  # root can write anywhere
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        with tempfile.TemporaryDirectory() as folder:
            graphc.config.cache_dir = folder
            assert answer(1) == 1
            os.chmod(folder, 0o500)
            assert answer(1) == 1 and "cannot be written" in doctor._cache().text  # with no warning
            with pytest.warns(UserWarning, match=r"cannot write to its cache \(Permission denied\)"):
                assert answer(2) == 2
            assert len(os.listdir(folder)) == 1

    assert answer() == 42  # whatever this imports, the other user may be unable to read
    monkeypatch.setattr(tempfile, "tempdir", "/tmp")
    monkeypatch.setenv("TMPDIR", "/tmp")
    assert status(start(work)) == 0


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("options", "with_temporary", "expected"),
    [
        ("noexec", True, "[3.]"),
        ("ro", False, "[3.]"),
        ("size=8k", False, "[3.]"),
        ("size=8k", True, "there is no room"),
    ],
)
def test_real_mounts(tmp_path, options, with_temporary, expected):
    own_mounts = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    if not shutil.which("unshare") or subprocess.run([*own_mounts, "true"]).returncode:
        pytest.skip("this system gives a process no mounts of its own")
    script = "import graphc; x = graphc.tensor.dvector(); print(graphc.function([x], x * 3)([1]))"
    shell = f'mount -t tmpfs -o mode=700,{options} none "$0" && {"TMPDIR=$0" * with_temporary} exec "$@"'
    launch = f"import os, sys; os.execvp('unshare', {[*own_mounts, 'sh', '-c', shell, str(tmp_path)]}"
    launch += f" + [sys.executable, '-c', {script!r}])"
    done = run_python("-c", launch, flags=f"device=cpu,cache_dir={tmp_path}", check=False)
    assert expected in done.stdout + done.stderr and "could not compile" not in done.stderr


def test_machines_with_different_processors_share_a_folder(cache_dir, monkeypatch):
    """Each machine's compiler makes different code of the same source and flags, as with -march=native."""
    here, source = c_compiler.host(), '#include "machine.h"\nint f(void) { return MACHINE; }'
    monkeypatch.setenv("CPATH", str(cache_dir.parent))
    for number in (1, 2, 1, 2):
        (cache_dir.parent / "machine.h").write_text(f"#define MACHINE {number}")
        machine = dataclasses.replace(here, identity=f"{here.identity} feature{number}")
        monkeypatch.setattr(c_compiler, "host", lambda machine=machine: machine)
        assert c_compiler.load_library(c_compiler.find_compiler(), source).f() == number
    assert len(list(cache_dir.iterdir())) == 2


def test_the_least_recently_used_go_first_and_other_files_stay(small):
    for key in range(9):
        os.utime(put(key, bytes(100_000)).path, (key, key))
    others = [small / name for name in ("thesis.so", ".partial-notes", "a" * 40 + ".so.bak")]
    for path in others:
        path.write_bytes(bytes(2**20))
        os.utime(path, (0, 0))
    assert has(0)
    for key in range(9, 13):
        put(key, bytes(100_000))
        assert sum(cache.contents()["tuner's choices"].values()) <= 2**20
    assert [key for key in range(13) if has(key)] == [0, *range(5, 13)]
    assert put("huge", bytes(2**21)).path.exists() and all(path.exists() for path in others)


def test_a_full_cache_is_not_counted_at_every_write(small, monkeypatch):
    counts, own_files = [], eviction.own_files
    monkeypatch.setattr(eviction, "own_files", lambda folder: counts.append(1) or own_files(folder))
    for key in range(600):
        put(key)
    assert len(counts) < 60 and 200 < len(list(small.iterdir())) <= 256


@pytest.mark.parametrize("umask", [0, 0o002, 0o277])
def test_what_graphc_creates_is_private_whatever_the_umask(cache_dir, monkeypatch, umask):
    monkeypatch.setattr(graphc.config, "cache_dir", cache_dir / "a" / "b")
    old = os.umask(umask)
    try:
        path = put("a").path
    finally:
        os.umask(old)
    assert [level.stat().st_mode & 0o777 for level in path.parents[:3]] == [0o700] * 3
    assert not path.stat().st_mode & 0o077 and has("a")


def give_away(path, monkeypatch):
    if not os.geteuid():
        return os.chown(path, NOBODY, -1)
    inode, is_foreign = path.stat().st_ino, trust._is_foreign
    monkeypatch.setattr(trust, "_is_foreign", lambda found: found.st_ino == inode or is_foreign(found))


@pytest.mark.parametrize("level", ["entry", "folder", "ancestor"])
@pytest.mark.parametrize("change", [0o002, 0o020, "owner"])
def test_what_others_can_write_is_neither_read_nor_written(cache_dir, monkeypatch, capsys, level, change):
    monkeypatch.setattr(trust, "_private_group", lambda uid: None)
    entry = put("a", b"planted").path
    before = entry.stat().st_mtime_ns, entry.read_bytes()
    path = {"entry": entry, "folder": cache_dir, "ancestor": cache_dir.parent}[level]
    give_away(path, monkeypatch) if change == "owner" else path.chmod(path.stat().st_mode | change)
    with pytest.warns(UserWarning, match="does not trust.*(cache clear|set cache_dir)") as caught:
        assert put("a").code == put("a", b"built again").code == b"code"
        assert level == "entry" or cache.write("failed", b"").parent == scratch.private_folder()
    assert len(caught) == 1 and str(path) in str(caught[0].message)
    assert list(cache_dir.iterdir()) == [entry] and before == (entry.stat().st_mtime_ns, entry.read_bytes())
    finding = doctor._cache()
    assert finding.status == "FAILED" and "not trusted" in finding.text and finding.fix
    cli.main(["cache", "info"])
    assert "It is not trusted" in capsys.readouterr().out


def test_the_sticky_bit_excuses_only_an_ancestor_and_links_are_followed(cache_dir, tmp_path, monkeypatch):
    tmp_path.chmod(0o1777)
    assert put("a").path.exists() and not cache.distrust()
    cache_dir.chmod(0o1777)
    (tmp_path / "link").symlink_to(cache_dir)
    monkeypatch.setattr(graphc.config, "cache_dir", tmp_path / "link")
    with pytest.warns(UserWarning, match=f"can write to {cache_dir}"):
        assert answer() == 42
    cache_dir.chmod(0o700)
    assert has("a") and len(list(cache_dir.iterdir())) == 1


def test_a_pipe_in_place_of_an_entry_is_not_waited_for(cache_dir):
    (path := put("a").path).unlink()
    os.mkfifo(path, 0o600)
    with pytest.warns(UserWarning, match="is not a file"):
        assert put("a").code == b"code"


@pytest.mark.parametrize("company", ["none", "member", "primary", "another name", "access list"])
def test_a_group_that_holds_only_the_user_may_write(cache_dir, monkeypatch, company):
    put("a").path.chmod(0o664)
    cache_dir.chmod(0o775)
    uid, gid = os.geteuid(), cache_dir.stat().st_gid
    ada = pwd.struct_passwd(("ada", "", uid, gid, "", "", ""))
    bob = pwd.struct_passwd(("bob", "", uid + 1, gid + (company != "primary"), "", "", ""))
    group = ("staff" if company == "another name" else "ada", "", gid, ["bob"] * (company == "member"))
    monkeypatch.setattr(pwd, "getpwuid", lambda _: ada)
    monkeypatch.setattr(pwd, "getpwall", lambda: [ada, bob])
    monkeypatch.setattr(grp, "getgrgid", lambda _: grp.struct_group(group))
    monkeypatch.setattr(trust, "_private_group", trust._private_group.__wrapped__)
    if company == "access list":
        monkeypatch.setattr(os, "listxattr", lambda _: ["system.posix_acl_access"], raising=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert has("a") == (company == "none")
    assert len(caught) == (company != "none")


def test_a_forked_child_has_its_own_temporary_folder():
    parent = scratch.private_folder()

    def work():
        assert (own := scratch.private_folder()) != parent and own.stat().st_mode & 0o777 == 0o700
        scratch._remove()  # as at its exit
        assert not own.exists()

    assert status(start(work)) == 0 and parent.exists()
    shutil.rmtree(parent)  # as a cleaner of old temporary files would
    assert scratch.private_folder().is_dir()
