"""From an ONNX file to a module that builds its graph."""
