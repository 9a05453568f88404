"""Which module of the exported model a node came from."""

from __future__ import annotations

import re

import onnx

from graphc.graph.scopes import Path, Scope


def path_of(node: onnx.NodeProto) -> Path:
    """PyTorch's newer exporter notes it apart. The older one, and TensorFlow's, put it in the node's name."""
    notes = {entry.key: re.findall(r"'([^']*)'", entry.value) for entry in node.metadata_props}
    names = notes.get("pkg.torch.onnx.name_scopes") or node.name.split("/")
    classes = [name.rpartition(".")[2] for name in notes.get("pkg.torch.onnx.class_hierarchy", ())]
    path: list[Scope] = []
    outer = ""
    for name, kind in zip(names[:-1], [*classes, *[""] * len(names)], strict=False):
        if name:  # it may repeat the one before: "layer1", "layer1.0"
            *between, last = name.removeprefix(f"{outer}.").split(".")
            path += [*map(Scope, between), Scope(last, kind)]
        outer = name
    return tuple(path)
