"""ONNX's operators as torch functions, one file a family. `table.py` looks them up."""
