"""graphc: a symbolic graph compiler for the CPU and CUDA.

Public are the names in `__all__` here, in the modules that it lists and those that they list in turn, and
`graphc.compat.install`. Every other module may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from graphc import distributed, gradient, ifelse, inspect, nn, optim, printing, tensor
from graphc.checkpoints import load, save
from graphc.compile.definition import clone
from graphc.compile.function import Function, function
from graphc.compile.signature import In, Out
from graphc.convolution import Convolution
from graphc.execute.mode import Mode
from graphc.exporting import export
from graphc.extend import Apply, Op, OpFromGraph, as_op
from graphc.graph.errors import (
    AxisError,
    CheckError,
    CheckpointError,
    CompileError,
    DeviceError,
    DisconnectedInputError,
    DomainError,
    GraphError,
    GraphTypeError,
    IndexRangeError,
    KernelError,
    LabelError,
    LinAlgError,
    MissingInputError,
    NanError,
    OutOfMemoryError,
    RewriteError,
    ShapeError,
    UndefinedGradientError,
    UnusedInputError,
)
from graphc.graph.shared import SharedVariable, shared
from graphc.graph.variable import Variable
from graphc.inspect import debugprint
from graphc.prefetching import prefetch
from graphc.reports.plan import Plan
from graphc.rewrite.traced import rule
from graphc.settings import config
from graphc.tensor import Lop, Rop, grad
from graphc.tensor.recomputation import recompute
from graphc.tensor.scan import foldl, foldr, map, reduce, scan, until
from graphc.tensor.symbolic import from_sympy

if TYPE_CHECKING:
    from graphc import darknet
    from graphc import onnx as onnx  # not in `__all__`, since it needs an extra
else:

    def __getattr__(name):
        """Few programs need these, so they are imported at their first use."""
        if name not in ("darknet", "onnx"):
            raise AttributeError(f"module 'graphc' has no attribute {name!r}")
        return import_module(f"graphc.{name}")


__version__ = "0.1.0"

__all__ = [
    "Apply",
    "AxisError",
    "CheckError",
    "CheckpointError",
    "CompileError",
    "Convolution",
    "DeviceError",
    "DisconnectedInputError",
    "DomainError",
    "Function",
    "GraphError",
    "GraphTypeError",
    "In",
    "IndexRangeError",
    "KernelError",
    "LabelError",
    "LinAlgError",
    "Lop",
    "MissingInputError",
    "Mode",
    "NanError",
    "Op",
    "OpFromGraph",
    "Out",
    "OutOfMemoryError",
    "Plan",
    "RewriteError",
    "Rop",
    "ShapeError",
    "SharedVariable",
    "UndefinedGradientError",
    "UnusedInputError",
    "Variable",
    "as_op",
    "clone",
    "config",
    "darknet",
    "debugprint",
    "distributed",
    "export",
    "foldl",
    "foldr",
    "from_sympy",
    "function",
    "grad",
    "gradient",
    "ifelse",
    "inspect",
    "load",
    "map",
    "nn",
    "optim",
    "prefetch",
    "printing",
    "recompute",
    "reduce",
    "rule",
    "save",
    "scan",
    "shared",
    "tensor",
    "until",
]
