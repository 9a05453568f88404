"""A product on CUDA: its precision, and the rule for an untuned one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from graphc.backends.cuda.architectures import has_tensor_cores
from graphc.backends.cuda.tiles import ranked
from graphc.backends.gpu.product import Product
from graphc.backends.gpu.vectors import bare_load
from graphc.graph.sizes import typical
from graphc.graph.types import HALVES
from graphc.plan.index import probed
from graphc.plan.operands import Operand
from graphc.plan.problems import ConvProblem
from graphc.plan.target import Target, factors_in

_LEAST_WORK = 2**18  # multiply-adds, below which a launch costs more than any method can save


def precision_for(factors: Sequence[Operand], target: Target) -> str:
    """What they are rounded to. Those that are halves already lose nothing on tensor cores."""
    if not has_tensor_cores(target.architecture):
        return "float32"
    first, *others = (load.dtype if (load := bare_load(x.at(probed(x.shape)[1]))) else "" for x in factors)
    return first if first in HALVES and set(others) == {first} else factors_in(target.flags.precision)


class CudaProduct(Product):
    @cached_property
    def precision(self) -> str:
        return precision_for([self.problem.left, self.problem.right], self.target)

    def usual_tile(self) -> str:
        return ranked(self.contractions[0], self.precision, self.target.processors)[0].name(self.precision)

    def suits_the_core(self) -> bool:
        """Tensor cores, if asked for, serve at every size."""
        if self.precision != "float32" or self.adds:
            return True
        problem = self.problem
        if (
            isinstance(problem, ConvProblem)
            and typical(problem.windowed.shape[1] // problem.geometry.groups) <= 2
        ):
            return False  # its vectors would be mostly padding
        return self.work >= _LEAST_WORK
