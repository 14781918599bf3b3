"""Python code that reads values: sizes of selections, checks, and branches with two ways."""
