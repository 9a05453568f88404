"""A converter for each of ONNX's ops that has no function body, or that graphc does better than its body."""

from graphc.onnx.reading.operators import (
    control,
    detection,
    elementwise,
    indexing,
    layers,
    quantised,
    recurrent,
    reductions,
    resampling,
    sequences,
    shapes,
    spectra,
    windows,
)

__all__ = [
    "control",
    "detection",
    "elementwise",
    "indexing",
    "layers",
    "quantised",
    "recurrent",
    "reductions",
    "resampling",
    "sequences",
    "shapes",
    "spectra",
    "windows",
]
