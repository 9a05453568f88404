"""The .weights file: a header, then blocks of float32 whose sizes only the cfg knows."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from graphc.darknet.cfg import FormatError
from graphc.darknet.layer import Block, Layer
from graphc.files import replacing
from graphc.graph.shared import adopt


class Header(NamedTuple):
    major: int = 0
    minor: int = 2
    revision: int = 0
    seen: int = 0  # how many images it was trained on

    @property
    def layout(self) -> struct.Struct:
        wide = self.major * 10 + self.minor >= 2 and max(self.major, self.minor) < 1000
        return struct.Struct("<3iQ" if wide else "<3iI")

    @property
    def transposed(self) -> bool:
        return max(self.major, self.minor) > 1000


FORK_HEADER = Header(0, 2, 5)


def _stored(layers: Sequence[Layer], header: Header, complete: bool = False) -> Iterator[tuple[Layer, Block]]:
    for layer in layers:
        yield from ((layer, b) for b in layer.blocks(header.transposed) if complete or not layer.skips(b))


def read_header(file: BinaryIO) -> Header:
    start = file.read(Header().layout.size)
    try:
        layout = Header(*struct.unpack_from("<3i", start)).layout
        header = Header(*layout.unpack_from(start))
    except struct.error:
        raise FormatError(f"{file.name} has {len(start)} bytes, which is too few even for a header") from None
    file.seek(layout.size)
    return header


def layers_held(file: BinaryIO, header: Header, layers: Sequence[Layer], partial: bool) -> Sequence[Layer]:
    """All the layers or, with `partial`, those before the file's end. Any other length is an error."""
    length, ends = os.fstat(file.fileno()).st_size, [header.layout.size]
    for layer in layers:
        ends.append(ends[-1] + 4 * sum(block.size for _, block in _stored([layer], header)))
    if length == ends[-1]:
        return layers
    cause = f"{file.name} has {length:,} bytes, but {layers[0].section.file} needs {ends[-1]:,}"
    if header[:3] == FORK_HEADER[:3] and not layers[0].section.fork:
        cause += ' in pjreddie\'s dialect (the fork wrote it, so try dialect="alexeyab")'
    if length > ends[-1]:
        raise FormatError(f"{cause}: {length - ends[-1]:,} are left after the last layer")
    whole = sum(end <= length for end in ends) - 1
    section, left = layers[whole].section, length - ends[whole]
    where = f"{section} (line {section.line}), which takes {ends[whole + 1] - ends[whole]:,}"
    if left:
        raise FormatError(f"{cause}: it ends {left:,} bytes into {where}")
    if not partial:
        raise FormatError(
            f"{cause}: it ends just before {where}. To load the layers it has, pass partial=True"
        )
    return layers[:whole]


def read_blocks(file: BinaryIO, header: Header, layers: Sequence[Layer]) -> None:
    for layer, block in _stored(layers, header):
        order = block.order or range(len(block.shape))
        values = np.fromfile(file, "<f4", block.size).reshape([block.shape[axis] for axis in order])
        values = np.ascontiguousarray(values.transpose(np.argsort(order)), "float32")
        adopt(layer.state()[block.name], values)


def write(path: str | os.PathLike[str], header: Header, layers: Sequence[Layer], complete: bool) -> None:
    """The file appears by atomic rename, so a failure leaves the old one whole."""
    with replacing(path) as temporary, open(temporary, "wb") as file:
        file.write(header.layout.pack(*header))
        for layer, block in _stored(layers, header, complete):
            values = layer.state()[block.name].storage.host()
            if values.shape != block.shape:
                raise layer.section.error(f"{block.name} has shape {values.shape}, not {block.shape}")
            stored = values.transpose(block.order or range(values.ndim))
            file.write(np.ascontiguousarray(stored, "<f4").data)
