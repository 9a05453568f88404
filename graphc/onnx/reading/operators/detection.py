"""Choosing among boxes, and pooling inside them."""

from __future__ import annotations

from typing import Any

import numpy as np

import graphc.tensor as T
from graphc.graph.variable import Variable
from graphc.onnx.errors import UnsupportedError
from graphc.onnx.reading.context import Context, converts
from graphc.onnx.reading.facts import fixed_size
from graphc.onnx.reading.operators.resampling import neighbours, sampled
from graphc.ops.half import widened
from graphc.tensor.scan import run_loop, until


def _corners(boxes: Variable, centred: int) -> tuple[Variable, Variable]:
    first, second = boxes[..., :2], boxes[..., 2:]
    if centred:
        return first - second / 2, first + second / 2
    return T.minimum(first, second), T.maximum(first, second)


@converts("NonMaxSuppression")
def suppress(
    c: Context,
    boxes: Variable,
    scores: Variable,
    most: Variable | None = None,
    overlap: Variable | None = None,
    least: Variable | None = None,
    *,
    center_point_box: int,
) -> Variable:
    """Each step takes the best box that is left in every image and class, and drops those that overlap it."""
    # A box more, which is never taken, gives the search something to find when there are none.
    low, high = _corners(T.pad(boxes, [(0, 0), (0, 1), (0, 0)]), center_point_box)
    last = [(0, 0), (0, 0), (0, 1)]
    left = T.pad(scores > (-np.inf if least is None else c.scalar(least)), last)
    scores, places = T.pad(scores, last), T.arange(low.shape[1])
    areas, limit = (high - low).prod(2), 0 if overlap is None else c.scalar(overlap)

    def step(left: Variable) -> Any:
        best = T.argmax(T.switch(left, scores, -np.inf), 2)
        own_low, own_high = (T.take_along_axis(x, best[..., None], 1)[:, :, None] for x in (low, high))
        common = T.maximum(T.minimum(own_high, high[:, None]) - T.maximum(own_low, low[:, None]), 0).prod(3)
        union = T.take_along_axis(areas, best, 1)[..., None] + areas[:, None] - common
        rest = left & ~(common / union > limit) & T.neq(places, best[..., None])
        return [rest, T.switch(left.any(2), best, -1)], until(~rest.any())

    wanted = fixed_size(0) if most is None else T.maximum(c.entries(most)[0], 0)
    steps = T.clip(wanted, 1, low.shape[1])
    chosen = run_loop(
        step, None, [T.unbroadcast(left, 0, 1, 2), None], n_steps=steps, name="NonMaxSuppression"
    ).stacks[1]
    chosen = chosen[:wanted].transpose(1, 2, 0)
    image, kind, rank = T.nonzero(chosen >= 0)
    return T.stack([image, kind, chosen[image, kind, rank]], 1)


@converts("RoiAlign")
def align(
    c: Context,
    x: Variable,
    boxes: Variable,
    examples: Variable,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Variable:
    """Samples lie on the axes (box, row, column, sample's row, sample's column), as many as any box needs."""
    if mode != "avg":
        raise UnsupportedError(f"graphc does not have the mode {mode}")
    is_centred, taps = coordinate_transformation_mode == "half_pixel", []
    corners = T.shape_padright(widened(boxes) * np.float32(spatial_scale) - np.float32(is_centred / 2), 4)
    for axis, (bins, size) in enumerate(zip((output_height, output_width), c.sizes(x)[2:], strict=True)):
        start, end = corners[:, 1 - axis], corners[:, 3 - axis]
        step = (end - start if is_centred else T.maximum(end - start, 1)) / bins
        count = sampling_ratio or T.ceil(step)
        most = sampling_ratio or T.cast(T.pad(T.flatten(count), (0, 1)).max(), "int64")
        cell = T.shape_padright(T.arange(bins, dtype=step.dtype), 3 - axis)
        sample = T.shape_padright(T.arange(most, dtype=step.dtype), 1 - axis)
        at, last = start + (cell + (sample + 0.5) / T.maximum(count, 1)) * step, T.cast(size - 1, step.dtype)
        share = T.switch((sample < count) & (at >= -1) & (at <= last + 1), 1 / T.cast(count, step.dtype), 0)
        taps.append([(place, weight * share) for place, weight in neighbours(T.clip(at, 0, last))])
    return sampled(widened(x), T.shape_padright(examples, 4), taps).sum([3, 4]).transpose(0, 3, 1, 2)
