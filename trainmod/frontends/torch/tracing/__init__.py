"""Running a model and its backward pass on fake tensors, and recording both as a graph."""
