"""What can be wrong with an ONNX file."""

from graphc.graph.errors import GraphError


class FormatError(GraphError, ValueError):
    """A file is damaged, breaks ONNX's rules, or has external data that is missing or outside its folder."""


class UnsupportedError(GraphError, NotImplementedError):
    """A valid model needs an op, a type or a setting that the other side does not have."""


FormatError.__module__ = UnsupportedError.__module__ = "graphc.onnx"
