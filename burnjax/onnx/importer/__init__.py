"""From an ONNX file to a Module."""
