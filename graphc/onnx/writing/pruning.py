"""Dropping the nodes that no output needs, such as those that an idiom or a known size took the place of."""

from __future__ import annotations

from collections.abc import Iterator

from graphc.onnx.writing.builder import Graph, Node


def _bodies(node: Node) -> list[Graph]:
    return [attribute for attribute in node.attributes.values() if isinstance(attribute, Graph)]


def prune(graph: Graph) -> set[str]:
    """Returns the names that are still read, in it or in a graph inside it."""
    needed, kept = {x.name for x in graph.outputs}, []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs, *map(prune, _bodies(node)))
            kept.append(node)
    graph.nodes = kept[::-1]
    return needed


def all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in _bodies(node):
            yield from all_nodes(body)
