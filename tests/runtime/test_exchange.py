"""Arrays of other libraries, through DLPack and `__cuda_array_interface__`.

On the GPU, NumPy reads and writes the capsules, on the device's addresses, with their device changed here.
"""

import ctypes
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from tests import gpusim
from tests.support import assert_matches


def test_pytorch_feeds_a_function_and_takes_its_result_with_no_copy():
    import torch

    x = T.fmatrix("x")
    f, tensor = graphc.function([x], 2 * x, device="cpu"), torch.arange(2.0**18).reshape(512, 512)
    only_dlpack = SimpleNamespace(__dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__)
    assert x.type.filter(only_dlpack).ctypes.data == tensor.data_ptr()
    result = f(only_dlpack)
    taken = torch.from_dlpack(result)
    assert taken.data_ptr() == result.ctypes.data
    del result
    assert torch.equal(torch.from_dlpack(f(tensor.T[::2])), 2 * tensor.T[::2])
    assert torch.equal(taken, 2 * tensor)  # the later call did not take its memory
    assert f(torch.tensor([[1 + 2j]]).conj().imag) == -4
    for bad, message in [
        (tensor.double(), "could lose precision"),
        (tensor.to(torch.float8_e5m2), "cannot be read"),
        (tensor.requires_grad_(), "detach"),
    ]:
        with pytest.raises(graphc.GraphTypeError, match=f"argument 0 .*{message}"):
            f(bad)


def moved(capsule, kind):
    """The capsule with another kind of device, and the kind and number that it had."""
    api = ctypes.pythonapi
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", api))
    device = (ctypes.c_int32 * 2).from_address(get(capsule, name) + (8 if name == b"dltensor" else 40))
    before, device[0] = tuple(device), kind
    return capsule, before


class Theirs:
    """A `view` of `value`, which is still on its way to the GPU on a stream that does not block."""

    def __init__(self, cuda, value, view):
        self.cuda, self.stream, self.memory = cuda, cuda.Stream(flags=1), cuda.mem_alloc(value.nbytes)
        self.pinned = cuda.pagelocked_empty(value.shape, value.dtype)
        self.pinned[...] = value
        cuda.memcpy_htod_async(self.memory, self.pinned, self.stream)
        self.facts = view(value).__array_interface__
        self.facts["data"] = (self.facts["data"][0] - value.ctypes.data + int(self.memory), False)


class ByInterface(Theirs):
    @property
    def __cuda_array_interface__(self):
        return self.facts | {"stream": self.stream.handle}


class ByOldDLPack(Theirs):
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        return self.export(stream)

    def export(self, stream, **options):
        assert stream == 1
        self.stream.synchronize()
        outline = np.asarray(SimpleNamespace(__array_interface__=self.facts, owner=self))
        return moved(outline.__dlpack__(**options), 2)[0]


class LikePyTorch(ByOldDLPack):
    """Its interface knows nothing of streams, so only DLPack is safe."""

    __dlpack__ = ByOldDLPack.export

    @property
    def __cuda_array_interface__(self):
        return self.facts | {"version": 2}


VIEWS = [
    lambda a: a,
    lambda a: a[1:],  # not on a boundary of 16 bytes
    lambda a: a.T,
    lambda a: a[::-2, 1::2],
    lambda a: np.lib.stride_tricks.as_strided(a, (2, 5), (0, a.itemsize)),
    lambda a: a[:0],
]


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [ByInterface, ByOldDLPack, LikePyTorch])
def test_any_view_on_the_gpu_is_read_after_its_streams_work(driver, rng, kind):
    x = T.fmatrix("x")
    on_gpu, on_cpu = (graphc.function([x], x + 1, device=device) for device in ("cuda", "cpu"))
    for view, dtype in [*((view, "float32") for view in VIEWS), (VIEWS[0], "uint8")]:
        value = rng.integers(0, 200, (7, 5)).astype(dtype)
        for f in (on_gpu, on_cpu):
            alive = weakref.ref(theirs := kind(driver, value, view))
            assert_matches(f(theirs), view(value) + 1.0)
            theirs.stream.synchronize()
            del theirs
            assert not alive()
    with pytest.raises(graphc.GraphTypeError, match=r"argument 0 .*float64, which could lose precision"):
        on_gpu(theirs := kind(driver, np.ones((2, 2)), VIEWS[0]))
    theirs.stream.synchronize()
    gc.collect()  # while the context is current


@pytest.mark.simulated
@pytest.mark.parametrize("kind", [ByInterface, LikePyTorch])
def test_no_byte_is_copied_on_the_way_in_or_out(driver, kind):
    x = T.fmatrix("x")
    f = graphc.function([x], x + 1, device="cuda", keep_on_device=True)
    theirs = kind(driver, np.ones((7, 5), "float32"), VIEWS[0])
    theirs.stream.synchronize()
    before = gpusim.counters()
    f(theirs).__dlpack__()
    work = gpusim.counters() - before
    assert (work.kernels, work.bytes_to_device, work.bytes_to_host, work.bytes_on_device) == (1, 0, 0, 0)


def consumed(array, **options):
    capsule, device = moved(array.__dlpack__(**options), 1)
    assert device == array.__dlpack_device__() == (2, 0)
    return np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))  # of which no element may be read


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"max_version": (1, 0)}, {"copy": True}])
def test_a_result_stays_whole_until_the_consumers_stream_is_done(driver, options):
    x, stream = T.fmatrix("x"), driver.Stream(flags=1)
    f, ones = graphc.function([x], x + 1, device="cuda", keep_on_device=True), np.ones((7, 5), "float32")
    view = consumed(result := f(ones), stream=stream.handle, **options)
    assert (view.shape, view.dtype, view.strides) == ((7, 5), "float32", (20, 4))
    assert (view.ctypes.data == result.address) != ("copy" in options)
    assert_matches(np.from_dlpack(result, device="cpu"), 2 * ones)
    del result
    f(5 * ones)
    driver.memcpy_dtoh_async(got := driver.pagelocked_empty((7, 5), "float32"), view.ctypes.data, stream)
    del view  # with its work still queued
    f(5 * ones), f(5 * ones)
    stream.synchronize()
    assert_matches(got, 2 * ones)


@pytest.mark.cuda
def test_a_scalar_that_stays_on_the_gpu_has_its_own_truth():
    x = T.dvector("x")
    no, three = graphc.function([x], [T.isnan(x).any(), x.size], device="cuda", keep_on_device=True)(
        [1, 2, 3]
    )
    assert not no and three and int(three) == 3 and three == 3 and not three != 3  # noqa: SIM202


@pytest.mark.cuda
def test_an_address_that_is_on_no_gpu_is_refused():
    x, value = T.dvector("x"), np.ones(3)
    with pytest.raises(graphc.DeviceError, match="is not on a GPU"):
        graphc.function([x], -x, device="cuda")(
            SimpleNamespace(__cuda_array_interface__=value.__array_interface__)
        )
