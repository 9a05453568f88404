"""Building an exported library, and calling it as a C program would."""

import ctypes
import re
import shutil
import subprocess

import numpy as np

import graphc
from tests import optional

OK, BAD_ARGUMENT, BAD_SIZE, BAD_VALUE, BAD_FILE, NO_MEMORY, DEVICE_FAILED = range(7)


def target_for(device):
    if device == "cpu":
        return "cpu"
    from graphc.backends.devices import choose

    return choose("cuda").device.target.architecture


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            optional.lacking(f"{program} is not installed")


def make(folder, *words):
    require("make")
    done = subprocess.run(["make", "-C", folder, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def run_main(folder, name, calls, outputs=1, before=(), options=(), weights=None, **keywords):
    """The finished process, and each call's outputs as far as they were written."""
    paths, written = [], []
    for number, arguments in enumerate(calls):
        for position, argument in enumerate(arguments):
            np.save(path := folder / f"in_{number}_{position}.npy", argument)
            paths.append(path)
        written.append([folder / f"out_{number}_{position}.npy" for position in range(outputs)])
        for path in written[-1]:
            path.unlink(missing_ok=True)
        paths += written[-1]
    command = [*before, folder / "build" / name, *options, weights or folder / f"{name}.safetensors", *paths]
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    return done, [[np.load(path) for path in own if path.exists()] for own in written]


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Port(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("dtype", ctypes.c_char_p),
        ("itemsize", ctypes.c_int),
        ("rank", ctypes.c_int),
    )


class Library:
    """A context of the shared library."""

    def __init__(self, folder, name="model", weights=None):
        self.folder, self.name, self.header = folder, name, (folder / f"{name}.h").read_text()
        self.loaded, self.context = ctypes.CDLL(str(folder / "build" / f"lib{name}.so")), ctypes.c_void_p()
        axes = int(re.search(r"MOST_AXES = (\d+)", self.header)[1])
        fields = ("data", ctypes.c_void_p), ("bytes", ctypes.c_size_t), ("shape", ctypes.c_int64 * axes)
        self.Array = type("Array", (ctypes.Structure,), {"_fields_": fields})
        self.ports, port = [], ctypes.pointer(Port.in_dll(self.loaded, f"{name}_outputs"))
        while port[len(self.ports)].name:
            self.ports.append(port[len(self.ports)])
        self.call("create", bytes(weights or folder / f"{name}.safetensors"), ctypes.byref(self.context))

    def __del__(self):
        self.loaded[f"{self.name}_destroy"](self.context)

    def call(self, verb, *arguments):
        if status := self.loaded[f"{self.name}_{verb}"](*arguments):
            (message := self.loaded[f"{self.name}_message"]).restype = ctypes.c_char_p
            raise Failure(status, message().decode())

    def described(self, arrays):
        return (self.Array * len(arrays))(*((x.ctypes.data, x.nbytes, x.shape) for x in arrays))

    def __call__(self, *arguments):
        arrays = [np.array(x, order="C") for x in arguments]
        inputs, outputs = self.described(arrays), (self.Array * len(self.ports))()
        self.call("output_shapes", self.context, inputs, outputs)
        shapes = [own.shape[: port.rank] for own, port in zip(outputs, self.ports, strict=True)]
        results = [
            np.empty(shape, port.dtype.decode()) for shape, port in zip(shapes, self.ports, strict=True)
        ]
        assert [x.nbytes for x in results] == [own.bytes for own in outputs]
        self.call("run", self.context, inputs, self.described(results))
        return results

    def state(self):
        from safetensors.numpy import load_file

        self.call("save", self.context, bytes(path := self.folder / "saved.safetensors"))
        return load_file(path)


def built(f, folder, arguments=(), device="cpu", **options):
    graphc.export(f, folder, arguments, target=target_for(device), **options)
    make(folder)
    return Library(folder, options.get("name", "model"))
