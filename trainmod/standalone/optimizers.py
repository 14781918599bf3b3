"""The user's optimizer, checked to be one whose update a graph can hold."""

from __future__ import annotations

import warnings
from abc import ABC
from collections.abc import Callable, Mapping
from typing import Any

from trainmod.arrays import Array
from trainmod.errors import ExportError, InputError, quoted
from trainmod.optim import SGD, Adam, AdamW
from trainmod.optim.base import Optimizer

Factory = Callable[[dict[str, Array]], Any]

_REMEDY = "Pass one such as `lambda weights: trainmod.optim.AdamW(weights, lr=1e-3)`."


def check_factory(factory: object) -> None:
    if not callable(factory):
        raise InputError(
            "optimizer must be a function from the trained weights to one of trainmod.optim's "
            f"optimizers, but is a {type(factory).__name__}. {_REMEDY}"
        )


def build(factory: Factory, weights: Mapping[str, Array]) -> Optimizer:
    """Call `factory` on copies of the trained weights, and check what it returns."""
    if getattr(factory, "__module__", "").startswith("torch."):
        raise InputError(f"optimizer is PyTorch's, whose update cannot be exported. {_REMEDY}")
    optimizer = factory({fqn: array.copy() for fqn, array in weights.items()})
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            "optimizer must return one of trainmod.optim's optimizers, but returned a "
            f"{type(optimizer).__name__}. {_REMEDY}"
        )
    _check_update_is_known(optimizer)
    for fqn, weight in optimizer._weights.items():
        if fqn not in weights or weight.shape != weights[fqn].shape:
            raise InputError(
                f"the optimizer's weight {fqn!r} is not one of the model's. Build it from the "
                "mapping that the function is called with, under the same names."
            )
    _check_rates(optimizer)
    if optimizer._settings().get("steps"):
        raise ExportError(
            "some of the optimizer's weights have step counts of their own, but a state has one "
            "for all. Pass a new optimizer."
        )
    return optimizer


def _check_update_is_known(optimizer: Optimizer) -> None:
    """Refuse all but our three, and their subclasses that only choose options or add methods."""
    lineage = type(optimizer).__mro__
    known = next((kind for kind in lineage if kind in (SGD, Adam, AdamW)), None)
    problem = "is none of them"
    if known is not None:
        own = {name for kind in lineage if kind not in known.__mro__ for name in vars(kind)}
        names = sorted((own | vars(optimizer).keys()) - vars(ABC).keys())
        replaced = [name for name in names if not name.startswith("__") and hasattr(known, name)]
        if not replaced:
            return
        problem = f"replaces {quoted(replaced)} of {known.__name__}"
    raise ExportError(
        f"only the updates of SGD, Adam and AdamW can be written into a model, and "
        f"{type(optimizer).__name__} {problem}. Use one of those, or train in Python."
    )


def _check_rates(optimizer: Optimizer) -> None:
    for number, group in enumerate(optimizer._groups):
        if callable(group.lr):
            raise ExportError(
                f"the lr of group {number} is a schedule, which is Python code. Give the group a "
                "number, or leave 'lr' out of it and have the app pass each step's trainmod_lr."
            )
    if all(group.lr is not None for group in optimizer._groups):
        warnings.warn(
            "trainmod_lr will do nothing, as every group of the optimizer has its own lr. Leave "
            "'lr' out of the groups that should follow it.",
            stacklevel=6,
        )
