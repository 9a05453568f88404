"""ONNX files, in and out. It needs the `onnx` extra."""
