"""All that is done with a `.pte` keeps its jumps right: cutting, saving and training elsewhere."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import trainmod
from tests.conformance.checks import run_stock
from tests.executorch.support import assert_close, our_losses, sgd_losses, upstream_losses
from tests.exporter.test_standalone import assert_follows_python

pytestmark = pytest.mark.thorough

TIME, NOTES = Dim("time", max=300), Dim("notes", max=50)
OPTIONS = {
    "output_names": ("loss", "summary", "scores"),
    "dynamic_shapes": ({0: NOTES}, {0: TIME}, None, None),
}


class TwoLoops(nn.Module):
    """Each output has a loop and a length of its own, and the loss has a third loop."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.reader, self.listener = nn.RNN(3, 4), nn.GRU(3, 4)

    def forward(self, notes, x, labels, frames):
        summary, scores = self.reader(notes)[1][0], self.listener(x)[0]
        loss = F.ctc_loss((scores + summary).log_softmax(2), labels, frames, torch.tensor([2, 1]))
        return loss, summary.detach(), scores.detach()


def batch(time, notes):
    x, labels = torch.randn(time, 2, 3), torch.tensor([[1, 3], [2, 2]])
    return torch.randn(notes, 2, 3), x, labels, torch.tensor([time, 2])


BATCHES = [batch(7, 4), batch(300, 1), batch(2, 50)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("loops") / "model.pte"
    return trainmod.export(TwoLoops(), BATCHES[0], path, verify=False, **OPTIONS)


@pytest.mark.parametrize("position", [0, 1], ids=["summary", "scores"])
def test_a_cut_keeps_only_its_own_loop(path, position, tmp_path):
    name, needed = ("summary", "scores")[position], ("notes", "x")[position]
    with trainmod.load(path, threads=1) as module:
        cut = module.export_inference(tmp_path / "cut.pte", [name])
        for inputs in BATCHES:
            given, wanted = {needed: inputs[position].numpy()}, TwoLoops()(*inputs)[1 + position]
            for found in (
                run_stock(cut, given)[0],
                module.predict("forward", given, outputs=[name])[0],
                module.predict("forward", inputs[:2])[position],
            ):
                np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_upstream_goes_on_from_a_save(path, tmp_path):
    with trainmod.load(path, threads=1) as module:
        first = our_losses(module, BATCHES)
        module.save(tmp_path / "saved.pte")
    second = upstream_losses(tmp_path / "saved.pte", BATCHES)
    assert_close(first + second, sgd_losses(TwoLoops(), BATCHES * 2))


def test_a_standalone_export_follows_the_python_loop(tmp_path):
    batches = [[x.numpy() for x in inputs] for inputs in BATCHES]
    assert_follows_python(TwoLoops(), batches, tmp_path, "executorch", **OPTIONS)
