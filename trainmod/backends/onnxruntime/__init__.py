"""The two backends on ONNX Runtime."""
