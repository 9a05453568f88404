"""The state of a random stream, and the way from it to a draw.

Each draw owns a shared state of two numbers: a key, and how many calls have used it. Element i of a
call is made from `threefry(threefry(key, calls), i)`, so one seed gives the same draws on every device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from graphc.graph.errors import DomainError, ShapeError
from graphc.graph.patterns import uniform_value
from graphc.graph.shared import SharedVariable, shared
from graphc.graph.types import FLOATS, Array, dtype_name, upcast
from graphc.graph.variable import Constant, Variable
from graphc.ops.constants import constant
from graphc.ops.elemwise import Identity, cast
from graphc.ops.random import threefry
from graphc.ops.shape import rebroadcast, size_of, sizes_of
from graphc.settings import config
from graphc.tensor.arguments import checked, integer_scalar, shape_argument
from graphc.tensor.math import add
from graphc.tensor.random import sampling
from graphc.tensor.variables import as_tensor_variable

_ONE_CALL = np.array([0, 1], "uint64")
_rewinds: ContextVar[ExitStack | None] = ContextVar("rewinds", default=None)


def within(value: Any, what: str, high: float = np.inf) -> Variable:
    """A parameter that is not negative."""
    x, message = as_tensor_variable(value), f"{what} must lie between 0 and {high}"
    if not isinstance(x, Constant):
        return checked(x, (x >= 0) & (x <= high), message)
    if not np.all((x.data >= 0) & (x.data <= high)):
        raise DomainError(f"{message}, got {x.data}")
    return x


def draw_sizes(size: Any, ndim: int | None, *parameters: Variable) -> list[Variable]:
    """The shape of a draw. The parameters supply all of it if `size` is None, and any size that is -1."""
    model = add(*parameters) if parameters else constant(0)
    if size is None:
        return sizes_of(model)
    sizes = shape_argument(size, ndim)
    if model.ndim > len(sizes):
        raise ShapeError(f"a draw of {len(sizes)} dimensions cannot have parameters of {model.ndim}")
    for axis, value in enumerate(map(uniform_value, sizes), model.ndim - len(sizes)):
        if value == -1 and axis >= 0:
            sizes[axis - model.ndim] = size_of(model, axis)
        elif value is not None and value < 0:
            raise ShapeError(f"the size {size} has a negative entry that no parameter fills in")
    return sizes


def _float_dtypes(dtype: Any, *parameters: Variable) -> tuple[str, str]:
    """The dtype to compute in, and the result's."""
    result = dtype_name(dtype) if dtype else upcast(config.floatX, *(x.dtype for x in parameters))
    return upcast(result, "float32") if result in FLOATS else "float64", result


def converted(x: Variable, dtype: str) -> Variable:
    """A cast after which a constant is still one."""
    return constant(x.data, dtype=dtype) if isinstance(x, Constant) else cast(x, dtype)


def drawn_once(draw: Variable) -> Variable:
    """Marks a layer's draw. A loop that only reads it will not draw it again at each step, as Theano's do."""
    vars(draw)["rng"].tag.drawn_once = True
    return draw


@contextmanager
def without_trace() -> Iterator[None]:
    """For a graph that will never run: afterwards, each stream is as if its draws had not been made."""
    token = _rewinds.set(rewinds := ExitStack())
    try:
        with rewinds:
            yield
    finally:
        _rewinds.reset(token)


class Streams:
    """What the two kinds of stream share. They differ only in their arguments and types."""

    _copies = 0

    def __init__(self, seed: Any) -> None:
        self.default_instance_seed = seed
        self.state_updates: list[tuple[Any, ...]] = []
        self.set_rstate(seed)

    def set_rstate(self, seed: Any) -> None:
        """Seed the draws that are yet to be made."""
        self.rstate = np.array([np.random.SeedSequence(seed).generate_state(1, np.uint64)[0], 0], "uint64")

    def seed(self, seed: Any = None) -> None:
        """Put every draw in the state that it would have in a new stream with this seed."""
        self.set_rstate(self.default_instance_seed if seed is None else seed)
        for state, *_ in self.state_updates:
            state.set_value(self._fresh_state())

    def updates(self) -> list[tuple[Any, ...]]:
        """A (state, next state) pair for each draw so far. `function` applies them unasked."""
        return list(self.state_updates)

    def state(self) -> dict[str, SharedVariable]:
        """The shared variable behind each draw so far, by the draw's number."""
        return {str(number): state for number, (state, *_) in enumerate(self.state_updates)}

    def _part_from(self, original: Streams) -> None:
        """Give the draws that a copy is yet to make a seed of their own."""
        original._copies += 1
        entropy = np.random.SeedSequence([*map(int, original.rstate), original._copies])
        self.default_instance_seed = int(entropy.generate_state(1)[0] % 2**30) + 1
        self.set_rstate(self.default_instance_seed)

    def _rewind(self, rstate: Array, draws: int) -> None:
        self.rstate, self.state_updates = rstate, self.state_updates[:draws]

    def _fresh_state(self) -> Array:
        key, self.rstate = threefry.reference(self.rstate[:1], self.rstate[1:]), self.rstate + _ONE_CALL
        return np.array([key[0], 0], "uint64")

    def _draw(
        self,
        sizes: Sequence[Variable],
        sample: Callable[[Variable], Variable],
        dtype: Any,
        flags: Sequence[bool] | None = None,
    ) -> Variable:
        """`sample` of new random bits. The first axes get `flags`, which default to those of the bits."""
        if rewinds := _rewinds.get():
            rewinds.callback(self._rewind, self.rstate, len(self.state_updates))
        state = shared(np.zeros(2, "uint64"))
        bits = sampling.random_bits(threefry(state[0], state[1]), sizes)
        value = cast(sample(bits), dtype_name(dtype))
        flags = bits.broadcastable if flags is None else flags
        draw = Identity()(rebroadcast(value, [*flags, *value.broadcastable[len(flags) :]]))
        state.set_value(self._fresh_state())
        state.default_update, state.tag.is_rng = state + _ONE_CALL, True
        self.state_updates.append((state, state.default_update))
        vars(draw).update(rng=state, rstate=state, update=self.state_updates[-1])
        return draw

    def _flags(self, size: Any, sizes: Sequence[Variable]) -> list[bool]:
        return [uniform_value(length) == 1 for length in sizes]

    def _elementwise(
        self, size: Any, ndim: int | None, dtype: Any, sample: Callable[..., Variable], *parameters: Variable
    ) -> Variable:
        sizes = draw_sizes(size, ndim, *parameters)
        return self._draw(sizes, lambda bits: sample(bits, *parameters), dtype, self._flags(size, sizes))

    def _uniform(self, size: Any, low: Any, high: Any, ndim: int | None, dtype: Any) -> Variable:
        bounds = as_tensor_variable(low), as_tensor_variable(high)
        working, dtype = _float_dtypes(dtype, *bounds)
        sample = partial(sampling.uniform, dtype=dtype)
        return self._elementwise(size, ndim, dtype, sample, *(converted(x, working) for x in bounds))

    def _normal(
        self, size: Any, avg: Any, std: Any, ndim: int | None, dtype: Any, truncate: bool
    ) -> Variable:
        def sample(bits: Variable, avg: Variable, std: Variable) -> Variable:
            return avg + std * sampling.normal(bits, working, truncate)

        moments = as_tensor_variable(avg), as_tensor_variable(std)
        working, dtype = _float_dtypes(dtype, *moments)
        return self._elementwise(size, ndim, dtype, sample, *(converted(x, working) for x in moments))

    def _multinomial(
        self, size: Any, n: Any, pvals: Variable, ndim: int | None, dtype: Any, normalise: bool
    ) -> Variable:
        trials = within(n, "multinomial: n")
        sizes = draw_sizes(size, ndim, trials, pvals[..., 0])
        return self._draw(
            [*sizes, trials.max() if trials.ndim else integer_scalar(trials, "multinomial: n")],
            lambda bits: sampling.multinomial(bits, trials, pvals, normalise),
            dtype,
            [*self._flags(size, sizes), pvals.broadcastable[-1]],
        )
