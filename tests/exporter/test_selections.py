"""Selections by a mask, what follows from them, and the guards around them, at every count."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import trainmod
from tests.exporter.agreement import export
from tests.exporter.selections import COMMON, GUARDED, MORE, Losses, assert_same, batch, ramp

ROWS = {0: Dim("rows", max=9)}
DYNAMIC = {"dynamic_shapes": (ROWS, ROWS, ROWS)}


def assert_right(model, backend, folder, counts=(0, 1, 4, 6), **options):
    sizes = [(6, count) for count in counts]
    sizes += [(9, 5), (2, 0)] if "dynamic_shapes" in options else []
    with trainmod.load(export(model, batch(6, 3), folder, backend, **options)) as module:
        for rows, chosen in sizes:
            assert_same(module, model, batch(rows, chosen))


class Selecting(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.norm = nn.Linear(3, 4), nn.BatchNorm1d(4)

    def forward(self, x, mask, y):
        rows = self.norm(self.linear(x)[mask])
        return F.cross_entropy(rows, y[mask]), rows, rows, rows @ x[~mask, :1].expand(-1, 4).T


def test_outputs_have_their_true_sizes(backend, tmp_path):
    model = Selecting()
    with trainmod.load(export(model, batch(6, 3), tmp_path, backend)) as module:
        assert module.signature().outputs[1].shape == (None, 4)
        for chosen in (4, 0, 6, 2):
            assert_same(module, model, batch(6, chosen))
            x, mask, _ = batch(6, chosen)
            assert module.predict("forward", [x, mask])[0].shape == (chosen, 4)
        with pytest.raises(trainmod.InputError, match="more than 1 value per channel"):
            module.execute_forward_backward("forward", batch(6, 1))


@pytest.mark.once_a_lowering
def test_a_guard_is_traced_both_ways(backend, tmp_path):
    assert_right(Losses({"any": GUARDED["any"]}), backend, tmp_path)


@pytest.mark.thorough
def test_the_common_selections_with_dynamic_shapes(tmp_path):
    assert_right(Losses(COMMON), "executorch", tmp_path, verify=False, **DYNAMIC)


@pytest.mark.thorough
def test_more_selections(tmp_path):
    assert_right(Losses(MORE), "onnxruntime", tmp_path, verify=False)


@pytest.mark.thorough
@pytest.mark.parametrize("name", GUARDED)
def test_guards(name, tmp_path):
    assert_right(Losses({name: GUARDED[name]}), "onnxruntime", tmp_path)


@pytest.mark.thorough
@pytest.mark.once_a_lowering
def test_a_loop_over_a_selection_is_bounded_by_the_largest_batch(backend, tmp_path):
    def by_row(h, mask, y):
        return sum((i * row.square().sum() for i, row in enumerate(h[mask], 1)), h.sum())

    model, rows = Losses({"by row": by_row}), {0: Dim("rows", max=4)}
    path = export(model, batch(3, 2), tmp_path, backend, dynamic_shapes=(rows,) * 3)
    with trainmod.load(path) as module:
        for size in range(1, 5):
            for chosen in range(size + 1):
                assert_same(module, model, batch(size, chosen))


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMON | MORE | GUARDED)
def test_each_with_dynamic_shapes(name, backend, tmp_path):
    assert_right(Losses({name: (COMMON | MORE | GUARDED)[name]}), backend, tmp_path, **DYNAMIC)


class Guarded(Selecting):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, mask, y):
        h = self.linear(x)
        if mask.sum() < 2:
            return h.sum() * 0, h.new_zeros(0, 4)
        self.seen += mask.sum()
        rows = self.norm(h[mask])
        return ramp(rows), rows


@pytest.mark.thorough
def test_buffers_and_outputs_follow_the_way_taken(backend, tmp_path):
    assert_right(Guarded(), backend, tmp_path, **DYNAMIC)


@pytest.mark.thorough
def test_dropout_on_a_selection_is_verified(tmp_path):
    def dropped(h, mask, y):
        h = F.dropout(h, 0.3)
        rows = F.dropout(h[mask], 0.5) if mask.any() else h + torch.randn_like(h)
        return ramp(rows) + ramp(F.dropout(h, 0.4)) + ramp(h[torch.rand(len(h)) < 0.5])

    export(Losses({"dropped": dropped}), batch(6, 3), tmp_path)


@pytest.mark.thorough
def test_a_size_that_nothing_bounds_gets_a_warning_and_a_check(tmp_path):
    model = Losses({"repeated": lambda h, m, y: h.repeat_interleave(y, 0).square().mean()})
    with pytest.warns(UserWarning, match="room for 1024 entries"):
        path = export(model, batch(6, 3), tmp_path)
    x, mask, y = batch(6, 4)
    with trainmod.load(path) as module:
        assert_same(module, model, (x, mask, y * 50))
        with pytest.raises(trainmod.InputError, match=r"over 1024 entries.*torch._check"):
            module.execute_forward_backward("forward", (x, mask, y + 1000))


def test_sizes_that_must_agree_are_checked(tmp_path):
    model = Losses({"pairs": lambda h, m, y: (h[m] * h[~m]).sum()})
    with trainmod.load(export(model, batch(6, 3), tmp_path)) as module:
        assert np.isfinite(module.execute_forward_backward("forward", batch(6, 3, seed=1))[0])
        with pytest.raises(trainmod.InputError, match=r"h\[m\] \* h\[~m\]"):
            module.execute_forward_backward("forward", batch(6, 2))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("words", "function"),
    [
        ("plain Python number", lambda h, m, y: sum(x for x in h.repeat(9, 1)[m.repeat(9)]).sum()),
        ("no greatest value", lambda h, m, y: h.sum() * torch.ones(y.max()).cumsum(0).sum()),
        ("torch.where", lambda h, m, y: h.sum() if h[m].sum() > 0 else h.mean()),
    ],
)
def test_a_refusal_gives_the_rewrite(words, function, tmp_path):
    with pytest.raises(trainmod.ExportError, match=words):
        export(Losses({words: function}), batch(6, 3), tmp_path)


@pytest.mark.thorough
def test_torchs_own_question_settles_no_branch(tmp_path):
    def compares(h, mask, y):
        a, b = h[mask], h[~mask]
        pairs = (a[:, None] * b).sum() + torch.cdist(a, b).sum()
        return pairs + (a * b).sum() if len(a) == len(b) else pairs

    assert_right(Losses({"compares": compares}), "onnxruntime", tmp_path, (3, 2), verify=False)


class Logging(Selecting):
    def __init__(self, scales_by):
        super().__init__()
        self.scales_by, self.steps, self.total, self.losses = scales_by, 0, 0, []

    def forward(self, x, mask, y):
        self.steps += 1
        self.total += int(mask.sum())
        if not mask.any():
            return self.linear(x).sum() * getattr(self, self.scales_by, 1)
        loss = self.linear(x)[mask].mean()
        self.losses.append(loss.item())
        return loss


@pytest.mark.thorough
def test_python_state_is_followed_down_each_way(tmp_path):
    export(model := Logging("nothing"), batch(6, 3), tmp_path)
    assert (model.steps, model.total, model.losses) == (0, 0, [])
    for name in ("steps", "total"):
        with pytest.raises(trainmod.ExportError, match="register_buffer"):
            export(Logging(name), batch(6, 3), tmp_path, verify=False)


@pytest.mark.thorough
def test_a_standalone_model_selects_and_checks(tmp_path):
    import onnxruntime

    trainmod.export_standalone(Selecting(), batch(6, 3), tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "train.onnx")

    def step(chosen):
        state, rate = np.fromfile(tmp_path / "state.bin", np.float32), np.ones(1, np.float32)
        arrays = [*(x.numpy() for x in batch(6, chosen)), state, rate]
        return session.run(
            None, {x.name: a for x, a in zip(session.get_inputs(), arrays, strict=True)}
        )

    for ours, theirs in zip(step(4), Selecting()(*batch(6, 4)), strict=False):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-3, atol=1e-5)
    with pytest.raises(Exception, match="out of data bounds"):
        step(1)
