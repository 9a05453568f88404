"""A matrix product or a convolution as a GPU's methods and its autotuner see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from graphc.graph.sizes import Shape, Size, equal, product, typical
from graphc.plan.kernels import Contraction, Kernel
from graphc.plan.methods.direct import direct
from graphc.plan.problems import ConvProblem, ProductProblem
from graphc.plan.target import Target

PLAIN = "the plain template"


@dataclass(frozen=True)
class Product:
    """A float32 problem, with the precision that was asked for."""

    problem: ProductProblem
    target: Target

    @cached_property
    def precision(self) -> str:
        return "float32"

    @property
    def adds(self) -> bool:
        """Whether the parts of its split-K are added up atomically."""
        return (
            self.target.flags.atomics
            and isinstance(self.problem, ConvProblem)
            and self.problem.kind == "weights"
        )

    @cached_property
    def plain(self) -> Sequence[Kernel]:
        return direct(self.problem)

    @cached_property
    def contractions(self) -> list[Contraction]:
        """The largest first. There are none if the product is empty, depthwise or with a single row."""
        found = (k for k in self.plain if isinstance(k, Contraction))
        filled = [k for k in found if not any(equal(extent, 0) for extent in _extents(k))]
        return sorted(filled, key=lambda k: -typical(product(_extents(k))))

    @property
    def work(self) -> int:
        return sum(typical(product(_extents(k))) for k in self.contractions)

    @cached_property
    def geometry(self) -> str:
        """For a message. A size that varies is a star."""
        return self._described(str)

    @cached_property
    def kind(self) -> str:
        """What products that suit the same method have in common: all but their sizes, and roughly those."""
        window = self.problem.kernel if isinstance(self.problem, ConvProblem) else ()
        facts = tuple(map(typical, window)), self.usual_tile(), 4 ** (self.work.bit_length() // 2)
        return f"{self._described(lambda size: 'n')}, {facts}"

    def usual_tile(self) -> str:
        """The name of the one that the rule chooses."""
        raise NotImplementedError

    def _described(self, fixed: Callable[[int], str]) -> str:
        def described(shape: Shape, order: Sequence[int]) -> str:
            sizes = ", ".join(fixed(n) if isinstance(n, int) else "*" for n in shape)
            return f"({sizes}) in order {list(order)}"

        problem = self.problem
        a, b = (described(x.shape, x.memory_order()) for x in (problem.left, problem.right))
        result = described(problem.shape, problem.epilogue.stored_order)
        return f"{problem.name} of {a} and {b} into {result}, {self.precision}" + ", atomics" * self.adds

    def plainly(self, remark: str = "") -> list[Kernel]:
        method = PLAIN + remark
        return [replace(k, method=method) if isinstance(k, Contraction) else k for k in self.plain]


def _extents(k: Contraction) -> list[Size]:
    return [axis.extent for axis in (*k.axes, k.depth)]
