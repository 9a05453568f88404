"""The table from ops to their lowerings, and what a lowering is given to work with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from graphc.graph.op import Op
from graphc.graph.sizes import Shape
from graphc.graph.variable import Apply
from graphc.plan.expr import Buffer, Expr, Literal, Store
from graphc.plan.index import Index, Position
from graphc.plan.kernels import Kernel
from graphc.plan.loops import Parallelism
from graphc.plan.methods.sequels import completed
from graphc.plan.operands import Operand, Sequel
from graphc.plan.problems import Method, Problem, choose

if TYPE_CHECKING:
    from graphc.plan.steps import StepBuilder


class Access(Enum):
    """How a node reads one of its inputs. Fusion knows no more about an op than this."""

    SAME = auto()  # the element at the output's own position
    REARRANGED = auto()  # each element for exactly one output element
    ONCE = auto()  # each element about once at most
    REPEATED = auto()
    AGAIN = auto()  # it is as large as attention's scores, so it is computed again sooner than stored


class StoreOutput(Protocol):
    def __call__(self, at: Position, value: Expr | None, output: int = 0) -> list[Store]: ...


@dataclass(frozen=True)
class Site:
    """A template op's surroundings. The shape, order and dtype are those of its first output."""

    node: Apply
    builder: StepBuilder
    inputs: Sequence[Operand]
    shape: Shape
    order: Sequence[int]
    dtype: str
    device: Parallelism
    store: StoreOutput
    failed: Buffer | None
    sequel: Sequel | None
    unchanging: Sequence[bool]  # whether each of the first inputs is mostly the same from call to call

    def solved(self, problem: Problem) -> list[Kernel]:
        def whole(method: Method) -> list[Kernel] | None:
            kernels = method.kernels()
            return None if kernels is None else completed(kernels, problem.sequel, self.device)

        methods = self.builder.backend.methods(problem)
        return choose(method._replace(kernels=partial(whole, method)) for method in methods)

    def fail(self, when: Expr) -> Store:
        """Marks the call as failed. Kernels go on, so they must still stay within their buffers."""
        assert self.failed
        return Store(self.failed, Index(), Literal("int32", 1), when)


AccessRule = Callable[[Apply, int], Access]


@dataclass(frozen=True)
class PointwiseLowering:
    element: Callable[..., Expr]  # of (op, position, output shape, *operands)
    access: AccessRule
    cheap: Callable[[Apply], bool]  # costs less to compute again than to store
    forward: Callable[[Any, Position, Shape, Shape], Position] | None  # where a REARRANGED element goes
    hosts_sums = True


class FoldRule(NamedTuple):
    """For an op that reduces its first input's shape over its `axes`."""

    combine: Callable[[Any], str]
    term: Callable[..., Expr]  # of (op, position, *operands)
    result: Callable[..., Expr]  # of (op, total, *operands)


@dataclass(frozen=True)
class TemplateLowering:
    kernels: Callable[[Any, Site], Sequence[Kernel]]
    access: AccessRule
    costly: bool  # bound by arithmetic, so work in its epilogue is all but free
    has_epilogue: bool
    checks_data: bool
    stores_twice: bool  # its epilogue may run again for an element, and the last time counts
    hosts_sums: bool  # sums of its result can be taken in its epilogue
    element: Callable[..., Expr] | None  # as a pointwise op has, if it can be part of a joint of rows
    fold: FoldRule | None


_LOWERINGS: dict[type, PointwiseLowering | TemplateLowering] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _rule(access: Access | AccessRule) -> AccessRule:
    return (lambda node, position: access) if isinstance(access, Access) else access


def pointwise_op(
    op: type[Op],
    access: Access | AccessRule,
    cheap: Callable[[Apply], bool] = lambda node: True,
    forward: Callable[[Any, Position, Shape, Shape], Position] | None = None,
) -> Callable[[_Function], _Function]:
    def register(element: _Function) -> _Function:
        _LOWERINGS[op] = PointwiseLowering(element, _rule(access), cheap, forward)
        return element

    return register


def template_op(
    op: type[Op],
    access: Access | AccessRule,
    costly: bool = False,
    has_epilogue: bool = True,
    checks_data: bool = False,
    stores_twice: bool = False,
    hosts_sums: bool = False,
    element: Callable[..., Expr] | None = None,
    fold: FoldRule | None = None,
) -> Callable[[_Function], _Function]:
    def register(kernels: _Function) -> _Function:
        _LOWERINGS[op] = TemplateLowering(
            kernels, _rule(access), costly, has_epilogue, checks_data, stores_twice, hosts_sums, element, fold
        )
        return kernels

    return register


def lowering_of(op: Op) -> PointwiseLowering | TemplateLowering:
    for kind in type(op).__mro__:
        if kind in _LOWERINGS:
            return _LOWERINGS[kind]
    raise NotImplementedError(f"{op.name} has no kernel; it runs only with device='numpy'")


def fold_of(op: Op) -> FoldRule | None:
    return lowering.fold if isinstance(lowering := lowering_of(op), TemplateLowering) else None


def is_pointwise(op: Op) -> bool:
    return lowering_of(op).element is not None
