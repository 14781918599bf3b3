"""Intercepting the calls that would make a plain number of a dynamic size."""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import SymBool, SymFloat, SymInt
from torch.overrides import TorchFunctionMode

from trainmod.frontends.torch import compat, process
from trainmod.frontends.torch.branches import numbers
from trainmod.frontends.torch.compat import FakeTensor, tree_map_only
from trainmod.frontends.torch.sizes import sized_forms, sized_views


@contextlib.contextmanager
def keeping_sizes(has_counts: bool) -> Iterator[None]:
    plain_len, plain_sqrt, plain_attention = len, math.sqrt, F.scaled_dot_product_attention

    def size_len(x: Any) -> Any:
        return x.shape[0] if type(x) is FakeTensor and x.ndim else plain_len(x)

    def size_sqrt(x: Any) -> Any:
        return torch.sym_sqrt(x) if isinstance(x, SymInt | SymFloat) else plain_sqrt(x)

    def attention(*args: Any, **kwargs: Any) -> Any:
        # Its parser rejects `is_causal=n > 1` before any mode sees the call.
        args, kwargs = tree_map_only(SymBool, _answered, (args, kwargs))
        return plain_attention(*args, **kwargs)

    with (
        process.replaced_here(builtins, "len", size_len),
        process.replaced_here(builtins, "min", _extreme(min, torch.sym_min, has_counts)),
        process.replaced_here(builtins, "max", _extreme(max, torch.sym_max, has_counts)),
        process.replaced_here(F, "scaled_dot_product_attention", attention),
        process.replaced_here(math, "sqrt", size_sqrt),
        # Else the gradient of a write to a view is found by strides, which hold at one size only.
        compat.views_replayed(),
        # Filling the cache of fake results costs more than it saves when sizes are formulas.
        compat.no_fake_cache(),
        _SizedCalls(),
    ):
        yield


def _extreme(
    plain: Callable[..., Any], symbolic: Callable[..., Any], has_counts: bool
) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        kinds = set(map(type, args))
        is_of_sizes = SymInt in kinds and kinds <= {int, SymInt}
        if is_of_sizes and len(args) > 1 and not kwargs:
            return functools.reduce(symbolic, args)
        if has_counts and len(args) > 1 and not kwargs:
            chosen = numbers.extreme(args, largest=symbolic is torch.sym_max)
            if chosen is not None:
                return chosen
        return plain(*args, **kwargs)

    return extreme


class _SizedCalls(TorchFunctionMode):
    """Sees a call before its arguments are parsed, which is where a size would be fixed."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        has_comparison = SymBool in map(type, (*args, *kwargs.values()))
        if has_comparison and not getattr(func, "__name__", "").startswith("sym_"):
            args, kwargs = tree_map_only(SymBool, _answered, (args, kwargs))
        form = sized_forms.FORMS.get(func)
        if form is not None and sized_views.is_dynamic((args, kwargs)):
            result = form(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)


def _answered(question: Any) -> bool:
    return bool(compat.symbol_table(question).branch(question))
