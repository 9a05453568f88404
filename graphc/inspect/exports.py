"""A graph for other tools: Graphviz and networkx."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphc.compile.function import Function
from graphc.graph.errors import GraphError
from graphc.inspect.diagram import Box, Diagram, as_run, as_written
from graphc.inspect.placing import graphviz
from graphc.inspect.subjects import results_of, typed

_FILLS = {"input": "#d8efd8", "shared": "#d6e6f7", "node": "white", "step": "#fdf3dc"}
# Graphviz reads entities in a label, as well as backslashes.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def _diagram(obj: Any, caller: str) -> Diagram:
    return as_run(obj.maker.latest()) if isinstance(obj, Function) else as_written(results_of(obj, caller))


def _quoted(lines: Sequence[str]) -> str:
    plain = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line[:200]) for line in lines)
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in plain) + '"'


def _lines(box: Box) -> list[str]:
    if not box.step:
        return [box.title]
    return [f"step {box.step.number}", *(node.op_label for node in box.rows), *box.more]


def to_dot(obj: Any) -> str:
    """Graphviz's source for variables as they were written, or for the steps of a function."""
    diagram = _diagram(obj, "to_dot")
    ids = {box: f"n{number}" for number, box in enumerate(diagram.boxes)}
    boxes = [
        f"{ids[box]} [label={_quoted(_lines(box))}, tooltip={_quoted([box.line or box.kind])}, "
        f'fillcolor="{_FILLS[box.kind]}"]'
        for box in diagram.boxes
    ]
    edges = [f"{ids[a]} -> {ids[b]} [label={_quoted([diagram.label(x)])}]" for a, b, x, _ in diagram.edges]
    styles = [
        'node [shape=box, style="rounded,filled", fontname=Helvetica]',
        "edge [fontname=Helvetica, fontsize=10]",
    ]
    return "digraph graphc {\n" + "".join(f"  {line};\n" for line in (*styles, *boxes, *edges)) + "}\n"


def pydotprint(
    fct: Any,
    outfile: str | os.PathLike[str] | None = None,
    compact: bool = True,
    format: str | None = None,
    *theano_arguments: Any,
    return_image: bool = False,
    print_output_file: bool = True,
    **theano_options: Any,
) -> bytes | None:
    """Draw `to_dot(fct)` into a file, or with `return_image` return the picture.

    `format` is any of Graphviz's; by default it is the file's suffix, or "png". Theano's options for the
    picture's style have no effect.
    """
    format = format or (Path(outfile).suffix[1:].lower() if outfile else "") or "png"
    source = to_dot(fct)
    try:
        image: bytes = (
            source.encode() if format in ("dot", "gv") else graphviz(source).draw(format=format, prog="dot")
        )
    except (OSError, ValueError, TypeError) as error:  # the last is how PyGraphviz meets an unknown format
        raise GraphError(f"Graphviz cannot draw this as {format!r}; try png, svg or pdf") from error
    if return_image:
        return image
    path = Path(outfile or "graphc")
    path = path if path.suffix.lower() == f".{format}" else path.with_name(f"{path.name}.{format}")
    path.write_bytes(image)
    if print_output_file:
        print(f"The picture is in {path}")
    return None


def to_networkx(obj: Any) -> Any:
    """A `MultiDiGraph` of variables as they were written, or of the steps of a function.

    A node has `kind`, `label`, `ops` and `line`; an edge has `type`, and `variable` unless it closes a loop.
    """
    import networkx

    diagram, graph = _diagram(obj, "to_networkx"), networkx.MultiDiGraph()
    ids = {box: number for number, box in enumerate(diagram.boxes)}
    for box, number in ids.items():
        ops = " ".join(node.op.name for node in box.nodes)
        graph.add_node(number, kind=box.kind, label=box.title, ops=ops, line=box.line)
    for a, b, x, _ in diagram.edges:
        if x is None:
            graph.add_edge(ids[a], ids[b], type="")
        else:
            graph.add_edge(ids[a], ids[b], variable=diagram.name(x), type=typed(x, diagram.shapes))
    return graph
