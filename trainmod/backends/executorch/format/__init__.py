"""ExecuTorch's `.pte` programs and `.ptd` weights, read and written without ExecuTorch."""
