"""Adam, and AdamW as PyTorch and as ONNX Runtime define it."""

from __future__ import annotations

import math

from trainmod.errors import InputError
from trainmod.formats.optimizer_record import OptimizerRecord
from trainmod.optim import checks
from trainmod.optim.base import Optimizer, Options, Parameters, Rate
from trainmod.optim.portable import ADAM_RULE, Coefficients

# Moments that only decay would turn denormal, which is slow, so below these they become zero.
# Beside an eps of _LEAST_EPS or more that is lost in rounding; with a smaller one they are kept.
_FLOORS = 2.0**-100, 2.0**-124
_LEAST_EPS = 1e-12


class Adam(Optimizer):
    """`torch.optim.Adam`, on a mapping of arrays or a list of groups."""

    _kind = "Adam"
    _rule = ADAM_RULE
    _adam_mode = 0
    _correct_bias = True

    def __init__(
        self,
        parameters: Parameters,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
    ) -> None:
        options = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(parameters, lr, options)

    def _checked(self, options: Options) -> Options:
        betas = options["betas"]
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise InputError(f"betas must be a pair such as (0.9, 0.999), but is {betas!r}.")
        return {
            "betas": tuple(checks.number("each of betas", beta, below=1) for beta in betas),
            "eps": checks.number("eps", options["eps"]),
            "weight_decay": checks.number("weight_decay", options["weight_decay"]),
            "amsgrad": checks.flag("amsgrad", options["amsgrad"]),
        }

    def _slots(self, options: Options) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if options["amsgrad"] else 2]

    def _decay(self, lr: float, weight_decay: float) -> tuple[float, float, float]:
        """The share of a weight that joins its gradient, that is kept, and that is lost after."""
        return weight_decay, 1.0, 0.0

    def _as_ort(self, options: Options) -> OptimizerRecord | None:
        l2, _, _ = self._decay(1.0, options["weight_decay"])
        if l2 or options["amsgrad"]:
            return None
        return OptimizerRecord(
            "adamw",
            betas=options["betas"],
            eps=options["eps"],
            weight_decay=options["weight_decay"],
            adam_mode=self._adam_mode,
            correct_bias=self._correct_bias,
            first_moments={name: slots["exp_avg"] for name, slots in self._state.items()},
            second_moments={name: slots["exp_avg_sq"] for name, slots in self._state.items()},
        )

    def _coefficients(self, options: Options, lr: float, step: int) -> Coefficients:
        beta1, beta2 = options["betas"]
        eps = options["eps"]
        rate, unbias = lr, 1.0
        if self._correct_bias:
            rate, unbias = lr / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step)
            if self._adam_mode == 1:
                rate, unbias = rate / unbias, 1.0
        l2, keep, shrink = self._decay(lr, options["weight_decay"])
        floor1, floor2 = _FLOORS if eps >= _LEAST_EPS else (0.0, 0.0)
        gain1, gain2 = 1 - beta1, 1 - beta2
        return rate, l2, keep, shrink, beta1, gain1, beta2, gain2, unbias, eps, floor1, floor2


class AdamW(Adam):
    """`torch.optim.AdamW`, on a mapping of arrays or a list of groups."""

    _kind = "AdamW"

    def __init__(
        self,
        parameters: Parameters,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(
            parameters, lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad
        )

    def _decay(self, lr: float, weight_decay: float) -> tuple[float, float, float]:
        return 0.0, 1 - lr * weight_decay, 0.0


class LateDecayAdamW(AdamW):
    """ONNX Runtime's `adam_mode` 1: eps joins before the bias correction, and decay comes last."""

    _adam_mode = 1

    def _decay(self, lr: float, weight_decay: float) -> tuple[float, float, float]:
        return 0.0, 1.0, lr * weight_decay


class UncorrectedAdamW(LateDecayAdamW):
    """The same with `correct_bias` 0, which only that mode allows."""

    _correct_bias = False
