"""The files that each contender of the browser suite loads, and PyTorch's losses to follow."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

import trainmod
from benchmarks import gradients, oracle
from benchmarks.contenders.onnxruntime_recipe import Recipe
from benchmarks.workload import Workload

# `TrainingSession` has no call that sets the rate, so everyone takes its default.
RATE = 1e-3
CHECKED_STEPS = 10


def export(workload: dict[str, Any], target: str) -> list[float]:
    """Fill `target`, and return the losses of PyTorch's first steps."""
    work, folder = Workload(**workload), Path(target)
    model = oracle.build(work).module
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    trainmod.export_standalone(model, oracle.example(work), folder / "standalone")
    _export_recipe(work, folder / "recipe", optimizer.defaults)

    batches = [work.batch(draw) for draw in range(gradients.DRAWS)]
    data = {
        "rate": RATE,
        "batches": [[_listed(array) for array in batch] for batch in batches],
        "weights": [_listed(weight.detach().numpy()) for weight in model.parameters()],
    }
    (folder / "data.json").write_text(json.dumps(data))

    losses = []
    for step in range(CHECKED_STEPS):
        loss = oracle.loss_of(model(*map(torch.from_numpy, batches[step % len(batches)])))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def _listed(array: np.ndarray) -> dict[str, Any]:
    return {"shape": array.shape, "values": array.ravel().tolist()}


def _export_recipe(work: Workload, folder: Path, settings: dict[str, Any]) -> None:
    """Write the recipe's artifacts, with PyTorch's defaults for AdamW in place of its own."""
    folder.mkdir()
    Recipe(work, folder).export()
    optimizer = onnx.load(folder / "optimizer_model.onnx")
    (update,) = (node for node in optimizer.graph.node if node.op_type == "AdamWOptimizer")
    attributes = {attribute.name: attribute for attribute in update.attribute}
    attributes["epsilon"].f = settings["eps"]
    attributes["weight_decay"].f = settings["weight_decay"]
    onnx.save(optimizer, folder / "optimizer_model.onnx")
