"""The example, and the example at other sizes, as the arrays that an artifact takes."""

from __future__ import annotations

from typing import Any

import torch

from trainmod.arrays import Array, as_array
from trainmod.frontends.torch.verification.batches import batches
from trainmod.frontends.torch.verification.subject import leaves
from trainmod.module.manifest import MethodManifest


def example_feeds(example_inputs: Any, method: MethodManifest) -> list[dict[str, Array]]:
    """The batches that verification runs `method` on, each by input name in the method's order."""
    tensors = leaves(example_inputs, in_caches=not method.trains)
    examples = [torch.as_tensor(x).detach().cpu() for x in tensors]
    return [
        {
            port.name: as_array(x, port.name).astype(port.dtype, order="C")
            for port, x in zip(method.inputs, batch.inputs, strict=True)
        }
        for batch in batches(examples, method)
    ]
