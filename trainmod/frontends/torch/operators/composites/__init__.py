"""Our own forms of operators that PyTorch composes above autograd, used while tracing.

PyTorch would pick a fused CPU kernel, whose backward is opaque, or a slow general formula.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from trainmod.frontends.torch import compat
from trainmod.frontends.torch.compat import OpOverload
from trainmod.frontends.torch.operators.composites import (
    attention,
    bags,
    ctc,
    formulas,
    grid_sample,
    keras_layers,
    masks,
    matrices,
    modules,
    observers,
    packed,
    pooling,
    recurrent,
    resampling,
)

_SUBSTITUTES = compat.by_overload(
    {
        "scaled_dot_product_attention.default": attention.scaled_dot_product,
        "grid_sampler.default": grid_sample.grid_sample,
        "grid_sampler_2d.default": grid_sample.grid_sample,
        "grid_sampler_3d.default": grid_sample.grid_sample,
        "embedding_bag.default": bags.embedding_bag,
        "embedding_bag.padding_idx": bags.embedding_bag,
        "masked_select.default": masks.select,
        "ctc_loss.IntList": ctc.ctc_loss,
        "ctc_loss.Tensor": ctc.ctc_loss,
    }
)
_SUBSTITUTES |= formulas.SUBSTITUTES | matrices.SUBSTITUTES | recurrent.SUBSTITUTES
_SUBSTITUTES |= pooling.SUBSTITUTES | resampling.SUBSTITUTES | packed.SUBSTITUTES
# These return NotImplemented for the calls that PyTorch's own kernel should get.
SPECIAL_CASES = compat.by_overload({"index_put": masks.put, "index_put_": masks.put_in_place})


def substitutes() -> dict[OpOverload, Callable[..., Any]]:
    """Each substitute by its operator, with those of the libraries that have been imported."""
    # What Transformers calls in place of `_grouped_mm` while it is traced.
    fallback = compat.find_overload("grouped_mm_fallback", namespace="transformers")
    return _SUBSTITUTES if fallback is None else _SUBSTITUTES | {fallback: formulas.grouped_mm}


@contextlib.contextmanager
def substituted() -> Iterator[None]:
    """Put the substitutes and special cases in place, for the calls on fake tensors."""
    with contextlib.ExitStack() as stack:
        for op, substitute in substitutes().items():
            stack.enter_context(compat.kernel_replaced(op, substitute, below_autograd=True))
        for op, special in SPECIAL_CASES.items():
            kernel = functools.partial(_special_or_original, op, special)
            stack.enter_context(compat.kernel_replaced(op, kernel, below_autograd=False))
        stack.enter_context(modules.patched())
        stack.enter_context(keras_layers.patched())
        stack.enter_context(observers.patched())
        yield


def _special_or_original(
    op: OpOverload, special: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    result = special(*args, **kwargs)
    if result is NotImplemented:
        return compat.call_original_kernel(op, *args, **kwargs)
    return result
