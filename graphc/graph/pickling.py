"""Pickling and deep-copying graphs of any depth.

Left alone, pickle follows a node to its inputs by recursion. So a node's state begins with two flat lists:
its ancestors as empty objects, and then their contents, oldest first. Pickle has then seen every ancestor
before it meets a variable, whose `tag` or `default_update` may lead to any of them.
"""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graphc.graph.traversal import toposort

if TYPE_CHECKING:
    from graphc.graph.variable import Apply, Variable


class _Listed:
    """The variables that one pickler has been given. Its memo keeps this alive, and nothing else does."""

    def __init__(self) -> None:
        self.variables: set[Variable] = set()
        self.empty: set[Apply] = set()  # the nodes that it is writing without their contents just now

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


@dataclass
class _Empty:
    listed: _Listed
    nodes: list[Apply]

    def __reduce__(self) -> tuple[Any, ...]:
        self.listed.empty = set(self.nodes)
        return tuple, (self.nodes,)


@dataclass
class _Contents:
    listed: _Listed
    node: Apply

    def __reduce__(self) -> tuple[Any, ...]:
        self.listed.empty.clear()
        return _fill, (self.node, *_contents(self.node))


def _contents(node: Apply) -> tuple[Any, ...]:
    return node.op, node.inputs, node.outputs, node.origin


def _fill(node: Apply, *contents: Any) -> None:
    node.__setstate__((None, *contents))


_current = threading.local()


def state_of(node: Apply) -> tuple[Any, ...] | None:
    """The node's ancestors, then its own contents; or None, if those will follow."""
    listed = getattr(_current, "listed", lambda: None)() or _Listed()
    _current.listed = weakref.ref(listed)
    if node in listed.empty:
        return None
    listed.empty.clear()  # in case an earlier pickler failed
    ancestors = toposort(node.inputs, listed.variables)
    listed.variables.update(variable for ancestor in (*ancestors, node) for variable in ancestor.outputs)
    return (listed, _Empty(listed, ancestors), [_Contents(listed, x) for x in ancestors]), *_contents(node)
