"""ONNX models and ONNX Runtime's training artifacts, read and written without the runtime."""
