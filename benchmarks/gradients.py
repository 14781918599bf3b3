"""Whether a contender's gradients are right. It shares no code with `trainmod.export`'s check.

A gradient is right if its error against float64 autograd is within its allowance. Rounding can tip
a ReLU or a maximum, so that need hold on only one of the draws, but on none may what exceeds the
allowance be more than 5% of the gradient's norm.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

DRAWS = 5
# What a contender that multiplies integers is held to instead.
LEAST_COSINE = 0.95
_NORM_LIMIT = 0.05


@dataclass(frozen=True)
class Comparison:
    """One draw: `miss` names a gradient past its allowance, `fault` one past rounding's excuse."""

    miss: str | None = None
    fault: str | None = None


def allowances(
    exact: Mapping[str, np.ndarray], single: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """The error that each gradient may have, from PyTorch's float64 and float32 results."""
    largest = {name: float(np.abs(value).max()) for name, value in exact.items()}
    floor = 1e-6 * max(largest.values())
    return {
        name: max(1e-4 * largest[name], 4 * float(np.abs(single[name] - value).max()), floor)
        for name, value in exact.items()
    }


def compare(
    found: Mapping[str, np.ndarray], exact: Mapping[str, np.ndarray], allowed: Mapping[str, float]
) -> Comparison:
    miss = None
    for name, expected in exact.items():
        if name not in found or found[name].shape != expected.shape:
            return Comparison(fault=f"no gradient of shape {expected.shape} for {name}")
        if not np.isfinite(found[name]).all():
            return Comparison(fault=f"the gradient of {name} is not finite")
        error = np.abs(found[name] - expected)
        if error.max() <= allowed[name]:
            continue
        excess = np.linalg.norm(np.maximum(error.astype(np.float64) - allowed[name], 0))
        norm = np.linalg.norm(expected.astype(np.float64))
        if excess > _NORM_LIMIT * norm:
            share = f"{excess / norm:.0%} of its norm" if excess < norm else "more than its norm"
            return Comparison(fault=f"the gradient of {name} is off by {share}")
        times = error.max() / allowed[name]
        miss = miss or f"the gradient of {name} is off by {times:.1f} times its allowance"
    return Comparison(miss=miss)


def verdict(draws: Iterable[Comparison]) -> str | None:
    """Why the gradients are wrong, or None. It takes no more draws than it needs."""
    miss = "there was no draw"
    for draw in draws:
        if draw.fault or not draw.miss:
            return draw.fault
        miss = draw.miss
    return f"no draw was right: {miss}"


def cosine(found: Mapping[str, np.ndarray], exact: Mapping[str, np.ndarray]) -> float:
    """Between two sets of gradients, each taken as one vector."""
    a, b = (
        np.concatenate([x[name].ravel() for name in exact], dtype=float) for x in (found, exact)
    )
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))


def save(folder: Path, arrays: Iterable[tuple[str, np.ndarray]]) -> None:
    """Write one array at a time, which adds nothing to the peak memory of the process."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays:
        np.save(folder / f"{name}.npy", array)


def load(folder: Path) -> dict[str, np.ndarray]:
    return {file.stem: np.load(file, mmap_mode="r") for file in sorted(folder.glob("*.npy"))}
