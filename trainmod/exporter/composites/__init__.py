"""Our own forms of operators that PyTorch composes above autograd, used while tracing.

PyTorch would pick a fused CPU kernel, whose backward is opaque, or a slow general formula.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey

from trainmod.exporter.composites import attention, recurrent

aten = torch.ops.aten

_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: attention.scaled_dot_product,
    aten.lstm.input: recurrent.lstm,
    aten.gru.input: recurrent.gru,
    aten.rnn_tanh.input: recurrent.rnn_tanh,
    aten.rnn_relu.input: recurrent.rnn_relu,
}
_KEYS = (DispatchKey.AutogradCPU, DispatchKey.CompositeImplicitAutograd)


@contextlib.contextmanager
def substituted() -> Iterator[None]:
    """Only calls made under torch's Python dispatcher see the substitutes."""
    saved = {op: dict(op.py_kernels) for op in _SUBSTITUTES}
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        for op, substitute in _SUBSTITUTES.items():
            op.py_kernels.update(dict.fromkeys(_KEYS, substitute))
            op._dispatch_cache.clear()
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for op, kernels in saved.items():
            op.py_kernels.clear()
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()
