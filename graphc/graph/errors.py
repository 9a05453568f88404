"""graphc's errors. Each also derives from the builtin that Theano or NumPy would raise."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from collections.abc import Sequence

    from graphc.graph.op import Known
    from graphc.graph.variable import Apply


class GraphError(Exception):
    """Base of every error that graphc raises about a graph, a call or a device.

    An op raises one with only a cause. Whoever ran the op says where, and the compiled function
    then replaces the message by the full report.
    """

    __module__ = "graphc"

    def __init__(self, cause: str, hint: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.hint = hint
        self.node: Apply | None = None
        self.inputs: Sequence[Known] = ()
        self.loop: Apply | None = None  # the outermost scan that has `node` in its body
        self.details = ""  # printed below the report

    def because(self, cause: str) -> Self:
        self.cause, self.args = cause, (cause,)
        return self

    def __init_subclass__(cls) -> None:
        cls.__module__ = "graphc"  # tracebacks show the name that users can import

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args  # the message crosses to another process; the graph stays


class GraphTypeError(GraphError, TypeError):
    """A variable or an argument has the wrong dtype, rank or kind."""


class ShapeError(GraphError, ValueError):
    """Sizes do not fit together."""


class AxisError(ShapeError, IndexError):
    """A tensor has no such axis."""


class IndexRangeError(GraphError, IndexError):
    """An index lies outside its axis."""


class LabelError(GraphError, ValueError, IndexError):
    """A class label or a sequence length is out of range. Theano raised either builtin for this."""


class DomainError(GraphError, ValueError):
    """An argument has a value for which its function is not defined."""


class OutOfMemoryError(GraphError, MemoryError):
    """A plan, or a prefetched batch, does not fit on its device."""


class LinAlgError(GraphError, np.linalg.LinAlgError):
    """LAPACK refused a matrix: it is singular, say, or not square."""


class CheckError(GraphError, AssertionError):
    """The condition of an `Assert` is false."""


class NanError(GraphError, FloatingPointError, AssertionError):
    """The NaN guard found a NaN or an infinity. Theano's guard raised an `AssertionError`."""


class KernelError(GraphError, RuntimeError):
    """In debug mode, a kernel's result is not NumPy's."""


class MissingInputError(GraphError):
    """The outputs need a variable that is not among the function's inputs."""


class UnusedInputError(GraphError):
    """An input of a function is not needed for its outputs."""


class DisconnectedInputError(GraphError, ValueError):
    """A gradient was asked for a variable that the cost does not depend on."""


class UndefinedGradientError(GraphError, TypeError, NotImplementedError):
    """A gradient has to pass through an op that has none."""


class GradientError(GraphError):
    """A gradient disagrees with finite differences."""


class RewriteError(GraphError, RuntimeError):
    """A rewrite rule crashed, changed a type, never settled or, in debug mode, changed a value."""


class CheckpointError(GraphError, ValueError):
    """A file is damaged, or does not suit the state that it is to fill."""


class CompileError(GraphError, RuntimeError):
    """The C compiler or nvcc refused generated source."""


class DeviceError(GraphError, RuntimeError):
    """The chosen device cannot be used."""
