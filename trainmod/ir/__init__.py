"""The joint graph: a few dozen forward primitives that every runtime has."""
