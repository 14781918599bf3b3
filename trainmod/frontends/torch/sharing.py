"""Which of the other methods' weights an inference method's are, whatever it calls them."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.tensors import named_tensors


def assign_fqns(calls: Mapping[str, Call]) -> None:
    """Set each inference method's `fqns`. The methods that train come first in `calls`."""
    known: dict[str, Tensor] = {}
    for method, call in calls.items():
        if not call.trains:
            call.fqns = _fqns(method, named_tensors(call.model), known)
        known = call.named_tensors() | known


def _fqns(method: str, own: Mapping[str, Tensor], known: Mapping[str, Tensor]) -> dict[str, str]:
    """A known tensor keeps its name. Another shares by name only if the whole model is a copy.

    Equal values prove nothing alone: every new LayerNorm has the same weight.
    """
    names = {id(x): fqn for fqn, x in known.items()}
    fqns = {name: names[id(x)] for name, x in own.items() if id(x) in names}
    others = [name for name in own if name not in fqns]
    if not all(name in known and _is_copy(own[name], known[name]) for name in others):
        fqns |= {name: f"{method}/{name}" for name in others if name in known}
    return {name: fqn for name, fqn in fqns.items() if fqn != name}


def _is_copy(a: Tensor, b: Tensor) -> bool:
    if any(torch.nn.parameter.is_lazy(x) or x.is_meta for x in (a, b)):
        return False
    is_alike = (a.shape, a.dtype, a.requires_grad) == (b.shape, b.dtype, b.requires_grad)
    return is_alike and torch.equal(_values(a), _values(b))


def _values(x: Tensor) -> Tensor:
    """A quantised subclass has no `equal`."""
    return x if type(x) in (Tensor, torch.nn.Parameter) else x.dequantize()
