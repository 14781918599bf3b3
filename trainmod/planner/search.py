"""Choosing an option for each job, so that together they fit a budget."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence

from trainmod.planner.job import Job, MemoryModel, Usage
from trainmod.planner.options import Option, options

Choice = tuple[Option, ...]

# How many of the choices with the least estimates are put to the runtime's model, if none has fit.
_FINALISTS = 3
_RELAXATIONS = 3


def total(usages: Iterable[Usage]) -> int:
    loaded, running = zip(*usages, strict=True)
    return int(sum(loaded) + max(running))


def estimated(choice: Choice) -> int:
    return total(option.estimate for option in choice)


def modelled(choice: Choice) -> int:
    return total(option.usage for option in choice)


def choices(jobs: Sequence[Job], model: MemoryModel) -> Iterator[Choice]:
    """The jobs as they are, and then with the one that runs largest made smaller each time."""
    sources = [options(job, model) for job in jobs]
    choice = [next(source) for source in sources]
    while True:
        yield tuple(choice)
        largest = max(range(len(jobs)), key=lambda i: choice[i].estimate.running)
        if (smaller := next(sources[largest], None)) is None:
            return
        choice[largest] = smaller


def choose(jobs: Sequence[Job], model: MemoryModel, room: int) -> Choice:
    """The first choice that fits in `room` bytes, or else the smallest.

    That one does not depend on `room`, so it is found again when `room` is its size.
    """
    tried = []
    for choice in choices(jobs, model):
        if estimated(choice) <= room and modelled(choice) <= room:
            return _relaxed(choice, room)
        tried.append(choice)
    smallest = min(sorted(tried, key=estimated)[:_FINALISTS], key=modelled)
    return _relaxed(smallest, room) if modelled(smallest) <= room else smallest


def _relaxed(choice: Choice, room: int) -> Choice:
    """`choice`, with as little of each job's recomputation as fits."""
    for position in range(len(choice)):
        choice = _relaxed_at(choice, position, room)
    return choice


def _relaxed_at(choice: Choice, position: int, room: int) -> Choice:
    """Search by the estimate, corrected by what the model made of the last try."""
    option = choice[position]

    def with_amount(amount: int) -> Choice:
        return (*choice[:position], option.with_amount(amount), *choice[position + 1 :])

    best = last = choice
    low, high = 0, option.amount
    for _ in range(_RELAXATIONS):
        allowed = room * estimated(last) / modelled(last)
        # More recomputing takes less memory, so the negated estimates are in rising order.
        amount = bisect.bisect_left(
            range(high), -allowed, low, key=lambda n: -estimated(with_amount(n))
        )
        if amount == high:
            break
        last = with_amount(amount)
        if modelled(last) <= room:
            best, high = last, amount
        else:
            low = amount + 1
    return best
