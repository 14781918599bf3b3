"""Checks of the arguments that the optimizers, the schedules and the training loop take."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainmod.arrays import as_array
from trainmod.errors import InputError, quoted
from trainmod.module.training_module import TrainingModule
from trainmod.optim.blockwise import Floats


def number(name: str, value: object, *, below: float = math.inf, positive: bool = False) -> float:
    """`value` as a float in [0, below)."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        result = float(value)
        if 0 <= result < below and (result > 0 or not positive):
            return abs(result)  # -0.0 becomes 0.0
    least = "above 0" if positive else "of at least 0"
    bound = "" if below == math.inf else f" and below {below:g}"
    raise InputError(f"{name} must be a finite number {least}{bound}, but is {value!r}.")


def count(name: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and value >= least:
        return int(value)
    raise InputError(f"{name} must be a whole number of at least {least}, but is {value!r}.")


def flag(name: str, value: object) -> bool:
    if isinstance(value, int | np.bool_) and value in (0, 1):
        return bool(value)
    raise InputError(f"{name} must be True or False, but is {value!r}.")


def options(given: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's options. One that is not named here is a number."""
    special: dict[str, Any] = {"betas": _betas, "amsgrad": flag, "nesterov": flag}
    return {name: special.get(name, number)(name, value) for name, value in given.items()}


def _betas(name: str, value: object) -> tuple[float, ...]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InputError(f"{name} must be a pair such as (0.9, 0.999), but is {value!r}.")
    return tuple(number(f"each of {name}", beta, below=1) for beta in value)


def named(what: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(
            f"{what} must be a mapping from names to arrays, but came as {type(value).__name__}. "
            f"Pass module.named_{what}()."
        )
    return value


def floats(what: str, value: object, shape: tuple[int, ...] | None = None) -> Floats:
    """`value` as C-ordered float32, copied only if it must be."""
    array = as_array(value, what)
    if shape is not None and array.shape != shape:
        raise InputError(f"{what} must have shape {shape}, but has shape {array.shape}.")
    return np.require(array, np.float32, ("C", "A"))


def same_names(what: str, expected: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if expected.keys() != given.keys():
        raise InputError(
            f"{what} must have the same names as the weights. "
            f"Missing: {quoted(name for name in expected if name not in given)}. "
            f"Unexpected: {quoted(name for name in given if name not in expected)}."
        )


def module(value: object) -> None:
    if not isinstance(value, TrainingModule):
        raise InputError(
            f"module must be what trainmod.load() returned, but is a {type(value).__name__}."
        )


def live_weight(name: object, weight: object) -> None:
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


def no_overlaps(weights: Mapping[str, Floats]) -> None:
    addresses = {name: weight.ctypes.data for name, weight in weights.items() if weight.size}
    by_address = sorted(addresses, key=addresses.__getitem__)
    for first, second in itertools.pairwise(by_address):
        if np.shares_memory(weights[first], weights[second]):
            raise InputError(
                f"weights {first!r} and {second!r} share memory, and would be updated twice. "
                "Pass a tied weight under one name."
            )
