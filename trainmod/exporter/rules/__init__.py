"""How ATen operators become primitives, a family a file. Importing a file registers its rules."""

from trainmod.exporter.rules import (
    activations,
    convolution,
    indexing,
    losses,
    normalization,
    pointwise,
    pooling,
    products,
    reductions,
    shapes,
)
from trainmod.exporter.rules.registry import DECOMPOSITIONS, RULES, Result

__all__ = [
    "DECOMPOSITIONS",
    "RULES",
    "Result",
    "activations",
    "convolution",
    "indexing",
    "losses",
    "normalization",
    "pointwise",
    "pooling",
    "products",
    "reductions",
    "shapes",
]
