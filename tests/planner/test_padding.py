"""A step under a budget skips padding too, keeps the budget, and has PyTorch's gradients."""

import pytest
import torch
from torch.export import Dim

import trainmod
from tests.passes import token_models as models
from tests.passes.test_skipping import assert_agrees, compiled, loaded, work
from tests.planner.support import least_budget, measured_peak, needs_proc
from tests.support import SUFFIXES
from trainmod import compiler
from trainmod.ir.prefix import PREFIX
from trainmod.passes import skipping

pytestmark = [pytest.mark.thorough, pytest.mark.once_a_lowering]

WORDS = 6000


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(skipping, "_pays", lambda *_: True)


@pytest.fixture
def model(monkeypatch):
    """Its logits take 25 MB at 4 by 256 tokens, so a small budget must cut them up."""
    monkeypatch.setattr(models, "WORDS", WORDS)
    torch.manual_seed(0)
    return models.Transformer(models.shifted)


def skips(program):
    return any(x.op is PREFIX for x in program.methods["forward"].training)


@needs_proc
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["fixed", "dynamic"])
def test_tiles_and_repeated_blocks_skip_rows(model, is_dynamic, backend, tmp_path):
    given = models.batches(4, 256, WORDS)
    options = {"dynamic_shapes": ({1: Dim("length", min=2, max=256)},) * 3} if is_dynamic else {}
    budget = 36 * 10**6 if backend == "executorch" else 56 * 10**6
    program = compiled(model, given["full"], backend, budget, **options)
    assert skips(program)
    assert work(program, given["right"]) < 0.1 * work(program, given["full"])
    shorter = models.batches(4, 37, WORDS).values() if is_dynamic else ()
    with loaded(program, backend, tmp_path) as module:
        for batch in (*given.values(), *shorter):
            assert_agrees(module, model, batch)
    nearly_full = (*given["full"][:2], given["full"][2].index_fill(1, torch.arange(9), -100))
    path = tmp_path / f"model{SUFFIXES[backend]}"
    assert measured_peak(path, given["full"], nearly_full, given["unrelated"]) <= budget


def test_the_least_budget_is_no_more_than_without_skipping(model, backend, tmp_path, monkeypatch):
    batch, path = models.batches(1, 64, WORDS)["right"], tmp_path / f"model{SUFFIXES[backend]}"
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "skip_before_planning", lambda program: program)
        least = least_budget(model, batch, path)
    trainmod.export(model, batch, path, max_memory=least)
    with trainmod.load(path) as module:
        assert_agrees(module, model, batch)
