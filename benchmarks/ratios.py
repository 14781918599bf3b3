"""Ratios of times that were taken in the same rounds, each with a 95% confidence interval."""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# With fewer, even the least and the greatest hold the median less than 95 times in 100.
FEWEST_ROUNDS = 6
_TAIL = 0.025
_RESAMPLES = 2000


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float = 0
    high: float = math.inf

    @property
    def wins(self) -> bool:
        return self.low > 1

    def __format__(self, form: str) -> str:
        form = form or ".2f"
        if math.isinf(self.high):
            return f"{self.value:{form}}x"
        return f"{self.value:{form}}x ({self.low:{form}} to {self.high:{form}})"


def by_round(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """The quotient in each round that both took part in. One may have stopped early."""
    return [a / b for a, b in zip(above, below, strict=False)]


def median(quotients: Sequence[float]) -> Ratio:
    """The median, with the sign test's interval, which assumes nothing of the noise's shape."""
    ordered, count = sorted(quotients), len(quotients)
    # The true median is below the k-th least quotient as often as `count` coins show under k heads.
    k, chance = 0, 0.0
    while (chance := chance + math.comb(count, k) / 2**count) <= _TAIL:
        k += 1
    middle = statistics.median(ordered)
    return Ratio(middle, ordered[k - 1], ordered[-k]) if k else Ratio(middle)


def paired(above: Sequence[float], below: Sequence[float]) -> Ratio:
    return median(by_round(above, below))


def geometric_mean(races: Sequence[Sequence[float]]) -> Ratio:
    """Of each race's median quotient. The interval comes from resampling each race's rounds."""

    def mean(samples: Sequence[Sequence[float]]) -> float:
        return statistics.geometric_mean(map(statistics.median, samples))

    if min(map(len, races)) < FEWEST_ROUNDS:
        return Ratio(mean(races))
    draw = random.Random(0).choices
    means = sorted(mean([draw(race, k=len(race)) for race in races]) for _ in range(_RESAMPLES))
    cut = int(_TAIL * _RESAMPLES)
    return Ratio(mean(races), means[cut], means[-1 - cut])
