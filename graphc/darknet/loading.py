"""From files to a network. Every size is checked before any weight is allocated."""

from __future__ import annotations

import os
from collections.abc import Sequence

from graphc.darknet import conv_recurrent, heads, joins, normalisation, plain, recurrent, spatial, weighted
from graphc.darknet.cfg import LARGEST, Section, choices, read_cfg
from graphc.darknet.dialects import DIALECTS, is_for_the_fork
from graphc.darknet.layer import Layer, Shape
from graphc.darknet.network import Network
from graphc.darknet.weights import FORK_HEADER, layers_held, read_blocks, read_header
from graphc.graph.errors import ShapeError
from graphc.graph.origin import Frame
from graphc.nn.module import Module
from graphc.runtime import host_memory

_KINDS: dict[str, type[Layer]] = {
    "Gaussian_yolo": heads.GaussianYolo,
    "activation": plain.Activation,
    "avgpool": spatial.Avgpool,
    "batchnorm": normalisation.Batchnorm,
    "connected": weighted.Connected,
    "contrastive": plain.Contrastive,
    "conv_lstm": conv_recurrent.ConvLstm,
    "convolutional": weighted.Convolutional,
    "cost": plain.Cost,
    "crnn": conv_recurrent.Crnn,
    "crop": spatial.Crop,
    "deconvolutional": weighted.Deconvolutional,
    "detection": heads.Detection,
    "dropout": plain.Dropout,
    "empty": plain.Empty,
    "gru": recurrent.Gru,
    "history": conv_recurrent.History,
    "implicit": weighted.Implicit,
    "l2norm": normalisation.L2norm,
    "local": weighted.Local,
    "local_avgpool": spatial.LocalAvgpool,
    "logistic": plain.Logistic,
    "lstm": recurrent.Lstm,
    "maxpool": spatial.Maxpool,
    "normalization": normalisation.Normalization,
    "region": heads.Region,
    "reorg": spatial.Reorg,
    "reorg3d": spatial.Reorg3d,
    "rnn": recurrent.Rnn,
    "route": joins.Route,
    "sam": joins.Sam,
    "scale_channels": joins.ScaleChannels,
    "shortcut": joins.Shortcut,
    "softmax": plain.Softmax,
    "upsample": spatial.Upsample,
    "yolo": heads.Yolo,
}
_FORK_KINDS: dict[str, type[Layer]] = {
    **_KINDS,
    "gru": recurrent.ForkGru,
    "lstm": recurrent.ForkLstm,
    "region": heads.ForkRegion,
    "rnn": recurrent.ForkRnn,
    "shortcut": joins.ForkShortcut,
}
_ANY_LAYER = (
    *("dontload", "stopbackward", "learning_rate", "onlyforward", "smooth", "truth"),
    *("burnin_update", "clip", "dont_update", "stream", "train_only_bn", "wait_stream"),
)
_UNSUPPORTED = (("background", 0), ("numload", 0), ("spatial", 0))  # with the value that does nothing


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
    layers, shapes = list[Layer](), {-1: image}
    for section in sections:
        if not (kind := (_FORK_KINDS if section.fork else _KINDS).get(section.kind)):
            raise section.error(f"this kind of layer is not supported; {choices(section.name, _KINDS)}")
        inputs = [shapes[index] for index in kind.sources(section)]
        for key, idle in (*_UNSUPPORTED, *kind.unsupported_options):
            section.refuse(key, idle)
        layer = kind(section, *inputs)
        layer.link(layers)
        layers.append(layer)
        try:
            shapes[section.index] = shape = layer.output(*inputs)
        except ShapeError as error:
            raise section.error(error.cause) from None
        _check_count(section, f"an output of {shape}", shape.size)
        for block in layer.blocks():
            _check_count(section, f"weights of shape {block.shape}", block.size)
            layer.skips(block)  # so that the options which it reads count as known
        section.warn_of_unread({*_ANY_LAYER, *kind.training_options})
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


def _warn_of_the_forks_weights(network: Network) -> None:
    """The cfg suits both Darknets, and the fork wrote the weights. Name a layer that it reads otherwise."""
    shapes = network.shapes()
    for layer in network.layers:
        section, sizes = layer.section, {shapes[index][1:] for index in layer.sources(layer.section)}
        xnor = isinstance(layer, weighted.Convolutional) and layer.xnor and layer.padding
        if section.kind in ("gru", "lstm") or (section.kind == "shortcut" and len(sizes) > 1) or xnor:
            cause = "AlexeyAB's fork wrote the weights, and gives another result here"
            section.warn(f'{cause}; pass dialect="alexeyab" or "pjreddie"', section.line)
            return


def _point_at(module: Module, section: Section) -> None:
    name = f"layer {section.index}" if section.index >= 0 else "the network"
    module.built_at = (Frame(os.path.abspath(section.file), section.line, name),)


def load(
    cfg: str | os.PathLike[str],
    weights: str | os.PathLike[str] | None = None,
    *,
    batch_norm: str = "cpu",
    partial: bool = False,
    dialect: str | None = None,
) -> Network:
    """The network of a .cfg file, in eval mode. Weights that no file gives are random, as in `nn`.

    `dialect` is "pjreddie" or "alexeyab"; by default the latter if the cfg uses what only that fork has.
    `batch_norm` names the build of pjreddie's Darknet whose epsilon is used: "cpu" or "gpu". With `partial`,
    the file may end after any layer, as that of a pretrained backbone does.
    """
    if batch_norm not in ("cpu", "gpu"):
        raise ValueError(f"batch_norm must be cpu or gpu, got {batch_norm!r}")
    if dialect not in (None, *DIALECTS):
        raise ValueError(f"dialect must be {' or '.join(DIALECTS)}, got {dialect!r}")
    net, *sections = read_cfg(cfg)
    fork = dialect == "alexeyab" if dialect else is_for_the_fork(sections)
    for section in (net, *sections):
        section.fork = fork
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
        if not (dialect or fork) and network.header[:3] == FORK_HEADER[:3]:
            _warn_of_the_forks_weights(network)
    _point_at(network, net)
    for layer in reversed(layers):  # so that what is shared points at its owner
        for module in layer.named_modules().values():
            _point_at(module, layer.section)
            if isinstance(module, normalisation.BatchNorm):
                module.rule = "gpu" if fork else batch_norm  # all of the fork's builds agree
    return network.eval()
