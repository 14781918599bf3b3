"""The planner, which recomputes and tiles as little as fits a program into a budget of memory.

It runs after every pass, since a pass would merge again what it computes twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainmod.errors import ExportError
from trainmod.ir.graph import Graph
from trainmod.passes.drop_marks import drop_marks, has_marks
from trainmod.planner import search
from trainmod.planner.job import Job, MemoryModel, Usage, constants_of

__all__ = ["Job", "MemoryModel", "Plan", "Usage", "constants_of", "plan"]

_MB = 10**6


@dataclass(frozen=True)
class Plan:
    # One for each job.
    graphs: list[Graph]
    # The most private bytes that running them adds to a process. Without a budget it is an
    # estimate, or None if a size has no bound.
    peak: int | None
    # Whether the runtime must keep each graph's order, and compute twice what is there twice.
    in_order: bool
    # Under a budget, how much of the peak is taken only while a graph runs.
    working: int | None = None


def plan(jobs: Sequence[Job], model: MemoryModel, fixed: int, max_memory: int | None) -> Plan:
    """The graphs to run for `jobs`. `fixed` is the bytes of the state, gradients and optimizer."""
    unbounded = [name for job in jobs for name, (_, most) in job.bounds.items() if most is None]
    if max_memory is None:
        peak = None
        if not unbounded:
            unshared = replace(model, repeated_bytes=None)
            as_they_are = search.estimated(next(search.choices(jobs, unshared)))
            peak = fixed + _shared(jobs, model, has_budget=False) + as_they_are
        is_marked = any(has_marks(job.graph) for job in jobs)
        return Plan([drop_marks(job.graph) for job in jobs], peak, in_order=is_marked)
    if unbounded:
        raise ExportError(
            f"max_memory holds for the largest batch, but the dynamic size {unbounded[0]!r} has no "
            "maximum. Give each torch.export.Dim in dynamic_shapes a max=."
        )
    shared = _shared(jobs, model, has_budget=True)
    choice = search.choose(jobs, model, max_memory - fixed - shared)
    peak = fixed + shared + search.modelled(choice)
    if peak > max_memory:
        raise _too_small(peak, fixed, shared, max(job.returned_bytes for job in jobs))
    working = max(option.usage.running for option in choice)
    return Plan([option.graph for option in choice], peak, in_order=True, working=working)


def _shared(jobs: Sequence[Job], model: MemoryModel, *, has_budget: bool) -> int:
    """What no order changes. A caller still has one call's results while it makes the next."""
    batches = (sum(map(job.largest.nbytes, job.inputs)) for job in jobs)
    return model.shared(jobs, has_budget) + max(batches) + max(job.returned_bytes for job in jobs)


def _too_small(peak: int, fixed: int, shared: int, returned: int) -> ExportError:
    least = -(-peak // _MB) * _MB
    remedies = "use a smaller batch, train fewer weights, or quantize the frozen ones"
    if 8 * returned > peak:
        remedies = f"return only the loss (the outputs take {_megabytes(returned)}), {remedies}"
    return ExportError(
        f"the model needs at least {least} bytes ({_megabytes(least)}), which is more than "
        f"max_memory allows. The trained weights, their gradients and the optimizer take "
        f"{_megabytes(fixed)} of that, and the runtime, constants and batch {_megabytes(shared)}. "
        f"Pass max_memory={least}, or {remedies}."
    )


def _megabytes(size: int) -> str:
    return f"{size / _MB:.0f} MB"
