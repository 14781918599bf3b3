"""Weights that torchao has quantised, as plain tensors with their codes and scales beside them.

This reads the attributes of torchao's tensors, and does not import it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainmod.errors import ExportError
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.tensors import to_array
from trainmod.passes.narrow import matrix_shape, recovery
from trainmod.passes.narrow.layout import Encoding

# The attributes by which a weight says that a product changes its other operand.
_OF_ACTIVATIONS = (
    "act_quant_kwargs",
    "act_pre_scale",
    "act_mapping_type",
    "activation_quantization",
)
# The rows of the identity matrix that are multiplied at a time.
_PROBES = 256


class TorchaoWeights:
    """The frozen torchao tensors of a model, or of a dict of models."""

    def __init__(self, model: Any) -> None:
        models = model.values() if isinstance(model, Mapping) else [model]
        found = [
            (table, name, f"{path}.{name}".lstrip("."), x)
            for root in models
            if isinstance(root, nn.Module)
            for path, module in root.named_modules()
            for table in (compat.parameter_table(module), compat.buffer_table(module))
            for name, x in table.items()
            if type(x).__module__.startswith("torchao.") and not x.requires_grad
        ]
        self._places = [(table, name, x) for table, name, _, x in found]
        self._plain: dict[int, Tensor] = {}
        # By a plain tensor's id, or None if it is of a kind whose codes cannot be read.
        self.encodings: dict[int, Encoding | None] = {}
        for _, _, fqn, x in found:
            if id(x) not in self._plain:
                values, encoding = _unpack(fqn, x)
                plain = nn.Parameter(values, False) if isinstance(x, nn.Parameter) else values
                self._plain[id(x)], self.encodings[id(plain)] = plain, encoding

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[None]:
        """Have the model hold the plain tensors."""
        try:
            for table, name, x in self._places:
                table[name] = self._plain[id(x)]
            yield
        finally:
            for table, name, x in self._places:
                table[name] = x


@torch.inference_mode(False)
@torch.no_grad()
def _unpack(fqn: str, x: Any) -> tuple[Tensor, Encoding | None]:
    """The values of `x` as torchao computes them, and its encoding if the kind is a known one."""
    if any(getattr(x, name, None) is not None for name in _OF_ACTIVATIONS):
        raise ExportError(
            f"{fqn!r} is quantised by torchao together with its layer's activations, which passes "
            "no gradient. Use a weight-only configuration, or export the float model with "
            "quantize='int8-dynamic'."
        )
    parts: tuple[Tensor, Tensor, Tensor] | None
    if hasattr(x, "nf4"):
        values, parts = x.get_original_weight(), _normal_floats(x)
    elif hasattr(x, "scale_and_zero") and x.ndim == 2:
        values = _by_products(x)
        scales, zeros = (_spread(part.T, x) for part in x.scale_and_zero.unbind(-1))
        parts = ((values - zeros) / scales).nan_to_num(0).round(), scales, zeros
    else:
        try:
            values = x.dequantize()
        except (RuntimeError, TypeError) as error:
            raise ExportError(
                f"{fqn!r} is a {type(x).__name__}, whose values cannot be read: {error}. Export "
                "the float model with quantize= instead."
            ) from error
        parts = _affine(x)
    if parts is None or x.ndim < 2:
        return values, None
    arrays = [to_array(part).reshape(matrix_shape(x.shape)) for part in parts]
    return values, recovery.encode(*arrays, is_packed=True)


def _normal_floats(x: Any) -> tuple[Tensor, Tensor, Tensor]:
    codes = torch.stack([x.quantized_data >> 4, x.quantized_data & 15], -1)
    scales = x.dequantize_scalers(x.quantized_scalers, x.quantization_factor, x.scaler_block_size)
    scales = scales.repeat_interleave(x.block_size)
    return x.nf4[codes.int()], scales, torch.zeros_like(scales)


def _affine(x: Any) -> tuple[Tensor, Tensor, Tensor] | None:
    codes = getattr(x, "qdata", None)
    if codes is None or codes.shape != x.shape or codes.is_floating_point():
        return None
    scales, zeros = _spread(x.scale, x), getattr(x, "zero_point", None)
    return codes, scales, scales * (0 if zeros is None else -_spread(zeros, x))


def _spread(per_block: Tensor, x: Any) -> Tensor:
    """A number for each block of `x`, as one for each entry."""
    counts = [size // block for size, block in zip(x.shape, x.block_size, strict=True)]
    spread = per_block.float().reshape(counts)
    for axis, block in enumerate(x.block_size):
        spread = spread.repeat_interleave(block, axis)
    return spread


def _by_products(x: Tensor) -> Tensor:
    """The values of a weight whose layout only its kernel knows."""
    identity = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    columns = [nn.functional.linear(rows, x) for rows in identity.split(_PROBES)]
    return torch.cat(columns).T.contiguous()
