"""A hierarchy of classes, from the file that `tree` names, and the softmax over each group of siblings."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np

import graphc.tensor as T
from graphc.darknet.cfg import Section
from graphc.graph.types import Array
from graphc.graph.variable import Variable
from graphc.ops.shape import size_of

_LONGEST_FILE = 2**24


def _find(section: Section) -> Path:
    """Darknet looks in the working directory, which is usually the one above its cfgs."""
    name, folder = section.text("tree"), Path(section.file).absolute().parent
    for path in (Path(name), folder / name, folder.parent / name):
        if os.path.isfile(path):
            return path
    places = "the working directory, the cfg's folder or the one above that"
    raise section.error(f"there is no file {name[:200]!r} in {places}", "tree")


def _read_parents(section: Section) -> list[int]:
    if (path := _find(section)).stat().st_size > _LONGEST_FILE:
        raise section.error(f"{path} is longer than {_LONGEST_FILE:,} bytes", "tree")
    parents = list[int]()
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").rstrip().splitlines(), 1):
        found = re.fullmatch(r"\S+(?:\s+(-1|[0-9]{1,9}))?", line.strip())
        if not found or (parent := int(found[1] or -1)) >= len(parents):
            expected = "a name, then -1 or the index of an earlier class"
            raise section.error(f"{path}:{number}: expected {expected}, got {line[:60]!r}", "tree")
        parents.append(parent)
    return parents


class Tree:
    """Siblings are a run of classes with one parent."""

    def __init__(self, section: Section, classes: int) -> None:
        self.parents = np.array(_read_parents(section), "int64")
        if len(self.parents) != classes:
            raise section.error(f"its tree has {len(self.parents)} classes, but it needs {classes}", "tree")

    def softmax(self, x: Variable) -> Variable:
        """Of a matrix with a column for each class.

        There may be thousands of groups. Each is padded to a power of two, and those of a width go together.
        """
        starts = np.flatnonzero(np.diff(self.parents, prepend=-2))
        sizes = np.diff(starts, append=len(self.parents))
        widths = 2 ** np.ceil(np.log2(sizes)).astype("int64")
        parts, places, offset = [], np.empty(len(self.parents), "int64"), 0
        for width in np.unique(widths):
            real = np.arange(width) < sizes[widths == width, None]
            columns = starts[widths == width, None] + np.arange(width) * real
            groups = T.reshape(T.take(x, columns.ravel(), 1), [size_of(x, 0), *real.shape])
            mask = np.where(real, 0, -np.inf).astype(x.dtype)
            parts.append(T.flatten(T.nnet.softmax(groups + mask, 2), 2))
            places[columns[real]] = offset + np.flatnonzero(real)
            offset += real.size
        return T.take(T.concatenate(parts, 1), places, 1)

    def most_specific(self, given_parent: Array) -> Array:
        """In each row, the probability of the last class for which that is above a half. The rest are 0."""
        chances = given_parent.T.copy()
        for index in np.flatnonzero(self.parents >= 0):
            chances[index] *= chances[self.parents[index]]
        likely = chances > 0.5
        last = likely & (np.cumsum(likely[::-1], 0)[::-1] == 1)
        return np.where(last, chances, 0).T
