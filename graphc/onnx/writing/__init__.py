"""A function as an ONNX file. Importing a module of converters registers them."""

from graphc.onnx.writing import (  # noqa: F401
    attention,
    control,
    convolution,
    elementwise,
    idioms,
    indexing,
    ordering,
    pooling,
    reductions,
    shapes,
    special,
)
from graphc.onnx.writing.saving import save

__all__ = ["save"]
