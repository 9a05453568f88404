"""What a graph gives as written, and whether another result is the same but for rounding.

No fixed tolerance can tell: a sum may cancel, and a comparison may fall either way. So where a result is not
within a few roundings, the graph is run again with each node's result off by a few, and the result is wrong
if it lies far outside all that this gives.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from graphc.graph.evaluate import Evaluator, run_node
from graphc.graph.shapes import ShapeAnalysis
from graphc.graph.traversal import substitute, toposort
from graphc.ops.conv import ConvGradInput, ConvOp
from graphc.ops.elemwise import Pointwise
from graphc.ops.matmul import MatMul
from graphc.ops.scan import Scan

_ROUNDINGS = 16
_TRIES = 300  # a rounding that lands on exactly 1, say, is rare
_MARGIN = 4
# These round nothing, so ties among their results must come out right.
_EXACT = {"neg", "abs", "sgn", "floor", "ceil", "trunc", "round_half_to_even", "round_half_away_from_zero"}
_EXACT |= {"switch", "clip", "maximum", "minimum", "relu", "Identity", "Join", "Max", "Min", "MaxPool"}
# Which of 0.0 and -0.0 these give is left open, in NumPy too.
_EITHER_ZERO = {"maximum", "minimum", "relu", "sgn", "clip"}
_THROUGH_EXP = {"Softmax", "LogSoftmax", "LogSumExp", "SoftmaxCrossEntropy", "CTC"}


def as_written(inputs, outputs, values, run=run_node):
    """The graph's value on NumPy, with no rewrite at all."""
    if node := next((node for node in toposort(outputs) if node.op.on_host), None):  # it has no shape rule
        leaves = [output.type() for output in node.outputs]
        results = run_node(node, as_written(inputs, node.inputs, values, run))
        rest = substitute(outputs, dict(zip(node.outputs, leaves, strict=True)))
        return as_written([*inputs, *leaves], rest, [*values, *results], run)
    given = dict(zip(inputs, values, strict=True))
    analysis = ShapeAnalysis(inputs, outputs)
    sizes = analysis.free_sizes(tuple(n for value in values for n in value.shape), given.__getitem__)
    shapes = analysis.infer(sizes).of
    results = Evaluator(outputs)(given.__getitem__, shapes, run)
    assert [r.shape for r in results] == [shapes[output] for output in outputs]
    return results


def _rounded_otherwise(rng, node, inputs):
    op = node.op
    if isinstance(op, Scan):
        return op.run(inputs, partial(op.evaluator, run=partial(_rounded_otherwise, rng)))
    results = run_node(node, inputs)
    if op.is_view or op.selects:
        return results
    return [_shaken(rng, node, inputs, x, n) if x.dtype.kind == "f" else x for n, x in enumerate(results)]


def _rounded_sparingly(rng, node, inputs):
    """A few results move by one rounding, so that the others keep their exact values, such as a saturated 1.

    A float64 sum is taken exactly: NumPy's own can be thousands of roundings off down a column of like terms.
    """
    op = node.op
    if isinstance(op, Scan):
        return op.run(inputs, partial(op.evaluator, run=partial(_rounded_sparingly, rng)))
    results = run_node(node, inputs)
    if op.name == "Sum" and op.dtype == "float64":
        return [np.asarray(inputs[0].sum(op.axes, np.longdouble), "float64")]
    if op.is_view or op.selects or op.name in _EXACT:
        return results

    def moved(x):
        chosen = (rng.random(x.shape) < 0.15) & np.isfinite(x) & (x != 0)
        return np.where(chosen, np.nextafter(x, rng.choice([-np.inf, np.inf], x.shape).astype(x.dtype)), x)

    return [moved(x) if x.dtype.kind == "f" else x for x in results]


def _shaken(rng, node, inputs, x, number):
    name, limits, pointwise = node.op.name, np.finfo(x.dtype), isinstance(node.op, Pointwise)

    def on(change):
        return run_node(node, [change(y) if y.dtype.kind == "f" else y for y in inputs])[number]

    if name in _EITHER_ZERO or not pointwise:
        x = np.where(x == 0, rng.choice([0.0, -0.0], x.shape if rng.random() < 0.5 else ()), x).astype(
            x.dtype
        )
    if name in _EXACT:
        return x
    scale = abs(x)
    if not pointwise:  # a sum's error goes by its terms
        scale = np.fmax(scale, abs(on(abs))) + (name in _THROUGH_EXP)
    if name in ("CTC", "DenseCrossEntropy"):  # their gradients are differences, rounded at their inputs' size
        scale = scale + max(_ordinary(y).max(initial=0) for y in inputs if y.dtype.kind == "f")
    spread = _ROUNDINGS * (limits.eps * np.nan_to_num(scale, posinf=0) + limits.smallest_subnormal * (x != 0))
    x = np.where(spread > 0, x + spread * rng.uniform(-1, 1, x.shape), x)
    unlike = np.where(np.isnan(x), np.inf, np.nan)  # NumPy's own order may be the one that gives NaN
    return np.where(_left_open(node.op, inputs, on), unlike, x).astype(node.outputs[number].dtype)


def _left_open(op, inputs, on):
    """Where docs/promises.md allows more than one result."""
    if op.name == "pow":
        return (inputs[1] == 0.5) & np.signbit(inputs[0]) & ((inputs[0] == 0) | np.isinf(inputs[0]))
    if isinstance(op, ConvGradInput) and not np.isfinite(inputs[0]).all():
        return True
    if op.name in ("Prod", "Cumprod") and inputs[0].dtype.kind == "f":  # which are taken in float64
        wide, terms = replace(op, dtype="float64") if op.name == "Prod" else op, _ordinary(inputs[0])
        large, small = (wide.reference(side(terms, 1).astype("float64")) for side in (np.maximum, np.minimum))
        return np.isinf(large) | (small == 0)
    return np.isinf(on(_ordinary)) if isinstance(op, MatMul | ConvOp) or op.name in ("Sum", "Mean") else False


def _ordinary(x):
    return np.where(np.isfinite(x) & (x != 0), abs(x), 1)


def _distance(a, b):
    if a.dtype.kind != "f":
        return np.where(a == b, 0, np.inf)
    gap = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, abs(a.astype("float64") - b))
    return np.where(np.isnan(gap), np.inf, gap)


def _tolerance(x):
    if x.dtype.kind != "f":
        return 0
    limits = np.finfo(x.dtype)
    return _ROUNDINGS * limits.eps * np.nan_to_num(abs(x), posinf=0) + limits.tiny


@np.errstate(all="ignore")
def disagreement(inputs, output, values, expected, got):
    """How `got` differs from `expected`, or None."""
    if not isinstance(got, np.ndarray) or got.dtype != output.dtype:
        return f"expected {output.dtype}, got {got!r}"
    if got.shape != expected.shape:
        return f"expected shape {expected.shape}, got {got.shape}"
    if got.dtype.kind == "b" and (got.view("uint8") > 1).any():
        return "a bool is neither 0 nor 1"
    gap, rng = _distance(expected, got), np.random.default_rng(0)
    wrong = gap > _tolerance(expected)
    for rounded in [_rounded_otherwise] * _TRIES + [_rounded_sparingly] * (_TRIES // 3):
        if wrong.any():
            (other,) = as_written(inputs, [output], values, partial(rounded, rng))
            wrong &= gap > _MARGIN * _distance(expected, other)
    if not wrong.any():
        return None
    at = tuple(map(int, np.argwhere(wrong)[0]))
    return f"expected {expected[at]!r}, got {got[at]!r} at {at}; {wrong.sum()} of {wrong.size} differ"
