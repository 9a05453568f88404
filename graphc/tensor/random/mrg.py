"""The stream that Lasagne and Keras use. Only its arguments are those of Theano's MRG generator."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.graph.errors import GraphTypeError
from graphc.graph.variable import Variable
from graphc.ops.constants import constant
from graphc.ops.shape import size_of, sizes_of
from graphc.tensor.arguments import integer_scalar, of_rank
from graphc.tensor.random import sampling
from graphc.tensor.random.base import Streams, within
from graphc.tensor.variables import as_tensor_variable

_MRG_SEEDS = 2147462579
_TRUNCATED_STD = 0.8796256610342398  # of a standard normal that is cut off at 2


class MRG_RandomStreams(Streams):
    """Draws with the arguments of Theano's MRG streams. `nstreams` and `target` change nothing."""

    def __init__(self, seed: Any = 12345, use_cuda: bool | None = None) -> None:
        super().__init__(seed)

    def set_rstate(self, seed: Any) -> None:
        """Seed the draws that are yet to be made, with one positive integer or with six."""
        if np.shape(seed) not in ((), (6,)) or np.asarray(seed).dtype.kind not in "iu":
            raise GraphTypeError(f"the seed must be one integer or six, got {seed!r}")
        if not np.any(seed) or (not np.ndim(seed) and seed >= _MRG_SEEDS):
            raise ValueError(f"the seed must be above 0 and below {_MRG_SEEDS}, got {seed}")
        super().set_rstate(seed)

    def uniform(
        self,
        size: Any,
        low: Any = 0.0,
        high: Any = 1.0,
        ndim: int | None = None,
        dtype: Any = None,
        nstreams: int | None = None,
        target: str | None = None,
    ) -> Variable:
        """From `low` up to, but never, `high`."""
        return self._uniform(size, low, high, ndim, dtype)

    def normal(
        self,
        size: Any,
        avg: Any = 0.0,
        std: Any = 1.0,
        ndim: int | None = None,
        dtype: Any = None,
        nstreams: int | None = None,
        truncate: bool = False,
        target: str | None = None,
    ) -> Variable:
        """With `truncate`, nothing lies further than `2 * std` from `avg`."""
        return self._normal(size, avg, std, ndim, dtype, truncate)

    def truncated_normal(
        self,
        size: Any,
        avg: Any = 0.0,
        std: Any = 1.0,
        ndim: int | None = None,
        dtype: Any = None,
        nstreams: int | None = None,
        target: str | None = None,
    ) -> Variable:
        """A truncated normal, widened so that its deviation is `std` after the cut."""
        return self._normal(size, avg, std / constant(_TRUNCATED_STD), ndim, dtype, truncate=True)

    def binomial(
        self,
        size: Any = None,
        n: Any = 1,
        p: Any = 0.5,
        ndim: int | None = None,
        dtype: Any = "int64",
        nstreams: int | None = None,
        target: str | None = None,
    ) -> Variable:
        """The successes in `n` trials of chance `p`."""
        trials, chance = within(n, "binomial: n"), as_tensor_variable(p)
        return self._elementwise(size, ndim, dtype, sampling.binomial, trials, chance)

    def multinomial(
        self,
        size: None = None,
        n: Any = 1,
        pvals: Any = None,
        ndim: None = None,
        dtype: Any = "int64",
        nstreams: int | None = None,
        target: str | None = None,
    ) -> Variable:
        """Counts of `n` trials, for each row of chances. The dtype "auto" is that of the chances."""
        rows = _rows_of_chances(pvals, size, ndim)
        return self._multinomial(
            None, n, rows, None, rows.dtype if dtype == "auto" else dtype, normalise=True
        )

    def choice(
        self,
        size: Any = 1,
        a: None = None,
        replace: bool = True,
        p: Any = None,
        ndim: None = None,
        dtype: Any = "int64",
        nstreams: int | None = None,
        target: str | None = None,
    ) -> Variable:
        """For each row of chances, `size` different columns in the order that they were drawn."""
        if replace:
            raise NotImplementedError("this choice needs replace=False; with replacement, use multinomial")
        if a is not None:
            raise GraphTypeError("this choice returns positions, so `a` must be None")
        weights = _rows_of_chances(p, ndim)
        shape = [size_of(weights, 0), integer_scalar(size, "choice: size")]
        return self._draw(
            sizes_of(weights),
            lambda bits: sampling.without_replacement(bits, weights, shape, 1),
            "int64" if dtype == "auto" else dtype,
            [weights.broadcastable[0], False],
        )

    def multinomial_wo_replacement(
        self,
        size: None = None,
        n: Any = 1,
        pvals: Any = None,
        ndim: None = None,
        dtype: Any = "int64",
        nstreams: int | None = None,
        target: str | None = None,
    ) -> Variable:
        """The older name of `choice`."""
        return self.choice(n, replace=False, p=_rows_of_chances(pvals, size, ndim), dtype=dtype)


def _rows_of_chances(chances: Any, *unwanted: Any) -> Variable:
    if chances is None:
        raise GraphTypeError("a matrix of chances is needed")
    if any(argument is not None for argument in unwanted):
        raise ValueError("the chances decide the shape of this draw, so it takes no other size and no ndim")
    return of_rank(chances, 2, "the chances", NotImplementedError)
