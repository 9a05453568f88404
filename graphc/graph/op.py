"""What every op says about itself. Nothing here, or in any op, concerns a device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from numbers import Integral
from operator import attrgetter
from typing import Any, ClassVar, TypeAlias, dataclass_transform

from graphc.graph import origin, trial
from graphc.graph.errors import UndefinedGradientError
from graphc.graph.operators import late
from graphc.graph.sizes import Shape, Size, symbol
from graphc.graph.types import HALVES, Array, TensorType
from graphc.graph.variable import Apply, Variable
from graphc.settings import config

Gradients: TypeAlias = Sequence[Variable | None]


def no_data(variable: Variable) -> Array:
    raise AssertionError(f"a shape rule read {variable}, which its op does not list in sized_by")


@dataclasses.dataclass(slots=True)
class Known:
    """What a shape rule or a data check is told about one input."""

    variable: Variable
    shape: Shape
    fetch: Callable[[Variable], Array]
    size: Size | None = None  # the value of an integer scalar that follows from shapes alone
    runs: bool = True  # not in a loop of no steps, where an index that is out of range is never used

    @classmethod
    def declared(cls, variable: Variable, sizes: Sequence[Any]) -> Known:
        """From the sizes that a user declared. Any that is not a plain integer becomes a SymPy symbol."""
        shape = [
            int(s) if isinstance(s, Integral) else symbol(f"{variable}[{a}]") for a, s in enumerate(sizes)
        ]
        return cls(variable, tuple(shape), no_data)

    @property
    def value(self) -> Array:
        """The data. It may have to be computed, so ask only for what decides the matter."""
        return self.fetch(self.variable)

    @property
    def number(self) -> Any:
        """The value of a scalar."""
        return self.value.item() if self.size is None else self.size

    def __str__(self) -> str:
        text, owner = repr(self.variable), self.variable.owner
        return f"the output of {owner.op_name}" if owner and text == f"{owner.op_name}.out" else f"`{text}`"


@dataclass_transform(field_specifiers=(dataclasses.field,), frozen_default=True)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Op:
    """Each of graphc's subclasses is a frozen dataclass, compared and printed by its fields.

    An op with several outputs returns lists from `infer`, `shape` and `reference`.
    """

    is_view = False  # only rearranges or repeats its first input
    selects = False  # only picks elements of its first input, by data
    on_host = False  # Python runs it, between native segments; it needs no shape rule
    is_implicit = False  # a cast from or to half precision that graphc put around another op
    makes_size = False  # its output, an integer scalar, counts as a size even if it comes from data

    _compared: ClassVar[attrgetter[Any]]

    def __init_subclass__(cls, eq: bool = True) -> None:
        """Equality and the printed form are shared: generating them would be a fifth of the import."""
        if cls.__module__.startswith("graphc.") and (cls.__annotations__ or "__post_init__" in vars(cls)):
            dataclasses.dataclass(cls, frozen=True, eq=False, repr=False)
        cls._compared = attrgetter("__class__", *(f.name for f in dataclasses.fields(cls) if f.compare))
        if not eq:
            cls.__eq__, cls.__hash__ = object.__eq__, object.__hash__  # type: ignore[method-assign]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._compared(self) == self._compared(other)

    def __hash__(self) -> int:
        return hash(self._compared(self))

    def __repr__(self) -> str:
        shown = (f"{f.name}={getattr(self, f.name)!r}" for f in dataclasses.fields(self) if f.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    def infer(self, *inputs: Any, **_: Any) -> TensorType | list[TensorType]:
        """The output's type, from the inputs' types."""
        raise NotImplementedError

    def shape(self, *inputs: Any, **_: Any) -> Shape | list[Shape]:
        """The output's shape, from a `Known` per input. Raises if the shapes do not fit.

        Sizes may be symbolic, so compare them with the helpers in `graphc.graph.sizes`.
        """
        first: Known = inputs[0]
        return first.shape

    def check(self, *inputs: Any, **_: Any) -> None:
        """Raise if the data, given as a `Known` per input, is out of range."""

    def reference(self, *inputs: Any, **_: Any) -> Any:
        """The meaning of the op, in NumPy, for inputs that passed `shape` and `check`."""
        raise NotImplementedError

    def grad(self, node: Apply, *output_grads: Any, **_: Any) -> Gradients:
        """Gradients for the first inputs; None, or a short list, where it is zero.

        An output that the cost does not depend on has None as its gradient.
        """
        raise UndefinedGradientError(f"{self.name} has no gradient")

    def plain_grad(self, node: Apply, *output_grads: Variable | None) -> Gradients:
        """For an op whose `grad` is not the true gradient on purpose: the true one, which `Rop` needs."""
        return self.grad(node, *output_grads)

    def reads(self, node: Apply) -> Sequence[Variable]:
        """The inputs whose data the output is computed from."""
        return node.inputs

    def sized_by(self, node: Apply) -> Sequence[Variable]:
        """The scalar inputs whose values decide the output's shape."""
        return ()

    def differentiable(self, node: Apply) -> Sequence[Variable]:
        """The inputs that the output counts as a function of, when gradients are taken."""
        return self.reads(node)

    def size_rule(self, node: Apply) -> Callable[..., Size] | None:
        """If this node is arithmetic on sizes, a function from a `Known` per input to its value."""
        return None

    def first_output_only(self) -> Op | None:
        """A cheaper op with only the first output, for when nothing uses the others."""
        return None

    @property
    def takes_half(self) -> bool:
        """Whether it does no arithmetic on floats. Any other op never sees a half-precision tensor."""
        return self.is_view or self.selects

    def apply(self, *inputs: Variable) -> Apply:
        if any(x.dtype in HALVES for x in inputs) and not self.takes_half:
            inputs = tuple(map(late("widened", "graphc.ops.half"), inputs))
        types = self.infer(*(variable.type for variable in inputs))
        return announce(Apply(self, inputs, types if isinstance(types, list) else [types], origin.current()))

    def __call__(self, *inputs: Variable) -> Variable:
        """Apply the op, and return its first output. In half precision, that is rounded from float32."""
        result = self.apply(*inputs).out
        if any(x.dtype in HALVES for x in inputs) and not self.takes_half:
            meant = self.infer(*(x.type for x in inputs))
            result = late("rounded", "graphc.ops.half")(
                result, (meant[0] if isinstance(meant, list) else meant).dtype
            )
        return result

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def forward_name(self) -> str:
        """An op that was made for a gradient may also be a layer, which users know by another name."""
        return self.name

    def __str__(self) -> str:
        settings = shown_fields(self)
        return f"{self.name}{{{settings}}}" if settings else self.name


def announce(node: Apply) -> Apply:
    """Every node that a user builds passes through here."""
    if config.compute_test_value != "off":
        trial.attach(node)
    return node


def shown_fields(instance: Any) -> str:
    """The fields of a dataclass that differ from their defaults."""
    values = ((field, getattr(instance, field.name)) for field in dataclasses.fields(instance) if field.repr)
    return ", ".join(f"{field.name}={value}" for field, value in values if value != field.default)
