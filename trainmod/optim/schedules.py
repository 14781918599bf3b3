"""Learning rates as functions of the step. The first update is step 0."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from trainmod.errors import InputError
from trainmod.optim import checks

Schedule: TypeAlias = Callable[[int], float]


def linear_schedule(peak: float, total_steps: int, *, warmup_steps: int = 0) -> Schedule:
    """From 0 up to `peak` over `warmup_steps`, then in a line down to 0 at `total_steps`."""
    return _warm_then_fall(peak, total_steps, warmup_steps, lambda done: 1 - done)


def cosine_schedule(peak: float, total_steps: int, *, warmup_steps: int = 0) -> Schedule:
    """From 0 up to `peak` over `warmup_steps`, then down half a cosine to 0 at `total_steps`."""
    return _warm_then_fall(
        peak, total_steps, warmup_steps, lambda done: (1 + math.cos(math.pi * done)) / 2
    )


def step_schedule(initial: float, every: int, factor: float) -> Schedule:
    """`initial`, multiplied by `factor` after each `every` steps."""
    initial = checks.number("initial", initial)
    every = checks.count("every", every)
    factor = checks.number("factor", factor)
    return lambda step: initial * factor ** (step // every)


def _warm_then_fall(
    peak: float, total: int, warmup: int, fall: Callable[[float], float]
) -> Schedule:
    peak = checks.number("peak", peak)
    total = checks.count("total_steps", total)
    warmup = checks.count("warmup_steps", warmup, least=0)
    if warmup > total:
        raise InputError(
            f"warmup_steps must be at most total_steps, which includes them, but {warmup} is more "
            f"than {total}."
        )

    def schedule(step: int) -> float:
        if step < warmup:
            return peak * step / warmup
        return peak * fall((step - warmup) / (total - warmup)) if step < total else 0.0

    return schedule
