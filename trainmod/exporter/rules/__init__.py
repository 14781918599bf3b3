"""How ATen operators become primitives, a family a file. Importing a file registers its rules."""

from trainmod.exporter.rules import (  # noqa: F401
    activations,
    borders,
    complex_numbers,
    convolution,
    indexing,
    losses,
    normalization,
    ordering,
    pointwise,
    pooling,
    products,
    quantisation,
    reductions,
    scans,
    scattering,
    shapes,
    special,
)
from trainmod.exporter.rules.registry import DECOMPOSITIONS, RULES, Result

__all__ = ["DECOMPOSITIONS", "RULES", "Result", "complex_numbers"]
