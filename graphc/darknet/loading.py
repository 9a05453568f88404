"""From files to a network. Every size is checked before any weight is allocated."""

from __future__ import annotations

import os
from collections.abc import Sequence

from graphc.darknet import heads, joins, normalisation, plain, recurrent, spatial, weighted
from graphc.darknet.cfg import LARGEST, Section, choices, read_cfg
from graphc.darknet.layer import Layer, Shape
from graphc.darknet.network import Network
from graphc.darknet.weights import layers_held, read_blocks, read_header
from graphc.graph.errors import ShapeError
from graphc.graph.origin import Frame
from graphc.nn.module import Module
from graphc.runtime import host_memory

_KINDS: dict[str, type[Layer]] = {
    "activation": plain.Activation,
    "avgpool": spatial.Avgpool,
    "batchnorm": normalisation.Batchnorm,
    "connected": weighted.Connected,
    "convolutional": weighted.Convolutional,
    "cost": plain.Cost,
    "crop": spatial.Crop,
    "deconvolutional": weighted.Deconvolutional,
    "detection": heads.Detection,
    "dropout": plain.Dropout,
    "gru": recurrent.Gru,
    "l2norm": normalisation.L2norm,
    "local": weighted.Local,
    "logistic": plain.Logistic,
    "lstm": recurrent.Lstm,
    "maxpool": spatial.Maxpool,
    "normalization": normalisation.Normalization,
    "region": heads.Region,
    "reorg": spatial.Reorg,
    "rnn": recurrent.Rnn,
    "route": joins.Route,
    "shortcut": joins.Shortcut,
    "softmax": plain.Softmax,
    "upsample": spatial.Upsample,
    "yolo": heads.Yolo,
}
_SHORT = {
    "avg": "avgpool",
    "conn": "connected",
    "conv": "convolutional",
    "deconv": "deconvolutional",
    "lrn": "normalization",
    "max": "maxpool",
    "soft": "softmax",
}
_ANY_LAYER = ("dontload", "stopbackward", "learning_rate", "onlyforward", "smooth", "truth")

# Options that change a result in Darknet or in its AlexeyAB fork, each with the value that does not.
_UNSUPPORTED: dict[str, float | None] = {
    **dict.fromkeys(["tree", "share_index", "stride_x", "stride_y", "weights_type", "nms_kind"]),
    **dict.fromkeys(["background", "numload", "spatial", "antialiasing", "cbn", "coordconv", "dropblock"], 0),
    **dict.fromkeys(["group_id", "maxpool_depth", "new_coords", "bin_output", "reverse"], 0),
    **dict.fromkeys(["dilation", "groups", "scale_x_y"], 1),
}


def _input_shape(net: Section) -> Shape:
    keys = ("channels", "height", "width")
    if "inputs" in net.options and not any(net.integer(key, 0, 0) for key in keys):
        return Shape(net.integer("inputs", None))
    shape = Shape(*(net.integer(key, None) for key in keys))
    if net.integer("inputs", shape.size) != shape.size:
        raise net.error(f"`inputs` is not the size of the image, {shape} = {shape.size}", "inputs")
    _check_count(net, f"an input of {shape}", shape.size)
    return shape


def _check_count(section: Section, what: str, count: int) -> None:
    if count > LARGEST:
        raise section.error(f"{what} would hold {count:,} numbers, and the limit is {LARGEST:,}")


def _layers(sections: Sequence[Section], image: Shape) -> list[Layer]:
    layers, shapes = [], {-1: image}
    for section in sections:
        if not (kind := _KINDS.get(_SHORT.get(section.name, section.name))):
            raise section.error(f"this kind of layer is not supported; {choices(section.name, _KINDS)}")
        inputs = [shapes[index] for index in kind.sources(section)]
        layers.append(layer := kind(section, *inputs))
        try:
            shapes[section.index] = shape = layer.output(*inputs)
        except ShapeError as error:
            raise section.error(error.cause) from None
        _check_count(section, f"an output of {shape}", shape.size)
        for block in layer.blocks():
            _check_count(section, f"weights of shape {block.shape}", block.size)
            layer.skips(block)  # so that the options which it reads count as known
        section.check_unread({*_ANY_LAYER, *kind.training_options}, _UNSUPPORTED)
    return layers


def _allocate(layers: Sequence[Layer]) -> None:
    sizes = {layer.section: 4 * sum(block.size for block in layer.blocks()) for layer in layers}
    total, largest = sum(sizes.values()), max(sizes, key=sizes.__getitem__)
    cause = f"it takes {sizes[largest]:,} of the weights' {total:,} bytes"
    if total > (memory := host_memory.total()):
        raise largest.error(f"{cause}, and this machine has {memory:,}")
    try:
        for layer in layers:
            layer.allocate()
    except MemoryError:
        raise largest.error(f"{cause}, and this process cannot get that much memory") from None


def _point_at(module: Module, section: Section) -> None:
    name = f"layer {section.index}" if section.index >= 0 else "the network"
    module.built_at = (Frame(os.path.abspath(section.file), section.line, name),)


def load(
    cfg: str | os.PathLike[str],
    weights: str | os.PathLike[str] | None = None,
    *,
    batch_norm: str = "cpu",
    partial: bool = False,
) -> Network:
    """The network of a .cfg file, in eval mode. Weights that no file gives are random, as in `nn`.

    `batch_norm` names the build of Darknet whose epsilon is used: "cpu" or "gpu". With `partial`, the file
    may end after any layer, as that of a pretrained backbone does.
    """
    if batch_norm not in ("cpu", "gpu"):
        raise ValueError(f"batch_norm must be cpu or gpu, got {batch_norm!r}")
    net, *sections = read_cfg(cfg)
    image = _input_shape(net)
    network = Network(net, image, layers := _layers(sections, image))
    if weights is None:
        _allocate(layers)
    else:
        with open(os.fspath(weights), "rb") as file:
            network.header = read_header(file)
            held = layers_held(file, network.header, layers, partial)
            _allocate(layers)
            read_blocks(file, network.header, held)
    _point_at(network, net)
    for layer in layers:
        for module in layer.named_modules().values():
            _point_at(module, layer.section)
            if isinstance(module, normalisation.BatchNorm):
                module.rule = batch_norm
    return network.eval()
