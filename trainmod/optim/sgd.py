"""Stochastic gradient descent."""

from __future__ import annotations

from typing import NamedTuple

from trainmod.errors import InputError
from trainmod.optim.base import Optimizer, Options, Parameters, Rate
from trainmod.optim.blockwise import Floats
from trainmod.optim.fused import SGD_RULE

# A velocity that only decays would turn denormal, which is slow, so below this it becomes zero.
_FLOOR = 2.0**-100


class SgdUpdate(NamedTuple):
    """One step of SGD. updates.h has the same fields, and the same operations."""

    rate: float
    l2: float
    momentum: float
    nesterov: float
    floor: float

    def apply(self, g: Floats, w: Floats, velocity: Floats | None = None) -> None:
        if self.l2:
            g = g + self.l2 * w
        if velocity is not None:
            velocity[...] = self.momentum * velocity + g
            velocity[abs(velocity) < self.floor] = 0
            g = g + self.momentum * velocity if self.nesterov else velocity
        w -= self.rate * g


class SGD(Optimizer):
    """`torch.optim.SGD`, on a mapping of arrays or a list of groups."""

    _kind = "SGD"
    _kernel_rule = SGD_RULE

    def __init__(
        self,
        parameters: Parameters,
        lr: Rate = 1e-3,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        options = {"momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
        super().__init__(parameters, lr, options)

    def _slots(self, options: Options) -> tuple[str, ...]:
        if options["momentum"]:
            return ("momentum_buffer",)
        if options["nesterov"]:
            raise InputError("nesterov needs a momentum above 0. Pass momentum=0.9, for example.")
        return ()

    def _update(self, options: Options, lr: float, step: int) -> SgdUpdate:
        nesterov = 1.0 if options["nesterov"] else 0.0
        return SgdUpdate(lr, options["weight_decay"], options["momentum"], nesterov, _FLOOR)
