"""The front end's part in holding frozen matrices in few bits, and in checking what is held."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from trainmod.errors import ExportError, InputError, quoted
from trainmod.frontends.torch.calling import Call
from trainmod.frontends.torch.torchao_weights import TorchaoWeights
from trainmod.frontends.torch.weights import Weights
from trainmod.ir.traced import TracedProgram
from trainmod.passes.narrow import MODES, FrozenWeight, Held, narrow

# A rounded weight may differ by this share of its norm, or anywhere by half of one of 127 steps.
_FURTHEST = 0.2
_HALF_A_STEP = 1 / 250


class Quantiser:
    """One export's stored matrices. `mode` is its `quantize`.

    The model must be traced and verified within `unpacked()`.
    """

    def __init__(self, mode: object, model: object) -> None:
        if mode is not None and not (isinstance(mode, str) and mode in MODES):
            raise InputError(f"quantize must be None or one of {quoted(MODES)}, but is {mode!r}.")
        self._mode = mode
        self._torchao = TorchaoWeights(model)
        self.unpacked = self._torchao.unpacked
        self._rounded: dict[str, Held] = {}
        self.rounds_activations = False
        self.warnings: list[str] = []

    def narrowed(self, traced: TracedProgram, weights: Weights) -> TracedProgram:
        """`traced`, with stored matrices in place of its large frozen ones."""
        frozen = {name: self._described(name, weights.tensors[name]) for name in traced.frozen}
        pairs = [(m.graphs.training, m.graphs.evaluation) for m in traced.methods.values()]
        result = narrow([graph for pair in pairs for graph in pair], frozen, self._mode)
        self._rounded = {name: result.held[name] for name in result.rounded}
        self.rounds_activations = any(held.matrix.rotated for held in result.held.values())
        if self._mode is not None and not self._rounded:
            self.warnings.append(
                f"quantize={self._mode!r} changed nothing: the model has no large frozen matrix "
                "or table that is not quantised already. Freeze its base with "
                "requires_grad_(False), or leave quantize= out."
            )
        graphs, methods = iter(result.graphs), {}
        for name, method in traced.methods.items():
            joint = dataclasses.replace(
                method.graphs, training=next(graphs), evaluation=next(graphs)
            )
            methods[name] = dataclasses.replace(method, graphs=joint)
        stored_bytes = {name: held.matrix.nbytes for name, held in result.held.items()}
        return dataclasses.replace(traced, methods=methods, stored_bytes=stored_bytes)

    def _described(self, name: str, x: Tensor) -> FrozenWeight:
        encoding = self._torchao.encodings.get(id(x))
        if encoding is None and self._mode is None and id(x) in self._torchao.encodings:
            self.warnings.append(
                f"{name!r} is stored as floats, as its kind of torchao tensor is not known. Pass "
                "quantize= to make it small again."
            )
        return FrozenWeight(
            is_parameter=isinstance(x, torch.nn.Parameter),
            is_half=x.dtype in (torch.float16, torch.bfloat16),
            encoding=encoding,
        )

    def stored(self, call: Call) -> dict[str, Callable[[], Tensor]]:
        """What makes each rounded weight's values, by the name that this model has for it.

        Verification takes them for the model's own, so they are first checked to be near those.
        """
        own_names = {fqn: name for name, fqn in call.fqns.items()}
        makers: dict[str, Callable[[], Tensor]] = {}
        for fqn, tensor in call.named_tensors().items():
            if fqn in self._rounded:
                make = makers[own_names.get(fqn, fqn)] = functools.partial(
                    _values, self._rounded[fqn]
                )
                _check_near(fqn, make(), tensor.detach().cpu())
        return makers


def _values(held: Held) -> Tensor:
    return torch.from_numpy(held.array())


def _check_near(name: str, rounded: Tensor, original: Tensor) -> None:
    peak = max(-float(original.min()), float(original.max())) or 1.0
    error = rounded.sub_(original).div_(peak).abs_()
    is_near = error.norm() <= _FURTHEST * (original / peak).float().norm()
    if not (is_near or error.max() <= _HALF_A_STEP):
        raise ExportError(
            f"{name!r} is far from its own values once it is rounded, so nothing was written. "
            "Export with another quantize=, or without it."
        )
