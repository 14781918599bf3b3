"""From a PyTorch model to the IR, and the check of an artifact against PyTorch."""
