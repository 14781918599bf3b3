"""How ATen operators become primitives, a family a file. Importing a file registers its rules."""

from trainmod.frontends.torch.operators.rules import (
    activations,  # noqa: F401
    borders,  # noqa: F401
    complex_numbers,
    convolution,  # noqa: F401
    indexing,  # noqa: F401
    losses,  # noqa: F401
    normalization,  # noqa: F401
    ordering,  # noqa: F401
    pointwise,  # noqa: F401
    pooling,  # noqa: F401
    products,  # noqa: F401
    quantisation,  # noqa: F401
    reductions,  # noqa: F401
    scans,  # noqa: F401
    scattering,  # noqa: F401
    shapes,  # noqa: F401
    special,  # noqa: F401
)
from trainmod.frontends.torch.operators.rules.registry import DECOMPOSITIONS, RULES, Result

__all__ = ["DECOMPOSITIONS", "RULES", "Result", "complex_numbers"]
