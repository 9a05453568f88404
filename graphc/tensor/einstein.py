"""Einstein's notation, as transposes, sums and matrix products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from graphc.graph.errors import ShapeError
from graphc.graph.types import upcast
from graphc.graph.variable import Variable
from graphc.ops.elemwise import cast
from graphc.ops.shape import alloc, dimshuffle, size_of
from graphc.tensor.diagonals import diagonal
from graphc.tensor.products import contract
from graphc.tensor.variables import as_tensor_variable

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    x: Variable
    labels: list[str]

    def ordered(self, labels: Sequence[str]) -> Variable:
        """A label that it lacks becomes a broadcastable axis."""
        return dimshuffle(self.x, [self.labels.index(a) if a in self.labels else "x" for a in labels])

    def keeping(self, needed: Collection[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        summed = cast(self.x.sum(axes), self.x.dtype) if axes else self.x
        return _Term(summed, [label for label in self.labels if label in needed])


def einsum(subscripts: str, *operands: Any) -> Variable:
    """As NumPy's. The operands are multiplied from left to right, and only flagged axes broadcast."""
    if len(operands) == 1 and isinstance(operands[0], list | tuple):  # as PyTorch allows
        operands = tuple(operands[0])
    tensors = [as_tensor_variable(x) for x in operands]
    inputs, output = _parsed(subscripts, tensors)
    dtype = upcast(*(x.dtype for x in tensors))
    result, *rest = (_distinct(cast(x, dtype), labels) for x, labels in zip(tensors, inputs, strict=True))
    while rest:
        factor, *rest = rest
        result = _product(result, factor, {*output, *(label for term in rest for label in term.labels)})
    return result.keeping(output).ordered(output)


def _parsed(subscripts: str, tensors: Sequence[Variable]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(tensors):
        raise ValueError(f"einsum: {subscripts!r} has {len(texts)} operands, but {len(tensors)} were given")
    inputs = [
        _labels(text, x.ndim - len(text.replace(".", ""))) for text, x in zip(texts, tensors, strict=True)
    ]
    for text, labels, x in zip(texts, inputs, tensors, strict=True):
        if len(labels) != x.ndim:
            raise ShapeError(f"einsum: {text!r} does not suit `{x}`, which has {x.ndim} dimensions")
    counts = Counter(label for labels in inputs for label in labels)
    once = "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = _labels(right if arrow else f"...{once}", sum(map(str.isdigit, counts)))
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise ValueError(f"einsum: each letter of the output {right!r} must be an operand's, and stand once")
    return inputs, output


def _labels(text: str, spanned: int) -> list[str]:
    """The axes under an ellipsis are numbered from the last, which is how they broadcast."""
    if not (match := _SUBSCRIPTS.fullmatch(text)):
        raise ValueError(f"einsum: {text!r} must be letters, with at most one ellipsis")
    return [*match[1], *(map(str, range(spanned, 0, -1)) if match[2] else ()), *match[3]]


def _distinct(x: Variable, labels: list[str]) -> _Term:
    """The diagonal over each label that is repeated."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        square = alloc(x, [size_of(x, first if axis == second else axis) for axis in range(x.ndim)])
        x = diagonal(square, 0, first, second)
        labels = [*(label for axis, label in enumerate(labels) if axis not in (first, second)), repeated[0]]
    return _Term(x, labels)


def _product(a: _Term, b: _Term, needed: set[str]) -> _Term:
    for label in (label for label in a.labels if label in b.labels):
        if a.x.broadcastable[a.labels.index(label)]:
            a = _without(a, label)
        elif b.x.broadcastable[b.labels.index(label)]:
            b = _without(b, label)
    a, b = a.keeping({*needed, *b.labels}), b.keeping({*needed, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = [k for k in shared if k in needed], [k for k in shared if k not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    labels = [*batch, *rows, *columns]
    if not summed:
        return _Term(a.ordered(labels) * b.ordered(labels), labels)
    left, right = a.ordered([*batch, *rows, *summed]), b.ordered([*batch, *summed, *columns])
    return _Term(contract(left, right, len(summed), len(batch)), labels)


def _without(term: _Term, label: str) -> _Term:
    others = [own for own in term.labels if own != label]
    return _Term(term.ordered(others), others)
