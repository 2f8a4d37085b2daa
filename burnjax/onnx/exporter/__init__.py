"""From a Module to an ONNX file."""
