"""The example, and the example at other sizes, as the arrays that an artifact takes."""

from __future__ import annotations

from typing import Any

import torch

from trainmod.arrays import Array, as_array
from trainmod.frontends.torch.verification.batches import batches
from trainmod.frontends.torch.verification.subject import leaves
from trainmod.module.manifest import Manifest, MethodManifest


def example_feeds(
    model: Any, example_inputs: Any, manifest: Manifest
) -> dict[str, list[dict[str, Array]]]:
    """The batches that each method is verified on, each by input name in the method's order."""
    is_one = isinstance(model, torch.nn.Module)
    return {
        name: _feeds(example_inputs if is_one else example_inputs[name], method)
        for name, method in manifest.methods.items()
    }


def _feeds(example_inputs: Any, method: MethodManifest) -> list[dict[str, Array]]:
    tensors = leaves(example_inputs, in_caches=not method.trains)
    examples = [torch.as_tensor(x).detach().cpu() for x in tensors]
    return [
        {
            port.name: as_array(x, port.name).astype(port.dtype, order="C")
            for port, x in zip(method.inputs, batch.inputs, strict=True)
        }
        for batch in batches(examples, method)
    ]
