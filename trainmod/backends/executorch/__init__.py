"""The `executorch` backend: a training `.pte`, ours or another tool's, with its `.ptd` if any."""
