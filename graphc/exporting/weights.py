"""The file of weights. It is a safetensors file whose header the library knows, but for a checksum."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphc.execute.program_cache import GraphKey
from graphc.exporting.interface import distinct
from graphc.graph.types import Array, itemsize
from graphc.graph.variable import Constant, Variable

_KINDS = {"f": "F", "i": "I", "u": "U", "b": "BF"}


class Weights(NamedTuple):
    header: bytes
    checksum_at: int  # eight hexadecimal digits in the header: the CRC-32 of the data
    data: bytes


def weights_file(library: str, values: Mapping[Variable, Array], results: Sequence[Variable]) -> Weights:
    """A file from another export fits if the name, the tensors' names and types, and the constants agree.

    Where names do not tell the tensors apart, their places in the graph do, so that must agree too.
    """
    stems = ["constant" if isinstance(x, Constant) else x.name or "shared" for x in values]
    names = list(distinct(["__metadata__", *stems]))[1:]
    own = [x for x in values if not isinstance(x, Constant)]
    if len({x.name for x in own}) < len(own):
        library += str(GraphKey(own, results).digest)
    parts, digest = [value.tobytes() for value in values.values()], hashlib.sha256(library.encode())
    tensors, end = {}, 0
    for name, (x, value), part in zip(names, values.items(), parts, strict=True):
        dtype = "BOOL" if x.dtype == "bool" else f"{_KINDS[x.dtype[0]]}{8 * itemsize(x.dtype)}"
        tensors[name] = {"dtype": dtype, "shape": value.shape, "data_offsets": (end, end := end + len(part))}
        digest.update(part if isinstance(x, Constant) else b"")
    data = b"".join(parts)
    checksum = f"{zlib.crc32(data):08x}"
    metadata = {"crc32": checksum, "graphc_export": digest.hexdigest()[:16]}
    text = json.dumps({"__metadata__": metadata} | tensors, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return Weights(len(text).to_bytes(8, "little") + text, 8 + text.index(checksum.encode()), data)
