"""Stand-ins for the entry points of cuBLASLt and cuDNN that need a GPU.

They read the real descriptors back through the real getters, and compute on host memory as NVIDIA's
manuals say. They take no constant from graphc.
"""

import ctypes
import re
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np
import torch

HANDLE = 0x7000_0000_1000  # wider than an int, as addresses are


def constants(binding, *headers):
    """The enumerators that the wheel's headers give a plain number."""
    folder = binding.in_wheel[0].parents[1] / "include"
    text = "".join((folder / header).read_text() for header in headers)
    text = re.sub(r"/\*.*?\*/|\bCUDNN_DEPRECATED_ENUM\b", "", text, flags=re.S)
    return {name: int(value) for name, value in re.findall(r"\b(CU\w+)\s*=\s*(\d+)\b", text)}


def view(address, ctype, shape, strides):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    flat = np.ctypeslib.as_array((ctype * span).from_address(address))
    return np.lib.stride_tricks.as_strided(flat, shape, [stride * flat.itemsize for stride in strides])


def scalar(address):
    return c_float.from_address(address).value


class StandIn:
    def __init__(self, binding, monkeypatch):
        self.binding, self.monkeypatch = binding, monkeypatch
        self.errors = []  # ctypes would only print them
        self.handles = 0

    def replace(self, name, function):
        """The function is called through C, with the prototype that graphc declares."""

        def guarded(*arguments):
            try:
                return function(*arguments) or 0
            except Exception as error:
                self.errors.append(error)
                return 0

        callback = ctypes.CFUNCTYPE(c_int, *self.binding.prototypes[name])(guarded)
        self.monkeypatch.setattr(self.binding.library, name, callback)

    def get(self, name, descriptor, *arguments):
        assert getattr(self.binding.library, name)(c_void_p(descriptor), *arguments) == 0, name

    def create(self, handle):
        self.handles += 1
        handle[0] = HANDLE


class Cublas(StandIn):
    def __init__(self, binding, monkeypatch):
        super().__init__(binding, monkeypatch)
        self.names = constants(binding, "cublas_api.h", "cublasLt.h")
        self.choices = [(0, 0), (0, 1000), (0, 4096)]  # status and workspace
        self.replace("cublasLtCreate", self.create)
        self.replace("cublasLtMatmulAlgoGetHeuristic", self.rank)
        self.replace("cublasLtMatmul", self.matmul)

    def attributes(self, kind, descriptor, prefix, **ctypes_by_name):
        found = SimpleNamespace()
        for name, ctype in ctypes_by_name.items():
            value, code = ctype(), self.names[f"CUBLASLT_{prefix}_{name.upper()}"]
            size = c_size_t(ctypes.sizeof(value))
            self.get(f"cublasLt{kind}GetAttribute", descriptor, code, byref(value), size, byref(c_size_t()))
            setattr(found, name, value.value)
        return found

    def operation(self, descriptor):
        ints = [
            "compute_type",
            "scale_type",
            "pointer_mode",
            "transa",
            "transb",
            "epilogue",
            "bias_data_type",
        ]
        wanted = dict.fromkeys(ints, c_int) | {"bias_pointer": c_void_p}
        return self.attributes("MatmulDesc", descriptor, "MATMUL_DESC", **wanted)

    def layout(self, descriptor):
        wanted = dict.fromkeys(["type", "order", "batch_count"], c_int)
        wanted |= dict.fromkeys(["rows", "cols", "ld", "strided_batch_offset"], c_int64)
        return self.attributes("MatrixLayout", descriptor, "MATRIX_LAYOUT", **wanted)

    def matrices(self, address, descriptor, transposed=False):
        m = self.layout(descriptor)
        assert m.order == self.names["CUBLASLT_ORDER_COL"] and m.ld >= m.rows
        ctype = {0: c_float, 14: ctypes.c_uint16}[m.type]  # CUDA_R_32F and CUDA_R_16BF
        array = view(address, ctype, (m.batch_count, m.rows, m.cols), (m.strided_batch_offset, 1, m.ld))
        if array.dtype == "uint16":
            array = (array.astype("uint32") << 16).view("float32")
        return array.swapaxes(1, 2) if transposed else array

    def rank(self, handle, operation, a, b, c, d, preference, room, results, count):
        assert handle == HANDLE
        wanted = {f"min_alignment_{matrix}_bytes": c_int for matrix in "abcd"}
        wanted |= {"max_workspace_bytes": c_uint64, "reduction_scheme_mask": c_int}
        self.preference = self.attributes("MatmulPreference", preference, "MATMUL_PREF", **wanted)
        self.asked = self.operation(operation)
        self.layouts = [self.layout(descriptor) for descriptor in (a, b, c, d)]
        count[0] = min(room, len(self.choices))
        for i, (status, size) in enumerate(self.choices[:room]):
            results[i].algo.data[7], results[i].state, results[i].workspaceSize = i, status, size

    def matmul(self, handle, operation, alpha, a, la, b, lb, beta, c, lc, d, ld, algo, work, size, stream):
        op, self.algorithm, self.stream = self.operation(operation), algo[0].data[7], stream or 0
        assert handle == HANDLE and size >= self.choices[self.algorithm][1] and (work or 0) % 256 == 0
        assert op.scale_type == 0 and op.pointer_mode == 0  # float32 scales, on the host
        ctypes.memset(work, 0xFF, size)
        left, right = self.matrices(a, la, op.transa), self.matrices(b, lb, op.transb)
        out, total = self.matrices(d, ld), scalar(alpha) * (left @ right)
        assert len(left) == len(right) and total.shape == out.shape == self.matrices(c, lc).shape
        if scalar(beta):
            total += scalar(beta) * self.matrices(c, lc)
        if op.epilogue != self.names["CUBLASLT_EPILOGUE_DEFAULT"]:
            assert op.epilogue == self.names["CUBLASLT_EPILOGUE_BIAS"]  # never its ReLU, which loses NaN
            assert op.bias_data_type == -1  # the default, which is D's type
            total += view(op.bias_pointer, c_float, (out.shape[1], 1), (1, 0))
        out[...] = total


class Cudnn(StandIn):
    def __init__(self, binding, monkeypatch):
        super().__init__(binding, monkeypatch)
        self.names = constants(binding, "cudnn_graph.h", "cudnn_ops.h", "cudnn_cnn.h")
        self.ranking = [(algorithm, 0, 1) for algorithm in range(8)]  # with status and determinism
        self.sizes = {algorithm: 1000 * algorithm for algorithm in range(8)}  # the others are unsupported
        self.replace("cudnnCreate", self.create)
        self.replace("cudnnSetStream", self.set_stream)
        for name, run in (
            ("Forward", self.forward),
            ("BackwardData", self.data),
            ("BackwardFilter", self.filter),
        ):
            self.replace(f"cudnnGetConvolution{name}Algorithm_v7", self.ranker(name))
            self.replace(f"cudnnGetConvolution{name}WorkspaceSize", self.measure)
            self.replace(f"cudnnConvolution{name}", run)
        self.replace("cudnnConvolutionBiasActivationForward", self.fused)

    def tensor(self, descriptor):
        dtype, rank, shape, strides = c_int(), c_int(), (c_int * 8)(), (c_int * 8)()
        self.get("cudnnGetTensorNdDescriptor", descriptor, 8, byref(dtype), byref(rank), shape, strides)
        assert dtype.value == self.names["CUDNN_DATA_FLOAT"] and rank.value in (4, 5)
        return shape[: rank.value], strides[: rank.value]

    def filters(self, descriptor):
        dtype, order, rank, shape = c_int(), c_int(), c_int(), (c_int * 8)()
        self.get("cudnnGetFilterNdDescriptor", descriptor, 8, byref(dtype), byref(order), byref(rank), shape)
        assert (dtype.value, order.value) == (self.names["CUDNN_DATA_FLOAT"], self.names["CUDNN_TENSOR_NHWC"])
        count, channels, *space = shape[: rank.value]
        stored = np.moveaxis(np.empty((count, *space, channels), "uint8"), -1, 1)
        return stored.shape, stored.strides

    def window(self, descriptor):
        rank, mode, dtype, groups, math = (c_int() for _ in range(5))
        lists = {name: (c_int * 6)() for name in ("padding", "stride", "dilation")}
        arguments = byref(rank), *lists.values(), byref(mode), byref(dtype)
        self.get("cudnnGetConvolutionNdDescriptor", descriptor, 6, *arguments)
        self.get("cudnnGetConvolutionGroupCount", descriptor, byref(groups))
        self.get("cudnnGetConvolutionMathType", descriptor, byref(math))
        assert (mode.value, dtype.value) == (
            self.names["CUDNN_CROSS_CORRELATION"],
            self.names["CUDNN_DATA_FLOAT"],
        )
        self.math = math.value
        return {name: values[: rank.value] for name, values in lists.items()} | {"groups": groups.value}

    def ranker(self, name):
        def rank(handle, a, b, window, out, room, count, results):
            assert handle == HANDLE
            x, w, y = {"Forward": (a, b, out), "BackwardData": (out, a, b), "BackwardFilter": (a, out, b)}[
                name
            ]
            self.images, self.maps, self.settings = self.tensor(x), self.tensor(y), self.window(window)
            shape = (c_int * len(self.images[0]))()
            self.get(
                "cudnnGetConvolutionNdForwardOutputDim", window, c_void_p(x), c_void_p(w), len(shape), shape
            )
            self.output_shape = shape[:]
            count[0] = min(room, len(self.ranking))
            for i, entry in enumerate(self.ranking[:room]):
                results[i].algo, results[i].status, results[i].determinism = entry

        return rank

    def measure(self, handle, a, b, window, out, algorithm, size):
        if algorithm not in self.sizes:
            return self.names["CUDNN_STATUS_NOT_SUPPORTED_SHAPE"]
        size[0] = self.sizes[algorithm]

    def set_stream(self, handle, stream):
        assert handle == HANDLE
        self.stream = stream or 0

    def start(self, handle, algorithm, work, size):
        assert handle == HANDLE and size >= self.sizes[algorithm]
        ctypes.memset(work, 0xFF, size)
        self.algorithm = algorithm

    @staticmethod
    def array(address, layout):
        return torch.from_numpy(view(address, c_float, *layout))

    @staticmethod
    def blend(alpha, new, beta, old):
        assert new.shape == old.shape
        return scalar(alpha) * new + (scalar(beta) * old if scalar(beta) else 0)

    def convolve(self, x, w, window):
        return getattr(torch, f"conv{x.ndim - 2}d")(x, w, **self.window(window))

    def forward(self, handle, alpha, xd, x, wd, w, window, algorithm, work, size, beta, yd, y):
        self.start(handle, algorithm, work, size)
        x, w, y = (
            self.array(x, self.tensor(xd)),
            self.array(w, self.filters(wd)),
            self.array(y, self.tensor(yd)),
        )
        y[...] = self.blend(alpha, self.convolve(x, w, window), beta, y)

    def data(self, handle, alpha, wd, w, yd, y, window, algorithm, work, size, beta, xd, x):
        self.start(handle, algorithm, work, size)
        x, w, y = (
            self.array(x, self.tensor(xd)),
            self.array(w, self.filters(wd)),
            self.array(y, self.tensor(yd)),
        )
        gradient = getattr(torch.nn.grad, f"conv{x.ndim - 2}d_input")(x.shape, w, y, **self.window(window))
        x[...] = self.blend(alpha, gradient, beta, x)

    def filter(self, handle, alpha, xd, x, yd, y, window, algorithm, work, size, beta, wd, w):
        self.start(handle, algorithm, work, size)
        x, w, y = (
            self.array(x, self.tensor(xd)),
            self.array(w, self.filters(wd)),
            self.array(y, self.tensor(yd)),
        )
        gradient = getattr(torch.nn.grad, f"conv{x.ndim - 2}d_weight")(x, w.shape, y, **self.window(window))
        w[...] = self.blend(alpha, gradient, beta, w)

    def fused(
        self, handle, alpha, xd, x, wd, w, window, algorithm, work, size, beta, zd, z, bd, b, act, yd, y
    ):
        self.start(handle, algorithm, work, size)
        x, w, y = (
            self.array(x, self.tensor(xd)),
            self.array(w, self.filters(wd)),
            self.array(y, self.tensor(yd)),
        )
        z, b = self.array(z, self.tensor(zd)), self.array(b, self.tensor(bd))
        assert b.shape == (1, len(w), *[1] * (y.ndim - 2)) and self.tensor(bd)[1][1] == 1
        total = self.blend(alpha, self.convolve(x, w, window), beta, z) + b
        mode, nan = c_int(), c_int()
        self.get("cudnnGetActivationDescriptor", act, byref(mode), byref(nan), byref(c_double()))
        assert mode.value == self.names["CUDNN_ACTIVATION_IDENTITY"]
        assert nan.value == self.names["CUDNN_PROPAGATE_NAN"]
        assert algorithm == self.names["CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM"]
        y[...] = total
