"""Training artifacts that other tools wrote."""
