"""ONNX files, in and out. It needs `pip install 'graphc[onnx]'`."""

try:
    import onnx as _  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("graphc.onnx needs the onnx package: pip install 'graphc[onnx]'")
    raise

from graphc.onnx import backend
from graphc.onnx.errors import FormatError, UnsupportedError
from graphc.onnx.reading.model import Model, load
from graphc.onnx.writing import save

__all__ = ["FormatError", "Model", "UnsupportedError", "backend", "load", "save"]
