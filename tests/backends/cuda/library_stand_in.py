"""Stand-ins for the entry points of cuBLASLt and cuDNN that need a GPU.

Every descriptor is the real library's, and is read back through its getters. cuDNN also chooses its engines
and builds its plans for real, since it can be given the properties of a GPU that is not there. The arithmetic
is done on host memory, as NVIDIA's manuals say. No constant comes from graphc.
"""

import ctypes
import json
import re
from ctypes import byref, c_bool, c_char, c_float, c_int, c_int64, c_size_t, c_uint16, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

import torch

from tests import optional

HANDLE = 0x7000_0000_1000  # wider than an int, as addresses are
H100 = {
    **{"deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000, "cudaDeviceId": 0},
    **{"multiProcessorCount": 132, "smCountOrigin": 0, "warpSize": 32, "maxCtasPerSM": 32},
    **{
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerSM": 2048,
        "regsPerBlock": 65536,
        "maxRegistersPerSM": 65536,
    },
    **{"maxGridSize": [2**31 - 1, 65535, 65535], "maxBlockSize": [1024, 1024, 64]},
    **{"maxSharedMemoryPerBlock": 48 << 10, "maxSharedMemoryPerBlockOptin": 227 << 10},
    **{"reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0},
    **{"totalGlobalMem": 80 << 30, "l2CacheSize": 50 << 20, "memoryBusWidth": 5120},
    **{"smClockRateKHz": 1980000, "memClockRateKHz": 2619000},
    **{"pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1},
}


def headers(binding):
    return Path(binding.copies[0].path).parents[1] / "include"


def constants(binding, *files):
    """The enumerators that the wheel's headers give a plain number."""
    text = "".join((headers(binding) / file).read_text() for file in files)
    text = re.sub(r"/\*.*?\*/|\bCUDNN_DEPRECATED_ENUM\b", "", text, flags=re.S)
    return {name: int(value) for name, value in re.findall(r"\b(CU\w+)\s*=\s*(\d+)\b", text)}


def view(address, dtype, shape, strides):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (c_char * (span * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def scalar(address):
    return c_float.from_address(address).value


class StandIn:
    def __init__(self, binding, monkeypatch):
        self.binding, self.monkeypatch = binding, monkeypatch
        self.errors = []  # ctypes would only print them
        self.handles = 0

    def replace(self, name, function):
        """The function is called through C, with the prototype that graphc declares. Returns the old one."""

        def guarded(*arguments):
            try:
                return function(*arguments) or 0
            except Exception as error:
                self.errors.append(error)
                return 0

        real = getattr(self.binding.library, name)
        callback = ctypes.CFUNCTYPE(c_int, *self.binding.prototypes[name])(guarded)
        self.monkeypatch.setattr(self.binding.library, name, callback)
        return real

    def get(self, name, descriptor, *arguments):
        assert getattr(self.binding.library, name)(c_void_p(descriptor), *arguments) == 0, name

    def create(self, handle):
        self.handles += 1
        handle[0] = HANDLE


class Cublas(StandIn):
    def __init__(self, binding, monkeypatch):
        super().__init__(binding, monkeypatch)
        self.names = constants(binding, "cublas_api.h", "cublasLt.h")
        self.choices = {5: (0, 0), 6: (0, 1000), 7: (0, 4096), 8: (0, 0)}  # by tile: status and workspace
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
        dtype = {0: torch.float32, 2: torch.float16, 14: torch.bfloat16}[m.type]  # of library_types.h
        array = view(address, dtype, (m.batch_count, m.rows, m.cols), (m.strided_batch_offset, 1, m.ld))
        return array.swapaxes(1, 2) if transposed else array

    def rank(self, handle, operation, a, b, c, d, preference, room, results, count):
        assert handle == HANDLE
        wanted = {f"min_alignment_{matrix}_bytes": c_int for matrix in "abcd"}
        wanted |= {"max_workspace_bytes": c_uint64, "reduction_scheme_mask": c_int}
        self.preference = self.attributes("MatmulPreference", preference, "MATMUL_PREF", **wanted)
        self.asked = self.operation(operation)
        self.layouts = [self.layout(descriptor) for descriptor in (a, b, c, d)]
        a, b, c, d = self.layouts
        assert a.type == b.type and c.type == d.type and d.type in (0, a.type)  # the manual's table of types
        count[0] = min(room, len(self.choices))
        for i, (tile, (status, size)) in enumerate(list(self.choices.items())[:room]):
            results[i].state, results[i].workspaceSize = status, size
            for name, value in ("TILE_ID", c_int(tile)), ("CLUSTER_SHAPE_ID", c_uint16(3)):
                self.setting("Set", results[i].algo, name, value)

    def setting(self, verb, algo, name, value, *written):
        function = self.binding.library[f"cublasLtMatmulAlgoConfig{verb}Attribute"]
        code, size = self.names[f"CUBLASLT_ALGO_CONFIG_{name}"], c_size_t(ctypes.sizeof(value))
        assert function(byref(algo), code, byref(value), size, *written) == 0
        return value.value

    def matmul(self, handle, operation, alpha, a, la, b, lb, beta, c, lc, d, ld, algo, work, size, stream):
        op, self.stream = self.operation(operation), stream or 0
        self.tile = self.setting("Get", algo[0], "TILE_ID", c_int(), byref(c_size_t()))
        assert handle == HANDLE and size >= self.choices[self.tile][1] and (work or 0) % 256 == 0
        assert op.scale_type == 0 and op.pointer_mode == 0  # float32 scales, on the host
        ctypes.memset(work, 0xFF, size)
        left, right = self.matrices(a, la, op.transa), self.matrices(b, lb, op.transb)
        out, total = self.matrices(d, ld), scalar(alpha) * (left.double() @ right.double())
        assert len(left) == len(right) and total.shape == out.shape == self.matrices(c, lc).shape
        if scalar(beta):
            total += scalar(beta) * self.matrices(c, lc)
        if op.epilogue != self.names["CUBLASLT_EPILOGUE_DEFAULT"]:
            assert op.epilogue == self.names["CUBLASLT_EPILOGUE_BIAS"]  # never its ReLU, which loses NaN
            assert op.bias_data_type == -1  # the default, which is D's type
            total += view(op.bias_pointer, out.dtype, (out.shape[1], 1), (1, 0))
        out[...] = total


class Cudnn(StandIn):
    """A handle needs a GPU, so where cuDNN would be given one, it gets an H100's properties instead."""

    def __init__(self, binding, monkeypatch):
        super().__init__(binding, monkeypatch)
        found = constants(binding, "cudnn_graph.h")
        self.names = {name.removeprefix("CUDNN_"): value for name, value in found.items()}
        self.words = {code: name[5:] for name, code in self.names.items() if name.startswith("ATTR_")}
        self.dtypes = {self.names["DATA_FLOAT"]: torch.float32, self.names["DATA_HALF"]: torch.float16}
        self.dtypes[self.names["DATA_BFLOAT16"]] = torch.bfloat16
        self.live, self.plans = {}, 0  # the kind of each descriptor, and what was set in it
        self.refuses = lambda descriptor: 0  # a test's own status for finalising one
        self.replace("cudnnCreate", self.create)
        self.replace("cudnnSetStream", self.set_stream)
        self.replace("cudnnBackendExecute", self.execute)
        self.real_create = self.replace("cudnnBackendCreateDescriptor", self.create_descriptor)
        self.real_set = self.replace("cudnnBackendSetAttribute", self.set_attribute)
        self.real_finalize = self.replace("cudnnBackendFinalize", self.finalize)
        self.device = self.described(H100)

    def described(self, properties):
        device, text = c_void_p(), json.dumps(properties).encode() + b"\0"
        if (
            "BACKEND_DEVICEPROP_DESCRIPTOR" not in self.names
            or self.real_create(self.names["BACKEND_DEVICEPROP_DESCRIPTOR"], device)
            or self.put(device, "DEVICEPROP_JSON_REPRESENTATION", "CHAR", len(text), text)
            or self.real_finalize(device)
        ):
            optional.lacking("this cuDNN does not take the description of a GPU")
        return device

    def put(self, descriptor, attribute, kind, count, values):
        names = self.names
        return self.real_set(descriptor, names[f"ATTR_{attribute}"], names[f"TYPE_{kind}"], count, values)

    def create_descriptor(self, kind, out):
        status = self.real_create(kind, out)
        self.live[out[0]] = SimpleNamespace(kind=kind, address=out[0], given={})
        return status

    def set_attribute(self, descriptor, attribute, kind, count, values):
        ctype = {"INT64": c_int64, "FLOAT": c_float, "BOOLEAN": c_bool}
        ctype |= dict.fromkeys(["HANDLE", "VOID_PTR", "BACKEND_DESCRIPTOR"], c_void_p)
        ctype = next((each for name, each in ctype.items() if self.names[f"TYPE_{name}"] == kind), c_int)
        elements = (ctype * count).from_address(values)[:]
        if kind == self.names["TYPE_BACKEND_DESCRIPTOR"]:
            elements = [self.live[address] for address in elements]
        self.live[descriptor].given[self.words[attribute]] = elements
        if kind == self.names["TYPE_HANDLE"]:
            assert elements == [HANDLE]
            return 0
        return self.real_set(descriptor, attribute, kind, count, values)

    def finalize(self, address):
        descriptor = self.live[address]
        for kind in "OPERATIONGRAPH", "EXECUTION_PLAN":  # cuDNN before 9.8 needs these
            if self.is_a(descriptor, kind):
                assert f"{kind}_HANDLE" in descriptor.given
        for kind in "ENGINEHEUR", "ENGINE", "EXECUTION_PLAN":
            if self.is_a(descriptor, kind):
                assert not self.put(
                    address, f"{kind}_DEVICEPROP", "BACKEND_DESCRIPTOR", 1, byref(self.device)
                )
        self.plans += self.is_a(descriptor, "EXECUTION_PLAN")
        return self.refuses(descriptor) or self.real_finalize(address)

    def is_a(self, descriptor, kind):
        return descriptor.kind == self.names[f"BACKEND_{kind}_DESCRIPTOR"]

    def read(self, descriptor, attribute, kind, ctype, room):
        values, count = (ctype * room)(), c_int64()
        codes = self.names[f"ATTR_{attribute}"], self.names[f"TYPE_{kind}"]
        self.get("cudnnBackendGetAttribute", descriptor.address, *codes, room, count, values)
        return values[: count.value]

    def set_stream(self, handle, stream):
        assert handle == HANDLE
        self.stream = stream or 0

    def execute(self, handle, plan, pack):
        plan, pack = self.live[plan], self.live[pack].given
        assert handle == HANDLE
        (size,) = self.read(plan, "EXECUTION_PLAN_WORKSPACE_SIZE", "INT64", c_int64, 1)
        ctypes.memset(pack["VARIANT_PACK_WORKSPACE"][0], 0xFF, size)
        (config,) = plan.given["EXECUTION_PLAN_ENGINE_CONFIG"]
        (engine,) = config.given["ENGINECFG_ENGINE"]
        knobs = [
            [v for (v,) in knob.given.values()] for knob in config.given.get("ENGINECFG_KNOB_CHOICES", ())
        ]
        self.config = "cuDNN eng{}".format(*engine.given["ENGINE_GLOBAL_INDEX"])
        self.config += "".join(f"_k{kind}={value}" for kind, value in knobs)
        notes = self.read(engine, "ENGINE_NUMERICAL_NOTE", "NUMERICAL_NOTE", c_int, 32)
        prefix = "NUMERICAL_NOTE_"
        self.notes = {
            n.removeprefix(prefix) for n, v in self.names.items() if n.startswith(prefix) and v in notes
        }
        self.addresses = dict(
            zip(pack["VARIANT_PACK_UNIQUE_IDS"], pack["VARIANT_PACK_DATA_POINTERS"], strict=True)
        )
        self.tensors = {}
        for operation in engine.given["ENGINE_OPERATION_GRAPH"][0].given["OPERATIONGRAPH_OPS"]:
            pattern = r"OPERATION_(POINTWISE|CONVOLUTION_(FORWARD|BWD_DATA|BWD_FILTER))_"
            parts = {re.sub(pattern, "", name): value for name, (value,) in operation.given.items()}
            (self.pointwise if self.is_a(operation, "OPERATION_POINTWISE") else self.convolve)(parts)
        assert not self.addresses  # each belonged to a tensor

    def tensor(self, descriptor):
        given = descriptor.given
        (uid,), shape, strides = (
            given["TENSOR_UNIQUE_ID"],
            given["TENSOR_DIMENSIONS"],
            given["TENSOR_STRIDES"],
        )
        dtype = self.dtypes[given["TENSOR_DATA_TYPE"][0]]
        if uid not in self.tensors and given["TENSOR_IS_VIRTUAL"][0]:
            self.tensors[uid] = torch.empty(shape, dtype=dtype)
        elif uid not in self.tensors:
            address = self.addresses.pop(uid)
            assert address % given["TENSOR_BYTE_ALIGNMENT"][0] == 0
            self.tensors[uid] = view(address, dtype, shape, strides)
        return self.tensors[uid]

    def convolve(self, parts):
        """Each pass is a gradient of one trilinear form."""
        given = {name.removeprefix("CONVOLUTION_"): v for name, v in parts["CONV_DESC"].given.items()}
        assert given["COMP_TYPE"] == [self.names["DATA_FLOAT"]] and (parts["ALPHA"], parts["BETA"]) == (1, 0)
        assert given["CONV_MODE"] == [self.names["CROSS_CORRELATION"]]
        stored = [self.tensor(parts.get(name) or parts[f"D{name}"]) for name in "XWY"]
        which = 0 if "DX" in parts else 1 if "DW" in parts else 2
        x, w, y = values = [each.double() for each in stored]
        values[which].zero_().requires_grad_()
        sides = zip(given["PRE_PADDINGS"][::-1], given["POST_PADDINGS"][::-1], strict=True)
        padded = torch.nn.functional.pad(x, [n for pair in sides for n in pair])
        function, groups = getattr(torch, f"conv{x.ndim - 2}d"), x.shape[1] // w.shape[1]
        maps = function(padded, w, None, given["FILTER_STRIDES"], 0, given["DILATIONS"], groups)
        assert maps.shape == y.shape
        stored[which][...] = torch.autograd.grad((maps * y).sum(), values[which])[0]

    def pointwise(self, parts):
        """Never a ReLU, which may lose a NaN."""
        given, x = parts["PW_DESCRIPTOR"].given, self.tensor(parts["XDESC"])
        assert given["POINTWISE_MATH_PREC"] == [self.names["DATA_FLOAT"]]
        assert given["POINTWISE_MODE"] == [
            self.names["POINTWISE_ADD" if "BDESC" in parts else "POINTWISE_IDENTITY"]
        ]
        self.tensor(parts["YDESC"])[...] = x + self.tensor(parts["BDESC"]) if "BDESC" in parts else x
