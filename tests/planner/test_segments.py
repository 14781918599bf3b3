"""Under a budget, ONNX Runtime runs a deep model's like layers in one session."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainmod
from trainmod.backends.onnxruntime import parking
from trainmod.repeats import Repeat, find_repeats

LAYER = list(range(100))


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([], []),
        (list(range(3000)), []),
        (LAYER * 4, []),
        ([-1] * 7 + LAYER * 6 + LAYER[:30] + [-2], [Repeat(7, 637, 100)]),
        (LAYER * 5 + LAYER[:0:-1] * 9, [Repeat(0, 500, 100), Repeat(500, 1391, 99)]),
        (LAYER[:10] * 100, [Repeat(0, 1000, 70)]),
    ],
)
def test_repeats_are_found_where_they_save_enough(items, expected):
    assert find_repeats(items) == expected


class Deep(nn.Module):
    """Its layers have the same operators, but other constants, sizes, operands and readers."""

    def __init__(self, depth=40):
        super().__init__()
        widths = [4 + i // 12 for i in range(depth)]
        self.ups = nn.ModuleList(nn.Linear(6, width) for width in widths)
        self.downs = nn.ModuleList(nn.Linear(width, 6) for width in widths)
        self.table = nn.Embedding(9, 6)

    def forward(self, x, ids, label):
        states = [x]
        for i, (up, down) in enumerate(zip(self.ups, self.downs, strict=True)):
            h = torch.tanh(up(x * states[max(i - 2, 0)].cos() + 0.01 * (i + 1)))
            x = x + down(h * h.sin()) / (i + 2)
            states.append(x)
        logits = x + self.table(ids)
        return F.cross_entropy(logits, label), states[len(states) // 2], logits[label > 2]


def batch_of(rows):
    return torch.randn(rows, 6), torch.randint(9, (rows,)), torch.arange(rows) % 6


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Deep(), tmp_path_factory.mktemp("deep") / "model.onnx"
    shapes = [{0: torch.export.Dim("rows", max=32)}] * 3
    trainmod.export(model, batch_of(8), path, dynamic_shapes=shapes, max_memory=1e9, verify=False)
    return model, path


def expected_step(model, batch):
    outputs = model(*batch)
    gradients = torch.autograd.grad(outputs[0], [*model.parameters()])
    return [x.detach() for x in outputs], dict(zip(model.state_dict(), gradients, strict=True))


def assert_steps(module, batch, expected):
    outputs, gradients = expected
    for run in (module.evaluate, module.execute_forward_backward):
        for found, output in zip(run("forward", batch), outputs, strict=True):
            np.testing.assert_allclose(found, output, rtol=1e-4, atol=1e-5)
    for name, found in module.named_gradients().items():
        np.testing.assert_allclose(found, gradients[name], rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.thorough
def test_layers_that_share_a_session_match_pytorch(exported):
    model, path = exported
    with trainmod.load(path, threads=1) as module:
        for batch in map(batch_of, (8, 32, 2)):
            assert_steps(module, batch, expected_step(model, batch))
        chain = module._steps["forward"].session._binding
        assert len(chain._sessions) < len(chain._links)


@pytest.mark.thorough
def test_tensors_that_wait_in_the_gradients_come_back_whole(exported, monkeypatch):
    model, path = exported
    monkeypatch.setattr(parking, "_SMALLEST", 1)
    with trainmod.load(path, threads=1) as module:
        for batch in map(batch_of, (7, 2, 32)):
            assert_steps(module, batch, expected_step(model, batch))
            assert module._steps["forward"].session._binding._parking.spaces.claimed.total() > 500


@pytest.mark.thorough
def test_a_step_that_fails_midway_leaves_the_next_one_right(exported, monkeypatch):
    model, path = exported
    monkeypatch.setattr(parking, "_SMALLEST", 1)
    batch = batch_of(8)
    with trainmod.load(path, threads=1) as module:
        module.execute_forward_backward("forward", batch_of(20))
        links = module._steps["forward"].session._binding._links

        def interrupt():
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(links[len(links) // 2].binding, "run", interrupt)
            module.execute_forward_backward("forward", batch_of(20))
        assert_steps(module, batch, expected_step(model, batch))


@pytest.mark.thorough
def test_modules_in_several_threads_share_the_arena(exported):
    model, path = exported

    def train(batch, expected):
        with trainmod.load(path, threads=1) as module:
            for _ in range(2):
                assert_steps(module, batch, expected)

    batches = [batch_of(rows) for rows in (5, 17, 32)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, batches, [expected_step(model, batch) for batch in batches]))
