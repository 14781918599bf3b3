"""What the passes need to know of the runtime, and of the export, that they work for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    # The layout that its convolutions with constant weights want.
    channels_last: bool
    # Whether it is quick at a batch of many tiny matrix products.
    small_products: bool = False
    # Whether comparing floats takes it longer than a few steps of arithmetic do.
    slow_comparisons: bool = False
    # Whether the planner is to fit a budget. It tiles and recomputes the plain forms best.
    has_budget: bool = False
