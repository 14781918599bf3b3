"""Small models, and ExecuTorch's own tools as oracles."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from trainmod import ArtifactError
from trainmod.backends.executorch.format import container


class Net(nn.Module):
    """A frozen table that is also the output layer, around a trained layer and a BatchNorm."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(300, 32).requires_grad_(False)
        self.layer = nn.Linear(32, 32)
        self.norm = nn.BatchNorm1d(32)

    def forward(self, tokens, shift, labels):
        hidden = self.layer(self.table(tokens)).relu()
        logits = F.linear(self.norm(hidden) + shift, self.table.weight) / 8
        return F.cross_entropy(logits, labels), logits, hidden


def batch(rows=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(300, (2, rows), generator=generator)
    return tokens, torch.randn(rows, 32, generator=generator), labels


def sgd_losses(model, batches, lr=0.1):
    """PyTorch's losses while it trains a copy of `model`."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    losses = []
    for inputs in batches:
        optimizer.zero_grad()
        loss = model(*inputs)[0]
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def upstream_losses(path, batches, lr=0.1):
    """The losses while ExecuTorch's own TrainingModule and SGD train the file."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from executorch.extension.training import (
            _load_for_executorch_for_training,
            get_sgd_optimizer,
        )

        module, optimizer, losses = _load_for_executorch_for_training(str(path)), None, []
        for inputs in batches:
            losses.append(module.forward_backward("forward", inputs)[0].item())
            optimizer = optimizer or get_sgd_optimizer(
                module.named_parameters(), lr, 0, 0, 0, False
            )
            optimizer.step(module.named_gradients())
    return losses


def our_losses(module, batches, lr=0.1, method="forward"):
    losses = []
    for inputs in batches:
        losses.append(float(module.execute_forward_backward(method, inputs)[0]))
        for fqn, gradient in module.named_gradients(method).items():
            module.named_parameters(method)[fqn] -= lr * gradient
    return losses


def stock(path, data=None):
    from executorch.extension.pybindings._portable_lib import _load_for_executorch

    return _load_for_executorch(str(path), data and str(data))


def recipe(methods, *, training=True, **config):
    """ExecuTorch's own export of {name: (model, inputs)}."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from executorch.exir import ExecutorchBackendConfig, to_edge
        from torch.export.experimental import _export_forward_backward

        programs = {name: torch.export.export(*pair) for name, pair in methods.items()}
        if training:
            programs = {name: _export_forward_backward(one) for name, one in programs.items()}
        return to_edge(programs).to_executorch(ExecutorchBackendConfig(**config))


def edited(data, edit):
    """The bytes of a .pte, without any seal, after `edit` has changed its contents."""
    pte = container.read(data, "a test's file")
    edit(pte)
    return b"".join(container.pieces(pte))


def assert_refused(call, match):
    with pytest.raises(ArtifactError, match=match) as caught:
        call()
    assert "0x" not in str(caught.value)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=2e-4, atol=1e-5)
