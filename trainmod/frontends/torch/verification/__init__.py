"""Run a written artifact, and hold it to what PyTorch computes with the user's own model.

Nothing here comes from the code that made the artifact, so that it cannot repeat a mistake.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from trainmod.errors import ExportError
from trainmod.frontends.torch.verification.batches import Batch, batches, other_values, padded
from trainmod.frontends.torch.verification.sequences import Case, Sequences
from trainmod.frontends.torch.verification.subject import Subject
from trainmod.frontends.torch.verification.tolerance import Miss
from trainmod.module.manifest import Manifest
from trainmod.module.training_module import TrainingModule

__all__ = ["Subject", "verify"]

# Rounding can tip a ReLU or a maximum the other way. So a case has several tries, in three rounds.
_TRIES = (1, 2, 4)
# The example's step counts only after so many others, in which the model's state has moved on.
_EARLIER_STEPS = 2


def verify(module: TrainingModule, manifest: Manifest, subjects: Mapping[str, Subject]) -> None:
    """Raise `ExportError` unless each method of the artifact matches its subject."""
    with np.errstate(all="ignore"):
        for name, subject in subjects.items():
            example, *others = batches(subject.examples(), manifest.methods[name])
            others += other_values(example) if subject.reads_values else []
            others += padded(example, manifest.methods[name]) if subject.trains else []
            sequences = Sequences(module, manifest, name, subject, example)
            if failure := _first_failure(sequences, example, others, subject.trains):
                raise ExportError(_message(name, module.backend, example, *failure))
            sequences.reset()


def _first_failure(
    sequences: Sequences, example: Batch, others: list[Batch], trains: bool
) -> tuple[Batch, list[Miss]] | None:
    if misses := sequences.check_start():
        return example, misses
    modes = (False, True) if trains else (True,)
    cases = [Case(batch, evaluate) for evaluate in modes for batch in (*others, example)]
    failing = _failing(sequences, example, cases, after_steps=trains)
    if trains and not failing:
        failing = _failing(sequences, example, [Case(example, True)], after_steps=False)
    for case in sorted(failing, key=lambda case: case.batch is not example):
        return case.batch, failing[case]
    return None


def _failing(
    sequences: Sequences, example: Batch, cases: list[Case], after_steps: bool
) -> dict[Case, list[Miss]]:
    """The cases that were never right, or at once any on the example that was far off."""
    failing: dict[Case, list[Miss]] = {}
    for tries in _TRIES:
        other_steps = sum(not case.evaluate and case.batch is not example for case in cases)
        lead = max(_EARLIER_STEPS - other_steps, 1) if after_steps else 0
        calls = sequences.run(lead, [case for case in cases for _ in range(tries)])
        for call in calls:
            if call.case.batch is example and any(miss.is_far_off for miss in call.misses):
                return {call.case: call.misses}
        for call in calls[lead:]:
            failing[call.case] = _persisting(failing.get(call.case), call.misses)
        failing = {case: misses for case, misses in failing.items() if misses}
        cases = list(failing)
        if not cases:
            break
    return failing


def _persisting(earlier: list[Miss] | None, now: list[Miss]) -> list[Miss]:
    """The arrays that no try has had right. A try that was far off vouches for none."""
    if earlier is None or any(miss.is_far_off for miss in earlier):
        return now
    if any(miss.is_far_off for miss in now):
        return earlier
    names = {miss.name for miss in earlier}
    return [miss for miss in now if miss.name in names]


def _message(method: str, backend: str, example: Batch, batch: Batch, misses: list[Miss]) -> str:
    worst = sorted(misses, key=lambda miss: not miss.is_far_off)
    found = "; ".join(miss.message for miss in worst[:3])
    found += f"; and {len(worst) - 3} more" if len(worst) > 3 else ""
    start = f"method {method!r} does not match PyTorch on the {backend} backend"
    if batch is example:
        return (
            f"{start}, so nothing was written: {found}. Look for code that does something else "
            "when it is traced or called again, such as state that is not a buffer or a random "
            "number that is not torch's; or report it as a bug."
        )
    if batch.sizes == example.sizes:
        return (
            f"{start} when its masks and integer inputs have other values, so nothing was written: "
            f"{found}. Look for a choice between equal entries, as by topk; or report it as a bug."
        )
    changed = {name: size for name, size in batch.sizes.items() if size != example.sizes[name]}
    sizes = " and ".join(f"{name!r} is {size}" for name, size in changed.items())
    small = [f"Dim({name!r}, min={size + 1})" for name, size in changed.items() if size <= 1]
    remedy = f"declare {' or '.join(small)}" if small else "leave that dimension fixed"
    return (
        f"{start} when the dynamic dimension {sizes}, so nothing was written: {found}. If the "
        f"model's code takes another path at that size, remove the branch, or {remedy}."
    )
