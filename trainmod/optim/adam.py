"""Adam, and AdamW as PyTorch and as ONNX Runtime define it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from trainmod.optim.base import Optimizer, Options, Parameters, Rate
from trainmod.optim.blockwise import Floats
from trainmod.optim.fused import ADAM_RULE

# Moments that only decay would turn denormal, which is slow, so below these they become zero.
# Beside an eps of _LEAST_EPS or more that is lost in rounding; with a smaller one they are kept.
_FLOORS = 2.0**-100, 2.0**-124
_LEAST_EPS = 1e-12


class AdamUpdate(NamedTuple):
    """One step of any kind of Adam. updates.h has the same fields, and the same operations."""

    rate: float
    # The share of a weight that joins its gradient, that is kept, and that is lost afterwards.
    l2: float
    keep: float
    shrink: float
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    unbias: float
    eps: float
    floor1: float
    floor2: float

    def apply(self, g: Floats, w: Floats, m: Floats, v: Floats, peak: Floats | None = None) -> None:
        if self.l2:
            g = g + self.l2 * w
        m[...] = self.beta1 * m + self.gain1 * g
        v[...] = self.beta2 * v + self.gain2 * (g * g)
        m[abs(m) < self.floor1] = 0
        v[abs(v) < self.floor2] = 0
        if peak is not None:
            peak[...] = np.maximum(peak, v)
            v = peak
        w[...] = self.keep * w - self.rate * (m / (self.unbias * np.sqrt(v) + self.eps))
        if self.shrink:
            w -= self.shrink * w


class Adam(Optimizer):
    """`torch.optim.Adam`, on a mapping of arrays or a list of groups."""

    _kind = "Adam"
    _kernel_rule = ADAM_RULE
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

    def _slots(self, options: Options) -> tuple[str, ...]:
        moments = ("exp_avg", "exp_avg_sq")
        return (*moments, "max_exp_avg_sq") if options["amsgrad"] else moments

    def _update(self, options: Options, lr: float, step: int) -> AdamUpdate:
        beta1, beta2 = options["betas"]
        eps = options["eps"]
        rate, unbias = lr, 1.0
        if self._correct_bias:
            rate = lr / (1 - beta1**step)
            unbias = 1 / math.sqrt(1 - beta2**step)
        if self._adam_mode == 1:
            rate, unbias = rate / unbias, 1.0
        l2, keep, shrink = self._decay(lr, options["weight_decay"])
        gain1, gain2 = 1 - beta1, 1 - beta2
        floor1, floor2 = _FLOORS if eps >= _LEAST_EPS else (0.0, 0.0)
        fields = rate, l2, keep, shrink, beta1, gain1, beta2, gain2, unbias, eps, floor1, floor2
        # Its own constructor is Python code, which would slow a small model's step.
        return tuple.__new__(AdamUpdate, fields)

    def _decay(self, lr: float, weight_decay: float) -> tuple[float, float, float]:
        """The update's `l2`, `keep` and `shrink`."""
        return weight_decay, 1.0, 0.0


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
