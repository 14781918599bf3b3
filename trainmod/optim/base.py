"""What every optimizer shares: groups, the learning rate, the step count and the saved state."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeAlias

import numpy as np

from trainmod.arrays import aligned_zeros
from trainmod.errors import InputError
from trainmod.formats.optimizer_record import OptimizerRecord
from trainmod.optim import checks
from trainmod.optim.fused import FusedUpdate
from trainmod.optim.gradients import clipped
from trainmod.optim.portable import Coefficients, Floats
from trainmod.optim.schedules import Schedule
from trainmod.signature import quoted

Rate: TypeAlias = float | Schedule
Options: TypeAlias = dict[str, Any]
Parameters: TypeAlias = Mapping[str, Any] | Iterable[Mapping[str, Any]]


@dataclass
class _Group:
    names: list[str]
    lr: Rate | None  # None follows the optimizer's.
    options: Options


class Optimizer(ABC):
    """A subclass checks its options, names its state, and turns a step into coefficients."""

    _kind: ClassVar[str]
    _rule: ClassVar[int]

    @abstractmethod
    def _checked(self, options: Options) -> Options: ...

    @abstractmethod
    def _slots(self, options: Options) -> tuple[str, ...]: ...

    @abstractmethod
    def _coefficients(self, options: Options, lr: float, step: int) -> Coefficients:
        """For the update that is the `step`th, counting from one."""

    @abstractmethod
    def _as_ort(self, options: Options) -> OptimizerRecord | None:
        """These options and the state as ONNX Runtime holds them, if it can."""

    def __init__(self, parameters: Parameters, lr: Rate, defaults: Options) -> None:
        # An optimizer_model.onnx may clip the gradients itself.
        self._max_norm: float | None = None
        self._lr = _rate(lr)
        self._steps = 0
        self._weights: dict[str, Floats] = {}
        self._state: dict[str, dict[str, Floats]] = {}
        self._groups: list[_Group] = []
        defaults = self._checked(defaults)
        for group in _as_groups(parameters):
            self._add_group(group, defaults)
        if not self._weights:
            raise InputError("the optimizer was given no weights. Pass module.named_parameters().")
        _refuse_overlaps(self._weights)
        self._bind()

    def _add_group(self, group: Mapping[str, Any], defaults: Options) -> None:
        known = ("params", "lr", *defaults)
        if unknown := [key for key in group if key not in known]:
            raise InputError(
                f"a group of {self._kind} takes {', '.join(known)}, but has {quoted(unknown)}."
            )
        options = self._checked({key: group.get(key, value) for key, value in defaults.items()})
        weights = checks.named("parameters", group["params"])
        for name, weight in weights.items():
            if name in self._weights:
                raise InputError(f"weight {name!r} is in two groups. Put it in one.")
            _check_weight(name, weight)
            self._weights[name] = weight
            self._state[name] = {
                slot: aligned_zeros(weight.shape, np.float32) for slot in self._slots(options)
            }
        lr = _rate(group["lr"]) if "lr" in group else None
        self._groups.append(_Group(list(weights), lr, options))

    def _bind(self, *, fresh: bool = True) -> None:
        rows = [
            (name, number, (self._weights[name], *self._state[name].values()))
            for number, group in enumerate(self._groups)
            for name in group.names
        ]
        self._update = FusedUpdate(self._rule, rows, len(self._groups), fresh=fresh)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_update"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind(fresh=False)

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
        """Update the weights in place. Gradients of other weights are ignored."""
        step = self._steps + 1
        coefficients = []
        for group in self._groups:
            coefficients.append(self._coefficients(group.options, self._rate_now(group), step))
        if self._max_norm is not None:
            gradients = clipped(gradients, self._max_norm)
        self._update.apply(gradients, coefficients)
        self._steps = step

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
        return {
            "kind": self._kind,
            "step": self._steps,
            "lr": _storable(self._lr),
            "groups": groups,
        }

    def _record(self) -> OptimizerRecord:
        """What `TrainingModule.save` stores. It shares the state's memory."""
        options, lr = self._groups[0].options, self._rate_now()
        alike = all((g.options, self._rate_now(g)) == (options, lr) for g in self._groups)
        record = self._as_ort(options) if alike else None
        if record is None:
            came = options if alike else "groups that differ"
            raise InputError(
                "ONNX Runtime's artifacts can hold plain SGD, or AdamW without amsgrad, with one "
                f"setting for all weights, but this is {self._kind} with {came}. Save without "
                "optimizer=, and keep its state with trainmod.save_checkpoint."
            )
        return replace(record, step=self._steps, lr=lr, max_norm=self._max_norm)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take up what `state_dict` returned, or raise and change nothing.

        Settings are restored too, as in PyTorch, except that a schedule stays in place.
        """
        saved = _fields("the optimizer state", state_dict, "kind", "step", "lr", "groups", "state")
        if not isinstance(saved["kind"], str) or saved["kind"] != self._kind:
            raise InputError(
                f"the optimizer state is that of {saved['kind']}, but the optimizer is "
                f"{self._kind}. Use the same kind of optimizer."
            )
        steps = checks.count("the optimizer's step", saved["step"], least=0)
        if steps >= 1 << 63:
            raise InputError(f"the optimizer's step must fit in 64 bits, but is {steps}.")
        lr = self._lr if saved["lr"] is None or callable(self._lr) else _rate(saved["lr"])
        arrays = self._restored_state(saved["state"])
        self._groups = self._restored_groups(saved["groups"])
        self._steps, self._lr = steps, lr
        for target, source in arrays:
            np.copyto(target, source)
        self._bind(fresh=False)

    def _restored_state(self, saved: object) -> list[tuple[Floats, Floats]]:
        state = _fields("the optimizer state's 'state'", saved)
        checks.same_names("the optimizer state", self._state, state)
        arrays = []
        for name, slots in self._state.items():
            given = _fields(f"the state of {name!r}", state[name])
            if given.keys() != slots.keys():
                raise InputError(
                    f"the optimizer keeps {quoted(slots)} for {name!r}, but the state has "
                    f"{quoted(given)}. Build the optimizer with the options of the saved one."
                )
            for slot, array in slots.items():
                value = checks.floats(f"{slot} of {name!r}", given[slot], array.shape)
                arrays.append((array, value))
        return arrays

    def _restored_groups(self, saved: object) -> list[_Group]:
        advice = "Build the optimizer with the groups and options of the saved one."
        if not isinstance(saved, list | tuple) or len(saved) != len(self._groups):
            raise InputError(f"the optimizer state must have {len(self._groups)} groups. {advice}")
        groups = []
        for number, (group, entry) in enumerate(zip(self._groups, saved, strict=True)):
            given = _fields(f"group {number}", entry, "params", "lr", *group.options)
            options = self._checked({key: given[key] for key in group.options})
            names = given["params"]
            if not isinstance(names, list | tuple) or set(map(str, names)) != set(group.names):
                raise InputError(f"group {number} was saved with other weights. {advice}")
            if self._slots(options) != self._slots(group.options):
                raise InputError(f"group {number} was saved with {options}. {advice}")
            lr = group.lr if given["lr"] is None or callable(group.lr) else _rate(given["lr"])
            groups.append(_Group(group.names, lr, options))
        return groups


def _rate(lr: Rate) -> Rate:
    return lr if callable(lr) else checks.number("lr, unless it is a schedule,", lr)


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


def _check_weight(name: object, weight: object) -> None:
    if not isinstance(name, str):
        raise InputError(f"a weight's name must be a string, but is {name!r}.")
    if not isinstance(weight, np.ndarray):
        came = type(weight).__name__
    elif weight.dtype != np.float32:
        came = str(weight.dtype)
    elif not weight.flags.writeable:
        came = "read-only"
    else:
        return
    raise InputError(
        f"weight {name!r} is updated in place, so it must be a writable float32 NumPy array, but "
        f"is {came}. Pass module.named_parameters()."
    )


def _refuse_overlaps(weights: Mapping[str, Floats]) -> None:
    by_address = sorted(
        (name for name in weights if weights[name].size), key=lambda n: weights[n].ctypes.data
    )
    for first, second in itertools.pairwise(by_address):
        if np.shares_memory(weights[first], weights[second]):
            raise InputError(
                f"weights {first!r} and {second!r} share memory, and would be updated twice. "
                "Pass a tied weight under one name."
            )
