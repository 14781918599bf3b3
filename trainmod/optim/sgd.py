"""Stochastic gradient descent."""

from __future__ import annotations

from trainmod.errors import InputError
from trainmod.formats.optimizer_record import OptimizerRecord
from trainmod.optim import checks
from trainmod.optim.base import Optimizer, Options, Parameters, Rate
from trainmod.optim.portable import SGD_RULE, Coefficients

# A velocity that only decays would turn denormal, which is slow, so below this it becomes zero.
_FLOOR = 2.0**-100


class SGD(Optimizer):
    """`torch.optim.SGD`, on a mapping of arrays or a list of groups."""

    _kind = "SGD"
    _rule = SGD_RULE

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

    def _checked(self, options: Options) -> Options:
        checked = {
            "momentum": checks.number("momentum", options["momentum"]),
            "nesterov": checks.flag("nesterov", options["nesterov"]),
            "weight_decay": checks.number("weight_decay", options["weight_decay"]),
        }
        if checked["nesterov"] and not checked["momentum"]:
            raise InputError("nesterov needs a momentum above 0. Pass momentum=0.9, for example.")
        return checked

    def _slots(self, options: Options) -> tuple[str, ...]:
        return ("momentum_buffer",) if options["momentum"] else ()

    def _as_ort(self, options: Options) -> OptimizerRecord | None:
        return None if options["momentum"] or options["weight_decay"] else OptimizerRecord("sgd")

    def _coefficients(self, options: Options, lr: float, step: int) -> Coefficients:
        return lr, options["weight_decay"], options["momentum"], float(options["nesterov"]), _FLOOR
