"""Finding out whether Python's state, its random numbers or the clock reach a traced graph."""
