"""Taking up the saved state of some of an optimizer's weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from trainmod.optim.base import Optimizer, saved_steps


def merged_state(
    optimizer: Optimizer, saved: Mapping[str, Any], names: Collection[str]
) -> dict[str, Any]:
    """The optimizer's own `state_dict`, with the step of `saved` and its state of `names`.

    Any other weight keeps its state and its own count of updates, so in a new optimizer it starts
    as Adam's first step does.
    """
    step, saved_counts = saved_steps(saved)
    state, counts = {}, {}
    for name, slots in optimizer._state.items():
        given = saved["state"].get(name, {})
        if name in names and slots.keys() <= given.keys():
            state[name] = {slot: given[slot] for slot in slots}
            counts[name] = saved_counts.get(name, step)
        else:
            state[name] = slots
            counts[name] = optimizer._steps + optimizer._offsets.get(name, 0)
    taken = {"kind": saved.get("kind"), "step": step, "steps": counts, "state": state}
    return optimizer._settings() | taken
