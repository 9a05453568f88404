"""Layers whose outputs describe boxes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import graphc.tensor as T
from graphc.darknet.boxes import Candidates
from graphc.darknet.cfg import Section
from graphc.darknet.layer import Layer, Shape
from graphc.darknet.trees import Tree
from graphc.graph.errors import ShapeError
from graphc.graph.types import Array
from graphc.graph.variable import Variable
from graphc.nn.arguments import per_channel
from graphc.ops.shape import sizes_of

_MOST_CHANNELS = 2**20  # the graph holds a flag for each; yolo9000 has 28,269


class Head(Layer):
    training_options = (
        *("absolute", "bias_match", "classfix", "forced", "ignore_thresh", "jitter", "log", "map", "max"),
        *("random", "rescore", "sqrt", "thresh", "truth_thresh"),
        *("class_scale", "coord_scale", "mask_scale", "noobject_scale", "object_scale"),
        # The fork's losses, and its tracking of boxes through a video.
        *("beta1", "counters_per_class", "focal_loss", "iou_loss", "iou_thresh", "iou_thresh_kind"),
        *("label_smooth_eps", "max_delta", "objectness_smooth", "reorg", "resize", "show_details"),
        *("cls_normalizer", "delta_normalizer", "iou_normalizer", "obj_normalizer", "uc_normalizer"),
        *("dets_for_show", "dets_for_track", "embedding_layer", "sim_thresh"),
        *("track_ciou_norm", "track_history_size"),
    )
    beta_nms: float | None = None  # the power of the distance in DIoU-NMS, or None for the plain kind

    def decode(self, y: Array, image: Shape) -> Candidates:
        """`y` is its output for one example, and `image` the shape of the network's input."""
        raise NotImplementedError


class Anchored(Head):
    """For each anchor, the channels are x, y, width, height, any further coordinates, objectness, classes."""

    def __init__(self, section: Section, x: Shape, coords: int, masked: bool) -> None:
        super().__init__(section)
        self.coords, self.classes = coords, section.integer("classes", 20)
        total = section.integer("num", 1)
        sizes = section.numbers("anchors", 0) if "anchors" in section.options else ()
        mask = section.integers("mask", 0, max(total, len(sizes) // 2) - 1) if masked else range(total)
        if x.channels != (needed := len(mask) * (coords + 1 + self.classes)):
            formula = f"{len(mask)} anchors x ({coords + 1} + {self.classes} classes) = {needed}"
            raise section.error(f"it needs {formula} channels, but its input has {x.channels}")
        if needed > _MOST_CHANNELS:
            raise section.error(f"it has {needed:,} channels, and the limit is {_MOST_CHANNELS:,}")
        if 0 < len(sizes) < (used := 2 * max(mask) + 2):
            cause = f"it needs {used} numbers in `anchors`, got {len(sizes)}"
            if not section.fork:
                raise section.error(cause, "anchors")
            section.warn(f"{cause}; as in the fork, the rest are 0.5", section.options["anchors"].line)
        self.anchors = tuple((*sizes[2 * i : 2 * i + 2], 0.5, 0.5)[:2] for i in mask)

    def _by_entry(self, values: Sequence[Any], dtype: str) -> Variable:
        """A constant by channel. Unlike a join of slices, its use fuses with the convolution before it."""
        return per_channel(T.as_tensor_variable(np.tile(np.array(values, dtype), len(self.anchors))), 4)

    def _logistic(self, x: Variable, of_coords: Sequence[bool], of_classes: bool) -> Variable:
        chosen = self._by_entry([*of_coords, True, *[of_classes] * self.classes], "bool")
        return T.switch(chosen, T.nnet.sigmoid(x), x)

    def _entries(self, y: Array) -> Array:
        """As (rows, columns, anchors, entries)."""
        return y.reshape(len(self.anchors), -1, *y.shape[1:]).transpose(2, 3, 0, 1)

    def _boxes(self, offsets: Array, factors: Array, units: Shape) -> tuple[Array, Array]:
        """Centres and sizes, from offsets in cells and factors of anchors. `units` covers the image."""
        rows, columns = offsets.shape[:2]
        cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1)[:, :, None]
        sizes = factors * np.divide(self.anchors, (units.width, units.height))
        return ((cells + offsets) / (columns, rows)).reshape(-1, 2), sizes.reshape(-1, 2)

    def _chances(self, entries: Array) -> tuple[Array, Array]:
        """A column of objectness, and one for each class."""
        rows = entries.reshape(-1, entries.shape[-1])
        return rows[:, self.coords, None], rows[:, self.coords + 1 :]


def _exp(logs: Array) -> Array:
    powers: Array = np.exp(np.minimum(logs, 80))  # an untrained network must not overflow
    return powers


class _Masked(Anchored):
    """Anchors are in pixels of the network's input. `scale_x_y` stretches offsets about a cell's centre."""

    scale_x_y = 1.0

    def __init__(self, section: Section, x: Shape, coords: int) -> None:
        super().__init__(section, x, coords, masked="mask" in section.options)
        self.scale_x_y = section.number("scale_x_y", 1.0)
        beta = section.number("beta_nms", 0.6, 0)
        betas = {"default": None, "cornersnms": None, "greedynms": 0.6, "diounms": beta}
        self.beta_nms = betas[section.word("nms_kind", "default", betas)]

    def _stretched(self, y: Variable, offsets: Sequence[int]) -> Variable:
        if self.scale_x_y == 1:
            return y
        scales = np.ones(self.coords + 1 + self.classes)
        scales[list(offsets)] = self.scale_x_y
        return y * self._by_entry([*scales], y.dtype) + self._by_entry([*(1 - scales) / 2], y.dtype)


class Yolo(_Masked):
    """With `new_coords`, the layer before takes the logistic, and a side is `(2 * entry) ** 2` anchors."""

    new_coords = False

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section, x, 4)
        self.new_coords = section.flag("new_coords")

    def forward(self, x: Variable) -> Variable:
        y = x if self.new_coords else self._logistic(x, [True, True, False, False], of_classes=True)
        return self._stretched(y, (0, 1))

    def decode(self, y: Array, image: Shape) -> Candidates:
        entries = self._entries(y)
        factors = (2 * entries[..., 2:4]) ** 2 if self.new_coords else _exp(entries[..., 2:4])
        objectness, classes = self._chances(entries)
        return Candidates(*self._boxes(entries[..., :2], factors, image), objectness * classes, objectness)


class GaussianYolo(_Masked):
    """Each of the four coordinates is followed by its uncertainty, and their mean lowers the score."""

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section, x, 8)
        shifts = {"center": 0.0, "left_top": 0.5, "right_bottom": -0.5}
        self.shift = shifts[section.word("yolo_point", "center", shifts)]

    def forward(self, x: Variable) -> Variable:
        return self._stretched(
            self._logistic(x, [i not in (4, 6) for i in range(8)], of_classes=True), (0, 2)
        )

    def decode(self, y: Array, image: Shape) -> Candidates:
        entries = self._entries(y)
        points, sizes = self._boxes(entries[..., [0, 2]], _exp(entries[..., [4, 6]]), image)
        (objectness, classes), doubt = self._chances(entries), entries[..., 1:8:2].mean(-1).reshape(-1, 1)
        return Candidates(points + self.shift * sizes, sizes, objectness * classes * (1 - doubt))


class Region(Anchored):
    """Anchors are in cells."""

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section, x, section.integer("coords", 4, 4), masked=False)
        self.softmax = section.flag("softmax")
        section.refuse("tree", None, " in pjreddie's dialect")

    def forward(self, x: Variable) -> Variable:
        y = self._logistic(x, [True, True, *[False] * (self.coords - 2)], of_classes=not self.softmax)
        if not self.softmax:
            return y
        (n, c, h, w), first = sizes_of(x), self.coords + 1
        y = T.reshape(y, [n, len(self.anchors), first + self.classes, h, w])
        boxes, classes = y[:, :, :first], T.nnet.softmax(y[:, :, first:], 2)
        return T.reshape(T.concatenate([boxes, classes], 2), [n, c, h, w])

    def decode(self, y: Array, image: Shape) -> Candidates:
        entries = self._entries(y)
        objectness, classes = self._chances(entries)
        boxes = self._boxes(entries[..., :2], _exp(entries[..., 2:4]), Shape(*y.shape))
        return Candidates(*boxes, objectness * classes)


class ForkRegion(Anchored):
    """Its output has the channels last in memory. Offsets stay as they are, and so may the classes."""

    unsupported_options = (("coords", 4),)

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section, x, 4, masked=False)
        self.softmax, self.classfix = section.flag("softmax"), section.integer("classfix", 0, -1)
        self.tree = Tree(section, self.classes) if "tree" in section.options else None

    def forward(self, x: Variable) -> Variable:
        n, c, h, w = sizes_of(x)
        y = T.transpose(self._logistic(x, [False] * 4, of_classes=False), [0, 2, 3, 1])
        if self.tree or self.softmax:
            rows = T.reshape(y, [n * h * w * len(self.anchors), 5 + self.classes])
            softmax = self.tree.softmax if self.tree else T.nnet.softmax
            y = T.concatenate([rows[:, :5], softmax(rows[:, 5:])], 1)
        return T.reshape(y, [n, c, h, w])

    def decode(self, y: Array, image: Shape) -> Candidates:
        entries = y.reshape(*y.shape[1:], len(self.anchors), -1)
        boxes = self._boxes(1 / (1 + _exp(-entries[..., :2])), _exp(entries[..., 2:4]), Shape(*y.shape))
        objectness, classes = self._chances(entries)
        if self.classfix == -1:
            objectness = objectness * (objectness >= 0.5)
        if self.tree:
            return Candidates(*boxes, self.tree.most_specific(classes), objectness)
        return Candidates(*boxes, objectness * classes)


class Detection(Head):
    """YOLOv1. The flat input holds all the cells' classes, then all the confidences, then all the boxes."""

    def __init__(self, section: Section, x: Shape) -> None:
        super().__init__(section)
        self.side, self.num = section.integer("side", 7), section.integer("num", 1)
        self.classes, self.coords = section.integer("classes", 1), section.integer("coords", 1)
        self.softmax, self.sqrt = section.flag("softmax"), section.flag("sqrt")

    def output(self, x: Shape, /, *others: Shape) -> Shape:
        if x.size != (needed := self.side**2 * (self.classes + self.num * (1 + self.coords))):
            cell = f"{self.classes} classes + {self.num} boxes x {1 + self.coords}"
            raise ShapeError(
                f"it needs {self.side} x {self.side} x ({cell}) = {needed} inputs, but gets {x.size}"
            )
        return Shape(x.size)

    def forward(self, x: Variable) -> Variable:
        y, n, cells = T.flatten(x, 2), sizes_of(x)[0], self.side**2
        if self.softmax:
            split = cells * self.classes
            classes = T.nnet.softmax(T.reshape(y[:, :split], [n, cells, self.classes]), 2)
            y = T.concatenate([T.flatten(classes, 2), y[:, split:]], 1)
        return T.shape_padright(y, 2)

    def decode(self, y: Array, image: Shape) -> Candidates:
        if self.coords != 4:
            raise self.section.error(f"a box needs coords=4, got {self.coords}", "coords")
        cells = self.side**2
        classes, confidences, rest = np.split(
            y.ravel(), [cells * self.classes, cells * (self.classes + self.num)]
        )
        boxes, (row, column) = rest.reshape(-1, 4), np.divmod(np.arange(cells).repeat(self.num), self.side)
        centres = (boxes[:, :2] + np.stack([column, row], 1)) / self.side
        scores = confidences[:, None] * classes.reshape(cells, -1).repeat(self.num, 0)
        return Candidates(centres, boxes[:, 2:] ** 2 if self.sqrt else abs(boxes[:, 2:]), scores)
