"""Telling a graph's weights from its other constants, which ONNX does not do."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import numpy as np
import onnx

from trainmod.arrays import Array
from trainmod.frontends.onnx import dtypes, names
from trainmod.frontends.onnx.uses import Use, Uses

# A constant that ends up in a shape or an axis has no more entries than this.
_MOST_NUMBERS = 8
# Larger entries only mask scores out.
_LARGEST_WEIGHT = 1e8


def find_weights(
    constants: Mapping[str, Array], initializers: Collection[str], uses: Uses, *, by_torch: bool
) -> set[str]:
    """The constants that are parameters.

    `by_torch` says that PyTorch wrote the file. It keeps its weights' names, and never makes a
    Constant node of one.
    """
    floats = {name: x for name, x in constants.items() if dtypes.is_float(x) and x.size}
    has_initializers = any(x.ndim and name in initializers for name, x in floats.items())

    def is_weight(name: str, array: Array) -> bool:
        is_setting = all(
            use.parameter in (*use.roles.settings, *use.roles.numbers) for use in uses.of[name]
        )
        is_fixed = name in uses.fixed and not uses.is_layer_weight(name)
        if is_fixed or (name in uses.numeric and array.size <= _MOST_NUMBERS):
            return False
        if not np.abs(array.astype(np.float32, copy=False)).max() < _LARGEST_WEIGHT:
            return False
        is_named = name in initializers and not names.is_generated(name)
        if by_torch and (is_named or name not in initializers):
            return is_named
        if by_torch and _stands_for_no_weight(array, uses.of[name]):
            return False
        if uses.is_layer_weight(name) or (array.ndim and uses.product_biased_by(name)):
            return True
        if (is_setting and uses.of[name]) or (has_initializers and name not in initializers):
            return False
        return array.size > 1 or (array.ndim > 0 and is_named)

    return {name for name, array in floats.items() if is_weight(name, array)}


def _stands_for_no_weight(array: Array, uses: list[Use]) -> bool:
    """PyTorch gives an InstanceNormalization that has no weights ones and zeros."""
    is_instance_norm = any(use.node.op == "InstanceNormalization" for use in uses)
    return is_instance_norm and len(np.unique(array)) == 1


def torch_buffers(model: onnx.ModelProto) -> set[str]:
    """The tensors that were not parameters in PyTorch, if its exporter has noted them."""
    notes = {entry.key: str(entry.value) for entry in model.graph.metadata_props}
    signature = notes.get("pkg.torch.export.ExportedProgram.graph_signature", "")
    return set(re.findall(r"(?:BUFFER|CONSTANT_TENSOR) target='([^']*)'", signature))
