"""From the boxes that a network proposes to those worth keeping. This runs on the host: few are left."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphc.graph.errors import ShapeError
from graphc.graph.types import Array


class Candidates(NamedTuple):
    """A row for each box. Centres and sizes are (x, y), as fractions of the image."""

    centres: Array
    sizes: Array
    scores: Array  # a column for each class
    objectness: Array | None = None  # if it must pass the threshold too


class Detections(NamedTuple):
    """What was found in one image, best first. A box may be there under several classes."""

    boxes: Array  # rows of left, top, right and bottom, in pixels of the network's input
    scores: Array
    classes: Array


def non_maximum_suppression(boxes: Any, scores: Any, overlap: float = 0.45, classes: Any = None) -> Array:
    """The indices of the boxes to keep, best first. A box is a row of left, top, right and bottom.

    One goes if its intersection over union with a better one that stays, of its class, is above `overlap`.
    """
    return _suppress(boxes, scores, overlap, classes, None)


def _distances(box: Array, others: Array) -> Array:
    """Squared, between the centres, as a share of the squared diagonal of the box around both."""
    apart = (((box[:2] + box[2:]) - (others[:, :2] + others[:, 2:])) ** 2).sum(1) / 4
    diagonal = ((np.maximum(box[2:], others[:, 2:]) - np.minimum(box[:2], others[:, :2])) ** 2).sum(1)
    shares: Array = apart / np.where(diagonal, diagonal, 1)
    return shares


def _suppress(boxes: Any, scores: Any, overlap: float, classes: Any, beta: float | None) -> Array:
    """With `beta`, DIoU-NMS: boxes may overlap by more, namely their distance to that power."""
    corners, order = np.asarray(boxes, "float64"), np.argsort(-np.asarray(scores, "float64"), kind="stable")
    corners = corners.reshape(0, 4) if corners.shape == (0,) else corners
    labels = np.zeros(len(order)) if classes is None else np.asarray(classes)
    if corners.shape != (len(order), 4) or not order.shape == labels.shape == (len(order),):
        shapes = f"{corners.shape}, {order.shape} and {labels.shape}"
        raise ShapeError(f"boxes, scores and classes must have shapes (n, 4), (n,) and (n,), got {shapes}")
    if not 0 <= overlap <= 1:
        raise ValueError(f"overlap must lie between 0 and 1, got {overlap}")
    low, high = corners[:, :2], corners[:, 2:]
    areas, kept = (high - low).prod(1), np.zeros(len(order), bool)
    for label in np.unique(labels):
        rest = order[labels[order] == label]
        while len(rest):
            best, rest = rest[0], rest[1:]
            kept[best] = True
            shared = (np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])).clip(0).prod(1)
            allowed = overlap if beta is None else overlap + _distances(corners[best], corners[rest]) ** beta
            rest = rest[~(shared > allowed * (areas[best] + areas[rest] - shared))]
    indices: Array = order[kept[order]]
    return indices


def select(
    found: Sequence[Candidates], height: int, width: int, threshold: float, overlap: float, beta: float | None
) -> Detections:
    parts = []
    for centres, sizes, scores, objectness in found:
        passed = scores > threshold
        rows, classes = np.nonzero(passed if objectness is None else passed & (objectness > threshold))
        corners = np.hstack([centres[rows] - sizes[rows] / 2, centres[rows] + sizes[rows] / 2])
        parts.append((corners, scores[rows, classes], classes))
    boxes, scores, classes = map(np.concatenate, zip(*parts, strict=True))
    pixels = boxes * (width, height, width, height)
    # The fork measures distances in fractions of the image's sides.
    kept = _suppress(pixels if beta is None else boxes, scores, overlap, classes, beta)
    return Detections(pixels[kept], scores[kept], classes[kept])
