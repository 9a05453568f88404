"""What PyTorch's users write out of habit, and errors that give graphc's spelling.

Each was an error anyway. So `hasattr` and every call that works are as they would be without this module.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from opcode import opname
from typing import Any, NoReturn, TypeVar

from graphc.graph.errors import GraphTypeError

_T = TypeVar("_T")

TRAINING_STEP = "compile the whole step: graphc.function(inputs, loss, updates=optimiser.updates(loss))"
DEVICES = "graphc.function(..., device=...) chooses the device"

OF_VARIABLES = {
    "view": "use x.reshape((a, b))",
    "view_as reshape_as": "use x.reshape(y.shape)",
    "permute": "use x.transpose(0, 2, 1)",
    "t mT": "use x.swapaxes(-1, -2)",
    "unsqueeze": "use x[:, None], or T.shape_padaxis(x, axis)",
    "expand expand_as": "an axis made by x[:, None] broadcasts by itself; else use T.alloc(x, *shape)",
    "repeat_interleave": "use x.repeat(n, axis)",
    "chunk split unbind narrow": "use slices, or T.split(x, sizes, len(sizes), axis)",
    "contiguous": "leave it out, since the compiler chooses layouts",
    "dim": "use x.ndim",
    "numel": "use x.size",
    "float double half long int bool type_as": 'use x.astype("float32"), with the dtype that you want',
    "to": f"x.astype(dtype) converts, and {DEVICES}",
    "cuda cpu device": DEVICES,
    "item numpy tolist": "it has no value until graphc.function(inputs, x) or x.eval({input: value}) runs",
    "backward grad": f"use graphc.grad(loss, parameters), or {TRAINING_STEP}",
    "detach": "use graphc.gradient.disconnected_grad(x)",
    "clone": "leave it out, since a variable never changes",
    "masked_fill masked_fill_": "use x = T.where(mask, value, x)",
    "gather": "use T.take_along_axis(x, indices, axis)",
    "clamp": "use x.clip(low, high), T.maximum(x, low) or T.minimum(x, high)",
    "matmul mm bmm": "use x @ y",
    "pow": "use x ** y",
    "abs": "use abs(x)",
    "rsqrt": "use 1 / T.sqrt(x)",
    "eq ne": "use T.eq(x, y) or T.neq(x, y)",
    "softmax log_softmax relu sigmoid": "use the function of that name in graphc.nn.functional",
    "add_ sub_ mul_ div_ copy_ fill_ zero_": "a variable never changes; a shared one has set_value",
}
OF_MODULES = {
    "register_buffer": "assign graphc.shared(array) to an attribute",
    "register_parameter add_module": "assign it to an attribute",
    "modules children named_children": "use named_modules(), which is a dict",
    "buffers named_buffers": "state() has them, with the parameters",
    "apply": "loop over named_modules().values()",
    "to cuda cpu": DEVICES,
    "float double half": "give each layer dtype=, or graphc.function a precision=",
    "zero_grad": f"no gradients are stored; {TRAINING_STEP}",
}
_KEYWORDS = {
    "dim": "axis=",
    "keepdim": "keepdims=",
    "unbiased": "ddof=1",
    "correction": "ddof=",
    "start_dim": "x.flatten(start_dim + 1)",
    "end_dim": "x.reshape(shape)",
}


class Missing:
    """A class attribute that is not there. Unlike `__getattr__`, it does not slow down the others."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, instance: Any, owner: type | None = None) -> NoReturn:
        raise AttributeError(self._message)


def explain_missing(cls: type, what: str, spellings: Mapping[str, str]) -> None:
    """Each key has one or more names. An instance or a subclass may still define them."""
    for names, spelling in spellings.items():
        for name in names.split():
            setattr(cls, name, Missing(f"{what} has no attribute {name!r}: {spelling}"))


def explain_keywords(method: str, keywords: Iterable[str]) -> None:
    """After a TypeError from a variable's method."""
    if found := [f"for {name}= use {_KEYWORDS[name]}" for name in keywords if name in _KEYWORDS]:
        raise GraphTypeError(f"{method} does not take PyTorch's keywords: {'; '.join(found)}") from None


class ByName(dict[str, _T]):
    """A dict, where PyTorch gives pairs. Python's own error for `for name, x in ...` would not say so."""

    def __iter__(self) -> Iterator[str]:
        return map(_Name, super().__iter__())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


class _Name(str):
    def __iter__(self) -> Iterator[str]:
        caller = sys._getframe(1)  # only its instruction tells unpacking a pair from a loop over the letters
        operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if (opname[operation], count) == ("UNPACK_SEQUENCE", 2):
            raise ValueError(f"cannot unpack the name {self!r}: this is a dict, so loop over its .items()")
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)
