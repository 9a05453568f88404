"""Whose Darknet a cfg is for: pjreddie's, or AlexeyAB's fork. A few layers mean something else in each."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.darknet.activations import OF_THE_FORK
from graphc.darknet.cfg import Section

DIALECTS = ("pjreddie", "alexeyab")

_LAYERS = (
    *("Gaussian_yolo", "contrastive", "conv_lstm", "crnn", "empty", "history", "implicit", "local_avgpool"),
    *("reorg3d", "sam", "scale_channels"),
)
_ACTIVATED = ("activation", "connected", "convolutional", "deconvolutional", "local", "rnn", "shortcut")

# Each with the value, if there is one, at which it does nothing and so says nothing.
_OPTIONS: dict[str, float | None] = {
    **dict.fromkeys(["tree", "share_index", "stride_x", "stride_y", "weights_type", "nms_kind"]),
    **dict.fromkeys(["antialiasing", "cbn", "dropblock", "group_id", "maxpool_depth", "new_coords"], 0),
    **dict.fromkeys(["bin_output", "reverse"], 0),
    **dict.fromkeys(["dilation", "groups", "scale_x_y"], 1),
}
_IN_BOTH = {("convolutional", "groups"), ("softmax", "groups"), ("reorg", "reverse")}


def is_for_the_fork(sections: Sequence[Section]) -> bool:
    return any(map(_needs_the_fork, sections))


def _needs_the_fork(section: Section) -> bool:
    kind, options = section.kind, section.options
    if kind in _LAYERS:
        return True
    if any(section.differs(key, idle) for key, idle in _OPTIONS.items() if (kind, key) not in _IN_BOTH):
        return True
    if kind == "shortcut" and "from" in options and len(section.integers("from")) > 1:
        return True
    if kind in ("yolo", "region") and "anchors" in options:
        return len(section.numbers("anchors", 0)) != 2 * section.integer("num", 1)
    return kind in _ACTIVATED and "activation" in options and options["activation"].text in OF_THE_FORK
