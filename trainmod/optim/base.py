"""What every optimizer shares: groups, the learning rate, the step count and the saved state."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from trainmod.arrays import aligned_zeros
from trainmod.errors import InputError, quoted
from trainmod.interrupts import Call, assignment, commit
from trainmod.module.optimizer_record import OptimizerRecord
from trainmod.optim import checks, ort_record
from trainmod.optim.blockwise import Floats
from trainmod.optim.fused import FusedUpdate, Update
from trainmod.optim.gradients import clipped
from trainmod.optim.schedules import Schedule

Rate: TypeAlias = float | Schedule
Options: TypeAlias = dict[str, Any]
Parameters: TypeAlias = Mapping[str, Any] | Iterable[Mapping[str, Any]]


@dataclass
class _Group:
    names: list[str]
    lr: Rate | None  # None follows the optimizer's.
    options: Options


class Optimizer(ABC):
    """A subclass fills in two hooks: `_slots` names its state, and `_update` gives its formula."""

    # Its name in a saved state.
    _kind: ClassVar[str]
    # The compiled twin of its formula, if there is one.
    _kernel_rule: ClassVar[int | None] = None

    @abstractmethod
    def _slots(self, options: Options) -> tuple[str, ...]:
        """The names of the arrays that it keeps for each weight. They start as zeros."""

    @abstractmethod
    def _update(self, options: Options, lr: float, step: int) -> Update:
        """The update that is the `step`th, counting from one."""

    def __init__(self, parameters: Parameters, lr: Rate, defaults: Options) -> None:
        # An optimizer_model.onnx may clip the gradients itself.
        self._max_norm: float | None = None
        self._lr = _rate(lr)
        self._steps = 0
        # A weight's own count of updates less `_steps`, if it joined the training at another time.
        self._offsets: dict[str, int] = {}
        self._weights: dict[str, Floats] = {}
        self._state: dict[str, dict[str, Floats]] = {}
        self._groups: list[_Group] = []
        defaults = checks.options(defaults)
        for group in _as_groups(parameters):
            self._add_group(group, defaults)
        if not self._weights:
            raise InputError("the optimizer was given no weights. Pass module.named_parameters().")
        checks.no_overlaps(self._weights)
        self._cohorts, self._fused = self._fuse(self._offsets, fresh=True)

    def _add_group(self, group: Mapping[str, Any], defaults: Options) -> None:
        known = ("params", "lr", *defaults)
        if unknown := [key for key in group if key not in known]:
            raise InputError(
                f"a group of {self._kind} takes {', '.join(known)}, but has {quoted(unknown)}."
            )
        options = checks.options({key: group.get(key, value) for key, value in defaults.items()})
        slots = self._slots(options)
        weights = checks.named("parameters", group["params"])
        for name, weight in weights.items():
            if name in self._weights:
                raise InputError(f"weight {name!r} is in two groups. Put it in one.")
            checks.live_weight(name, weight)
            self._weights[name] = weight
            self._state[name] = {slot: aligned_zeros(weight.shape, np.float32) for slot in slots}
        lr = _rate(group["lr"]) if "lr" in group else None
        self._groups.append(_Group(list(weights), lr, options))

    def _fuse(
        self, offsets: Mapping[str, int], *, fresh: bool
    ) -> tuple[list[tuple[int, int]], FusedUpdate]:
        """Each cohort's group number and offset, whose weights share an update, and the whole."""
        cohorts: dict[tuple[int, int], int] = {}
        rows = []
        for number, group in enumerate(self._groups):
            for name in group.names:
                cohort = cohorts.setdefault((number, offsets.get(name, 0)), len(cohorts))
                rows.append((name, cohort, (self._weights[name], *self._state[name].values())))
        return list(cohorts), FusedUpdate(self._kernel_rule, rows, len(cohorts), fresh=fresh)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_fused"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_offsets": {}} | state)
        self._cohorts, self._fused = self._fuse(self._offsets, fresh=False)

    @property
    def lr(self) -> Rate:
        """The number or schedule of every group that was not given its own."""
        return self._lr

    @lr.setter
    def lr(self, lr: Rate) -> None:
        if all(group.lr is not None for group in self._groups):
            raise InputError(
                "setting lr would do nothing, as every group has its own. Leave 'lr' out of the "
                "groups that should follow it, or give a group a function of the step."
            )
        self._lr = _rate(lr)

    def _rate_now(self, group: _Group | None = None) -> float:
        """The rate of the next update, by default in the first group."""
        own = (group or self._groups[0]).lr
        lr = self._lr if own is None else own
        if not callable(lr):
            return lr
        value = lr(self._steps)
        if type(value) is float and 0 < value < math.inf:
            return value
        return checks.number(f"the schedule's value at step {self._steps}", value)

    def step(self, gradients: Mapping[str, Any]) -> None:
        """Update the weights in place. Gradients of other weights are ignored.

        After Ctrl-C, the update is either made and counted, or not begun.
        """
        step = self._steps + 1
        updates = []
        for number, offset in self._cohorts:
            group = self._groups[number]
            lr = self._lr if group.lr is None else group.lr
            rate = lr if type(lr) is float else self._rate_now(group)
            updates.append(self._update(group.options, rate, step + offset))
        if self._max_norm is not None:
            gradients = clipped(gradients, self._max_norm)
        self._fused.apply(gradients, updates, (setattr, self, "_steps", step))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the step count, the settings and each weight's state, as plain data."""
        state = {
            name: {slot: array.copy() for slot, array in slots.items()}
            for name, slots in self._state.items()
        }
        return {**self._settings(), "state": state}

    def _settings(self) -> dict[str, Any]:
        """All of `state_dict` that JSON can hold. A schedule is code, and stands as None."""
        groups = [
            {"params": list(group.names), "lr": _storable(group.lr), **group.options}
            for group in self._groups
        ]
        settings = {
            "kind": self._kind,
            "step": self._steps,
            "lr": _storable(self._lr),
            "groups": groups,
        }
        if self._offsets:
            settings["steps"] = {name: self._steps + by for name, by in self._offsets.items()}
        return settings

    def _record(self) -> OptimizerRecord:
        """What `TrainingModule.save` stores. It shares the state's memory."""
        return ort_record.record(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take up what `state_dict` returned, or raise and change nothing.

        Settings are restored too, as in PyTorch, except that a schedule stays in place.
        """
        commit(self._loading(state_dict))

    def _loading(self, state_dict: Mapping[str, Any]) -> list[Call]:
        """Check `state_dict`, and return the calls that take it up."""
        saved = _fields("the optimizer state", state_dict, "kind", "step", "lr", "groups", "state")
        if not isinstance(saved["kind"], str) or saved["kind"] != self._kind:
            raise InputError(
                f"the optimizer state is that of {saved['kind']}, but the optimizer is "
                f"{self._kind}. Use the same kind of optimizer."
            )
        steps, counts = saved_steps(saved)
        offsets = {name: count - steps for name, count in counts.items() if count != steps}
        cohorts, fused = self._fuse(offsets, fresh=False)
        lr = _restored_rate(self._lr, saved["lr"])
        return [
            *self._state_assignments(saved["state"]),
            (setattr, self, "_groups", self._restored_groups(saved["groups"])),
            (setattr, self, "_steps", steps),
            (setattr, self, "_lr", lr),
            (setattr, self, "_offsets", offsets),
            (setattr, self, "_cohorts", cohorts),
            (setattr, self, "_fused", fused),
        ]

    def _state_assignments(self, saved: object) -> list[Call]:
        state = _fields("the optimizer state's 'state'", saved)
        checks.same_names("the optimizer state", self._state, state)
        calls = []
        for name, slots in self._state.items():
            given = _fields(f"the state of {name!r}", state[name])
            if given.keys() != slots.keys():
                raise InputError(
                    f"the optimizer keeps {quoted(slots)} for {name!r}, but the state has "
                    f"{quoted(given)}. Build the optimizer with the options of the saved one."
                )
            for slot, array in slots.items():
                value = checks.floats(f"{slot} of {name!r}", given[slot], array.shape)
                calls.append(assignment(array, value))
        return calls

    def _restored_groups(self, saved: object) -> list[_Group]:
        advice = "Build the optimizer with the groups and options of the saved one."
        if not isinstance(saved, list | tuple) or len(saved) != len(self._groups):
            raise InputError(f"the optimizer state must have {len(self._groups)} groups. {advice}")
        groups = []
        for number, (group, entry) in enumerate(zip(self._groups, saved, strict=True)):
            given = _fields(f"group {number}", entry, "params", "lr", *group.options)
            options = checks.options({key: given[key] for key in group.options})
            names = given["params"]
            if not isinstance(names, list | tuple) or set(map(str, names)) != set(group.names):
                raise InputError(f"group {number} was saved with other weights. {advice}")
            if self._slots(options) != self._slots(group.options):
                raise InputError(f"group {number} was saved with {options}. {advice}")
            groups.append(_Group(group.names, _restored_rate(group.lr, given["lr"]), options))
        return groups


def saved_steps(saved: Mapping[str, Any]) -> tuple[int, dict[str, int]]:
    """A saved state's count of updates, and that of each weight which has its own."""
    own = _fields("the optimizer state's 'steps'", saved.get("steps", {}))
    counts = {name: _step(f"the step of {name!r}", count) for name, count in own.items()}
    return _step("the optimizer's step", saved.get("step")), counts


def _step(what: str, value: object) -> int:
    step = checks.count(what, value, least=0)
    if step >= 1 << 63:
        raise InputError(f"{what} must fit in 64 bits, but is {step}.")
    return step


def _rate(lr: Rate) -> Rate:
    return lr if callable(lr) else checks.number("lr, unless it is a schedule,", lr)


def _restored_rate(current: Rate | None, saved: Rate | None) -> Rate | None:
    """The saved rate, unless either is a schedule, which is code and so stays in place."""
    return current if saved is None or callable(current) else _rate(saved)


def _storable(lr: Rate | None) -> float | None:
    return None if callable(lr) else lr


def _fields(what: str, value: object, *keys: str) -> Mapping[str, Any]:
    advice = "Pass what state_dict() returned."
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a mapping, but is {type(value).__name__}. {advice}")
    if missing := [key for key in keys if key not in value]:
        raise InputError(f"{what} lacks {quoted(missing)}. {advice}")
    return value


def _as_groups(parameters: object) -> list[Mapping[str, Any]]:
    if isinstance(parameters, Mapping):
        return [{"params": parameters}]
    groups: list[Any] = list(parameters) if isinstance(parameters, Iterable) else [parameters]
    for group in groups:
        if not isinstance(group, Mapping) or "params" not in group:
            raise InputError(
                "parameters must be a mapping from names to arrays, or a list of groups such as "
                f"{{'params': mapping, 'lr': 0.1}}, but has {type(group).__name__} without "
                "'params'. Pass module.named_parameters()."
            )
    return groups
