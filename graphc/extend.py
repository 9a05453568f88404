"""Users' own ops, in Theano's terms: Python code, a kernel, or a subgraph with a gradient of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import update_wrapper
from pathlib import Path
from typing import Any

from graphc.graph import origin, variable
from graphc.graph.errors import GraphTypeError, MissingInputError
from graphc.graph.op import announce
from graphc.graph.shared import SharedVariable
from graphc.graph.traversal import leaves, substitute
from graphc.graph.types import TensorType
from graphc.graph.variable import Constant, Variable
from graphc.ops.python import Block, NoGradient, Performed
from graphc.ops.shape import rebroadcast
from graphc.ops.templated import LANGUAGES, Templated, Tensor
from graphc.tensor.derivatives import Lop
from graphc.tensor.variables import as_tensor_variable


class Apply(variable.Apply):
    """What `make_node` returns: `op` on some inputs, with fresh variables for its outputs."""

    __slots__ = ()

    def __init__(self, op: Op, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        if not all(isinstance(x, Variable) for x in (*inputs, *outputs)) or any(x.owner for x in outputs):
            raise GraphTypeError(f"{op}: Apply needs variables, and new ones as outputs, such as x.type()")
        performed = _inner_op(op, tuple(x.type for x in inputs), tuple(x.type for x in outputs))
        super().__init__(performed, inputs, [], origin.current())
        self.outputs = tuple(outputs)
        for index, output in enumerate(outputs):
            output.owner, output.index = self, index


def _inner_op(op: Op, inputs: tuple[TensorType, ...], outputs: tuple[TensorType, ...]) -> Performed:
    given = {language: getattr(op, f"{language}_template", None) for language in LANGUAGES}
    templates = {
        name: t if isinstance(t, str) else Path(t).read_text("utf-8") for name, t in given.items() if t
    }
    if not templates:
        return Performed(op, inputs, outputs)
    if type(op).perform is Op.perform:
        raise GraphTypeError(f"{op} needs a perform beside its template: that is what the op means")
    templated = Templated(op, inputs, outputs, tuple(templates.items()), {"c", "cuda"} <= set(templates))
    sides = [[Tensor("p", "f32", ["1"] * t.ndim, "1") for t in types] for types in (inputs, outputs)]
    for language in templates:
        templated.render(language, *sides)  # so that a mistake in it is raised at the user's line
    return templated


def _as_types(op: object, inputs: Sequence[Any], types: Sequence[TensorType]) -> list[Variable]:
    variables = [as_tensor_variable(x) for x in inputs]
    if [(x.dtype, x.ndim) for x in variables] != [(t.dtype, t.ndim) for t in types]:
        got = ", ".join(str(x.type) for x in variables)
        raise GraphTypeError(f"{op} takes ({', '.join(map(str, types))}), got ({got})")
    return [rebroadcast(x, t.broadcastable) for x, t in zip(variables, types, strict=True)]


class Op:
    """The base of an op that runs as Python between native segments, or as a kernel of its own.

    Define `perform`, and either `make_node` or the lists `itypes` and `otypes`; for gradients, `grad` or
    `L_op`, and for `Rop` optionally `R_op`.
    Instances are equal, and merge in a graph, if the attributes named in `__props__` are.

    `c_template`, `cuda_template` and `opencl_template` are Jinja, as text or a `Path`: the statements for
    item `i`. An op with only the first two runs its CUDA on OpenCL. With any of them,
    `infer_shape(node, shapes)` gives the outputs' shapes, if not the first input's, and
    `work_items(node, shapes)` the number of items, if not one for each element of the first output.
    """

    __props__: tuple[str, ...] | None = None
    itypes: Sequence[TensorType] | None = None
    otypes: Sequence[TensorType] | None = None
    default_output: int | None = None
    c_template: str | Path | None = None
    cuda_template: str | Path | None = None
    opencl_template: str | Path | None = None

    def make_node(self, *inputs: Any) -> variable.Apply:
        """Check the inputs, and give an `Apply`. By default that goes by `itypes` and `otypes`."""
        if self.itypes is None or self.otypes is None:
            raise NotImplementedError(f"{self} needs make_node, or both itypes and otypes")
        return Apply(self, _as_types(self, inputs, self.itypes), [t() for t in self.otypes])

    def perform(self, node: Any, inputs: list[Any], output_storage: list[list[Any]]) -> None:
        """Store output i, an array, in `output_storage[i][0]`."""
        raise NotImplementedError(f"{self} has no perform; graphc does not run Theano's c_code")

    def grad(self, inputs: list[Variable], output_grads: list[Variable]) -> Sequence[Any]:
        """A gradient for each input."""
        return [NoGradient(f"{self} has no gradient")] * len(inputs)

    def L_op(
        self, inputs: list[Variable], outputs: list[Variable], output_grads: list[Variable]
    ) -> Sequence[Any]:
        """`grad`, for an op whose gradient uses its outputs."""
        return self.grad(inputs, output_grads)

    def __call__(self, *inputs: Any, return_list: bool = False, **options: Any) -> Any:
        node = announce(self.make_node(*inputs, **options))
        if self.default_output is not None:
            return [node.outputs[self.default_output]] if return_list else node.outputs[self.default_output]
        return list(node.outputs) if return_list or len(node.outputs) != 1 else node.out

    def _key(self) -> object:
        return id(self) if self.__props__ is None else tuple(getattr(self, name) for name in self.__props__)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and type(other) is type(self) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash((type(self), self._key()))

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.__props__ or ())
        return type(self).__name__ + (f"{{{settings}}}" if settings else "")


class _FromFunction(Op):
    def __init__(self, function: Callable[..., Any], itypes: Any, otypes: Any) -> None:
        self._function = function
        self.itypes, self.otypes = ([t] if isinstance(t, TensorType) else list(t) for t in (itypes, otypes))
        update_wrapper(self, function)

    def perform(self, node: Any, inputs: list[Any], output_storage: list[list[Any]]) -> None:
        results = self._function(*inputs)
        results = results if isinstance(results, list | tuple) else [results]
        for cell, result in zip(output_storage, results, strict=True):
            cell[0] = result

    def __reduce__(self) -> str:
        return self._function.__qualname__  # as a decorator, it has taken the function's name

    def __str__(self) -> str:
        return self._function.__name__


def as_op(itypes: Any, otypes: Any, infer_shape: Any = None) -> Callable[[Callable[..., Any]], Op]:
    """A decorator that makes an op, with no gradient, of a function on arrays. It needs no shape rule."""
    return lambda function: _FromFunction(function, itypes, otypes)


class OpFromGraph(Op):
    """A subgraph that is called like an op. It is always inlined, so it fuses with its surroundings.

    `grad_overrides(inputs, output_grads)` or `lop_overrides(inputs, outputs, output_grads)` replaces its
    gradient. So does a list of those with one entry per input, where "default" keeps the true one.
    `rop_overrides(inputs, tangents)` does the same for `Rop`.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        inline: bool = False,
        lop_overrides: Any = "default",
        grad_overrides: Any = "default",
        rop_overrides: Any = "default",
        name: str | None = None,
        **function_options: Any,
    ) -> None:
        if not all(
            isinstance(side, list | tuple) and all(isinstance(x, Variable) for x in side)
            for side in (inputs, outputs)
        ):
            raise GraphTypeError("OpFromGraph needs a list of input variables and a list of output variables")
        if "updates" in function_options or "givens" in function_options:
            raise GraphTypeError("OpFromGraph takes neither updates nor givens")
        if "default" not in (lop_overrides, grad_overrides):
            raise ValueError("OpFromGraph takes lop_overrides or grad_overrides, not both")
        for leaf in leaves(outputs, inputs):
            if leaf not in inputs and not isinstance(leaf, Constant | SharedVariable):
                raise MissingInputError(f"OpFromGraph needs `{leaf}`, which is not among its inputs")
        self.inputs, self.outputs, self.name = list(inputs), list(outputs), name
        if isinstance(rop_overrides, OpFromGraph):
            self.R_op = lambda inputs, tangents: rop_overrides(*inputs, *tangents, return_list=True)
        elif callable(rop_overrides):
            self.R_op = rop_overrides
        elif rop_overrides != "default":
            raise GraphTypeError("rop_overrides must be one function or OpFromGraph, for all the outputs")
        self._uses_outputs = lop_overrides != "default"
        self._overrides = lop_overrides if self._uses_outputs else grad_overrides

    def make_node(self, *inputs: Any) -> variable.Apply:
        arguments = _as_types(self, inputs, [x.type for x in self.inputs])
        results = substitute(self.outputs, dict(zip(self.inputs, arguments, strict=True)))
        return Block(self, len(results)).apply(*results, *arguments)

    def has_own_gradient(self) -> bool:
        """Whether an override or a subclass replaces the true gradient."""
        methods = ("grad", "L_op")
        redefined = any(
            m in vars(self) or getattr(type(self), m) is not getattr(OpFromGraph, m) for m in methods
        )
        return redefined or self._overrides != "default"

    def grad(self, inputs: list[Variable], output_grads: list[Variable]) -> Sequence[Any]:
        """The true gradient."""
        fresh = [x.type() for x in inputs]
        results = substitute(self.outputs, dict(zip(self.inputs, fresh, strict=True)))
        terms = Lop(results, fresh, output_grads, disconnected_inputs="ignore")
        return substitute(terms, dict(zip(fresh, inputs, strict=True)))

    def L_op(
        self, inputs: list[Variable], outputs: list[Variable], output_grads: list[Variable]
    ) -> Sequence[Any]:
        def run(override: Any) -> Any:
            groups = [inputs, outputs, output_grads] if self._uses_outputs else [inputs, output_grads]
            if isinstance(override, OpFromGraph):
                return override(*(x for group in groups for x in group), return_list=True)
            return override(*groups)

        def chosen(own: Any, true: Any) -> Any:
            if own == "default":
                return true
            return own if own is None or isinstance(own, NoGradient) else run(own)

        if callable(self._overrides) and not isinstance(self._overrides, NoGradient):
            result: Sequence[Any] = run(self._overrides)
            return result
        each = self._overrides if isinstance(self._overrides, list) else [self._overrides] * len(inputs)
        return [chosen(own, true) for own, true in zip(each, self.grad(inputs, output_grads), strict=True)]

    def __str__(self) -> str:
        return self.name or "OpFromGraph"
