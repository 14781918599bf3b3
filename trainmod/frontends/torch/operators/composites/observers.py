"""The observers of quantisation-aware training, without their Python branches on the range."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.process import replaced_here

# torchao has a copy of torch's.
_MODULES = ("torch.ao.quantization.observer", "torchao.quantization.pt2e.observer")


def _moving_average(observer: Any, x: Tensor) -> Tensor:
    is_first = observer.min_val.isposinf() & observer.max_val.isneginf()
    now = torch.aminmax(x.detach().to(observer.min_val.dtype))
    for old, new in zip((observer.min_val, observer.max_val), now, strict=True):
        old.copy_(torch.where(is_first, new, old + observer.averaging_constant * (new - old)))
    return x


def _has_range(low: Tensor, high: Tensor) -> bool:
    """In a step, the observer has just seen a tensor."""
    return low.numel() > 0 and high.numel() > 0


def _parameters(original: Callable[..., Any], observer: Any, low: Tensor, high: Tensor) -> Any:
    """Torch makes vectors of scalar results by way of Python numbers, so it is given vectors."""
    return original(observer, low.reshape(-1), high.reshape(-1))


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Put the replacements in place, for this thread."""
    with contextlib.ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, _MODULES)):
            parameters = compat.observer_parameters(module)
            for patch in (
                (module.MovingAverageMinMaxObserver, "forward", _moving_average),
                (module, "check_min_max_valid", _has_range),
                (*parameters, functools.partial(_parameters, parameters.get())),
            ):
                stack.enter_context(replaced_here(*patch))
        yield
