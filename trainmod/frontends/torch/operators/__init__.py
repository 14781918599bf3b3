"""How each of torch's operators becomes primitives."""
