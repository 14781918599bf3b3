"""From a PyTorch model to an artifact. This is the only package that computes with torch."""
