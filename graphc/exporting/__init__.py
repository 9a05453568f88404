"""A function as a C library that needs no Python: graphc's runtime, with Programs for a range of sizes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from graphc.compile.function import Function


def export(
    f: Function,
    folder: str | os.PathLike[str],
    arguments: Sequence[Any] = (),
    *,
    name: str | None = None,
    target: str = "cpu",
    ranges: Mapping[Any, Mapping[int, tuple[int, int]]] | None = None,
) -> None:
    """Write `f` as the source of a C library that needs no Python, with its weights and a Makefile.

    `arguments` holds an example for each input, or a tuple for its shape. The sizes in `f`'s `dynamic_axes`
    vary, and the others are fixed. `ranges={x: {0: (1, 64)}}` gives the least and the most that an axis may
    be, and makes it vary too. `name` begins each C name; by default it is the function's, or "model".
    `target` is "cpu" for this machine's processor, "x86-64", "x86-64-v2" to "-v4", "aarch64", or a GPU
    architecture such as "sm_90".
    """
    # Only now, so that importing graphc stays quick.
    from graphc.exporting.folder import write
    from graphc.exporting.sources import files

    if not isinstance(f, Function):
        raise TypeError(f"export takes what graphc.function returns, got {f!r}")
    write(Path(folder), files(f, arguments, name, target, {} if ranges is None else ranges))
