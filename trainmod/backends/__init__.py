"""The runtimes. Each has one package here, and each of its backends has one row in `table.py`."""
