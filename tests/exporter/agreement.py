"""Holding an artifact to PyTorch, with none of the exporter's own verification."""

import copy

import numpy as np
import torch

import trainmod
from tests.support import SUFFIXES


def export(model, inputs, folder, backend="onnxruntime", **options):
    return trainmod.export(model, inputs, folder / f"model{SUFFIXES[backend]}", **options)


def call(model, batch, dtype=torch.float32):
    """The model's tensors, loss first."""

    def cast(x):
        return x.to(dtype) if x.is_floating_point() else x

    if isinstance(batch, dict):
        result = model(**{name: cast(x) for name, x in batch.items()})
    else:
        result = model(*map(cast, batch))
    if isinstance(result, torch.Tensor):
        return [result]
    parts = result.values() if isinstance(result, dict) else result
    return [x for x in parts if isinstance(x, torch.Tensor)]


def autograd(model, batch, dtype):
    model = copy.deepcopy(model).to(dtype)
    outputs = call(model, batch, dtype)
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    gradients = torch.autograd.grad(outputs[0], list(trained.values()), materialize_grads=True)
    return [x.detach().numpy() for x in outputs], dict(
        zip(trained, (g.numpy() for g in gradients), strict=True)
    )


def wrong_gradients(module, model, batch):
    """Check the outputs, and name the gradients that miss the rule in docs/exporting.md."""
    outputs, exact = autograd(model, batch, torch.float64)
    _, rounded = autograd(model, batch, torch.float32)
    for ours, theirs in zip(
        module.execute_forward_backward("forward", batch), outputs, strict=False
    ):
        np.testing.assert_allclose(ours, theirs, atol=2e-4 * np.abs(theirs).max() + 1e-6)
    gradients = module.named_gradients()
    assert list(gradients) == list(exact)
    floor = 1e-6 * max(np.abs(g).max() for g in exact.values())
    wrong = []
    for name, truth in exact.items():
        allowed = max(1e-4 * np.abs(truth).max(), 4 * np.abs(rounded[name] - truth).max(), floor)
        excess = np.maximum(np.abs(gradients[name] - truth) - allowed, 0)
        assert np.linalg.norm(excess) <= 0.05 * np.linalg.norm(truth), name
        wrong += [name] * bool(excess.any())
    return wrong


def assert_right(module, model, draw):
    """`draw` gives batches. Rounding may tip a ReLU in some of them, but not in five."""
    for _ in range(5):
        wrong = wrong_gradients(module, model, draw())
        if not wrong:
            return
    raise AssertionError(f"wrong gradients: {wrong}")


def assert_exports(model, batch, folder, backend, **options):
    with trainmod.load(export(model, batch, folder, backend, verify=False, **options)) as module:
        assert not wrong_gradients(module, model, batch)
