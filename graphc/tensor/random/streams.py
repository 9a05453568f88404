"""The stream whose methods follow NumPy's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphc.graph.errors import GraphTypeError
from graphc.graph.patterns import uniform_value
from graphc.graph.shared import SharedVariable
from graphc.graph.types import Array
from graphc.graph.variable import Variable
from graphc.ops.shape import alloc, rebroadcast, size_of
from graphc.tensor.arguments import integer_scalar, of_rank
from graphc.tensor.ordering import searchsorted
from graphc.tensor.random import sampling
from graphc.tensor.random.base import Streams, converted, draw_sizes, within
from graphc.tensor.selection import permute_row_elements
from graphc.tensor.variables import as_tensor_variable


class RandomStreams(Streams):
    """Draws with NumPy's arguments. `size` is a tuple, a vector, or None for the parameters' shape."""

    def __init__(self, seed: Any = None) -> None:
        super().__init__(seed)

    def __getitem__(self, state: SharedVariable) -> Array:
        return state.get_value()

    def __setitem__(self, state: SharedVariable, value: Array) -> None:
        state.set_value(value)

    def _flags(self, size: Any, sizes: Sequence[Variable]) -> list[bool]:
        """Of a size that is given, only a plain 1 in a tuple broadcasts."""
        if size is None:
            return super()._flags(size, sizes)
        if not isinstance(size, list | tuple):
            return [False] * len(sizes)
        return [
            not isinstance(s, Variable) and uniform_value(n) == 1 for s, n in zip(size, sizes, strict=True)
        ]

    def uniform(
        self, size: Any = None, low: Any = 0.0, high: Any = 1.0, ndim: int | None = None, dtype: Any = None
    ) -> Variable:
        """From `low` up to, but never, `high`."""
        return self._uniform(size, low, high, ndim, dtype)

    def normal(
        self, size: Any = None, avg: Any = 0.0, std: Any = 1.0, ndim: int | None = None, dtype: Any = None
    ) -> Variable:
        return self._normal(size, avg, within(std, "normal: std"), ndim, dtype, truncate=False)

    def binomial(
        self,
        size: Any = None,
        n: Any = 1,
        p: Any = 0.5,
        ndim: int | None = None,
        dtype: Any = "int64",
        prob: Any = None,
    ) -> Variable:
        """The successes in `n` trials of chance `p`, whose older name is `prob`."""
        trials, chance = within(n, "binomial: n"), within(p if prob is None else prob, "binomial: p", 1)
        sizes = draw_sizes(size, ndim, trials, chance)
        return self._draw(sizes, lambda b: sampling.binomial(b, trials, chance), dtype, [False] * len(sizes))

    def poisson(
        self, size: Any = None, lam: Any = 1.0, ndim: int | None = None, dtype: Any = "int64"
    ) -> Variable:
        return self._elementwise(size, ndim, dtype, sampling.poisson, within(lam, "poisson: lam"))

    def random_integers(
        self, size: Any = None, low: Any = 0, high: Any = 1, ndim: int | None = None, dtype: Any = "int64"
    ) -> Variable:
        """From `low` to `high`, both included."""
        first, last = (converted(as_tensor_variable(x), "int64") for x in (low, high))
        span = within(last - first, "random_integers: high - low")
        return self._elementwise(
            size, ndim, dtype, lambda bits, a, n: a + sampling.integers(bits, n + 1), first, span
        )

    def choice(
        self,
        size: Any = None,
        a: Any = 2,
        replace: bool = True,
        p: Any = None,
        ndim: int | None = None,
        dtype: Any = "int64",
    ) -> Variable:
        """Elements of the vector `a`, or of `arange(a)`, with the chances `p` or else equal ones.

        One of chance zero never comes up. If too few are left, the call raises a `DomainError`.
        """
        pool, sizes = as_tensor_variable(a), draw_sizes(size, ndim)
        if pool.ndim > 1 or isinstance(replace, Variable):
            raise GraphTypeError("choice needs a count or a vector as `a`, and True or False as `replace`")
        count = size_of(pool, 0) if pool.ndim else integer_scalar(within(pool, "choice: a"), "choice: a")
        weights = None
        if p is not None:  # `alloc` checks that there is one chance for each element
            weights = alloc(rebroadcast(of_rank(within(p, "choice: p"), 1, "choice: p"), [False]), [count])

        def sample(bits: Variable) -> Variable:
            if not replace:
                picked = sampling.without_replacement(bits, weights, sizes, len(sizes))
            elif weights is None:
                picked = sampling.integers(bits, count)
            else:
                ends = sampling.running_share(weights, normalise=True)
                picked = searchsorted(ends, sampling.unit(bits, "float64"), "right")
            return pool[picked] if pool.ndim else picked

        return self._draw(sizes if replace else [count], sample, dtype, self._flags(size, sizes))

    def permutation(
        self, size: Any = None, n: Any = 1, ndim: int | None = None, dtype: Any = "int64"
    ) -> Variable:
        """Permutations of `arange(n)`, along one more axis than `size` has."""
        sizes = [] if size is None or (isinstance(size, tuple) and not size) else draw_sizes(size, ndim)
        flags = [*self._flags(size, sizes), False]
        return self._draw([*sizes, integer_scalar(n, "permutation: n")], sampling.ordering, dtype, flags)

    def shuffle_row_elements(self, input: Any) -> Variable:
        """Each row in an order of its own, which the result has as `permutation`."""
        x = as_tensor_variable(input)
        order = self.permutation(x.shape[:-1], x.shape[-1], x.ndim - 1)
        shuffled = permute_row_elements(x, order)
        vars(shuffled).update(permutation=order)
        return shuffled

    def multinomial(
        self,
        size: Any = None,
        n: Any = 1,
        pvals: Any = (0.5, 0.5),
        ndim: int | None = None,
        dtype: Any = "int64",
    ) -> Variable:
        """Counts of `n` trials, along one more axis than `size` has. The last chance is what is left.

        But a last chance of zero stays zero, if the others add up to over 0.98.
        """
        return self._multinomial(size, n, within(pvals, "multinomial: pvals", 1), ndim, dtype, False)
