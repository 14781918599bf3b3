"""`from_onnx`: an ONNX graph as a PyTorch module, which runs its nodes as torch operators."""
