"""What `torch.utils.checkpoint` marks is computed again, with or without a budget."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import trainmod
from tests.planner.support import measured_peak, needs_proc, planned_peak
from tests.support import SUFFIXES


def plainly(blocks, x):
    return blocks(x)


def each(reentrant):
    def run(blocks, x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    return run


def sequentially(blocks, x):
    return checkpoint_sequential(blocks, 3, x, use_reentrant=False)


def nested(blocks, x):
    for half in (blocks[:3], blocks[3:]):
        x = checkpoint(each(False), half, x, use_reentrant=False)
    return x


class Blocks(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run
        self.first = nn.Linear(4, 8)
        blocks = [(nn.Linear(8, 128), nn.Tanh(), nn.Dropout(), nn.Linear(128, 8)) for _ in range(6)]
        self.blocks = nn.Sequential(*(nn.Sequential(*layers) for layers in blocks))

    def forward(self, x):
        return self.run(self.blocks, self.first(x)).square().mean()


def above_the_floor(run, path):
    """What 20,000 rows add to the planned peak."""
    peaks = [
        planned_peak(trainmod.export(Blocks(run), (torch.randn(rows, 4),), path, verify=rows == 8))
        for rows in (8, 20_000)
    ]
    return peaks[1] - peaks[0]


@pytest.fixture(scope="module")
def unmarked(tmp_path_factory):
    return above_the_floor(plainly, tmp_path_factory.mktemp("marks") / "model.onnx")


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(each(True), id="reentrant"),
        pytest.param(each(False), id="not reentrant", marks=pytest.mark.thorough),
        pytest.param(sequentially, id="sequential", marks=pytest.mark.thorough),
        pytest.param(nested, id="nested", marks=pytest.mark.thorough),
    ],
)
def test_marked_blocks_are_not_held(run, unmarked, tmp_path):
    assert above_the_floor(run, tmp_path / "model.onnx") < 0.6 * unmarked


@needs_proc
@pytest.mark.thorough
def test_the_runtime_does_not_merge_the_two_runs(backend, unmarked, tmp_path):
    batch, path = (torch.randn(20_000, 4),), tmp_path / f"model{SUFFIXES[backend]}"
    trainmod.export(Blocks(each(False)), batch, path, verify=False)
    assert measured_peak(path, batch, evaluates=False) < 0.8 * unmarked


@pytest.mark.thorough
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_of_transformers(reentrant, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=16, intermediate_size=32, num_hidden_layers=4, num_attention_heads=2,
        vocab_size=20, use_cache=False,
    )  # fmt: skip
    model, ids = LlamaForCausalLM(config), torch.randint(20, (4, 512))
    batch, path = {"input_ids": ids, "labels": ids}, tmp_path / "model.onnx"
    held = planned_peak(trainmod.export(model, batch, path, verify=False))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    scores = 4 * 2 * 512 * 512 * 4
    assert planned_peak(trainmod.export(model, batch, path)) < held - 2.5 * scores
