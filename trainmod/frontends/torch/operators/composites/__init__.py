"""Our own forms of operators that PyTorch composes above autograd, used while tracing.

PyTorch would pick a fused CPU kernel, whose backward is opaque, or a slow general formula.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey

from trainmod.frontends.torch.operators.composites import (
    attention,
    bags,
    ctc,
    formulas,
    grid_sample,
    masks,
    matrices,
    modules,
    pooling,
    recurrent,
    resampling,
)

aten = torch.ops.aten

_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: attention.scaled_dot_product,
    aten.lstm.input: recurrent.lstm,
    aten.gru.input: recurrent.gru,
    aten.rnn_tanh.input: recurrent.rnn_tanh,
    aten.rnn_relu.input: recurrent.rnn_relu,
    aten.grid_sampler.default: grid_sample.grid_sample,
    aten.grid_sampler_2d.default: grid_sample.grid_sample,
    aten.grid_sampler_3d.default: grid_sample.grid_sample,
    aten.embedding_bag.default: bags.embedding_bag,
    aten.embedding_bag.padding_idx: bags.embedding_bag,
    aten.ctc_loss.IntList: ctc.ctc_loss,
    aten.ctc_loss.Tensor: ctc.ctc_loss,
    **formulas.SUBSTITUTES,
    **matrices.SUBSTITUTES,
    **pooling.SUBSTITUTES,
    **resampling.SUBSTITUTES,
}
# These return NotImplemented for the calls that PyTorch's own kernel should get.
_SPECIAL_CASES: dict[Any, Callable[..., Any]] = {
    aten.index_put.default: masks.put,
    aten.index_put_.default: masks.put_in_place,
}
_KEYS = (DispatchKey.AutogradCPU, DispatchKey.CompositeImplicitAutograd)


def _or_else(op: Any, special: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = special(*args, **kwargs)
    if result is NotImplemented:
        return op._op_dk(DispatchKey.Autograd, *args, **kwargs)
    return result


@contextlib.contextmanager
def substituted() -> Iterator[None]:
    """Only calls made under torch's Python dispatcher see the substitutes."""
    substitutes = dict(_SUBSTITUTES)
    # What Transformers calls in place of `_grouped_mm` while it is traced.
    if (fallback := getattr(torch.ops.transformers, "grouped_mm_fallback", None)) is not None:
        substitutes[fallback.default] = formulas.grouped_mm
    saved = {op: dict(op.py_kernels) for op in substitutes | _SPECIAL_CASES}
    try:
        for op, substitute in substitutes.items():
            op.py_kernels.update(dict.fromkeys(_KEYS, substitute))
            op._dispatch_cache.clear()
        for op, special in _SPECIAL_CASES.items():
            op.py_kernels[DispatchKey.AutogradCPU] = functools.partial(_or_else, op, special)
            op._dispatch_cache.clear()
        with modules.patched():
            yield
    finally:
        for op, kernels in saved.items():
            op.py_kernels.clear()
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()
