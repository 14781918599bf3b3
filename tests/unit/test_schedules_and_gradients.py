"""Schedules, clipping and accumulation."""

import math

import numpy as np
import pytest
import torch

from trainmod import InputError, StateError, optim

schedulers = torch.optim.lr_scheduler


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.linear_schedule(0.3, 20), lambda o: schedulers.LinearLR(o, 1, 0, 20)),
        (optim.cosine_schedule(0.3, 20), lambda o: schedulers.CosineAnnealingLR(o, 20)),
        (optim.step_schedule(0.3, 6, 0.5), lambda o: schedulers.StepLR(o, 6, 0.5)),
    ],
)
def test_a_schedule_is_pytorchs(ours, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
    scheduler = theirs(optimizer)
    for step in range(21):
        assert ours(step) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("kind", [optim.linear_schedule, optim.cosine_schedule])
def test_warm_up_starts_at_zero_and_the_rate_ends_there(kind):
    schedule = kind(2, 12, warmup_steps=4)
    assert [schedule(s) for s in (0, 1, 4, 8, 12, 99)] == pytest.approx([0, 0.5, 2, 1, 0, 0])
    assert kind(2, 4, warmup_steps=4)(4) == 0
    with pytest.raises(InputError, match="warmup_steps"):
        kind(2, 4, warmup_steps=5)


@pytest.mark.parametrize("limit", [0, 0.5, 1e4, math.inf])
@pytest.mark.parametrize("name", ["clip_grad_norm", "clip_grad_value"])
def test_clipping_is_pytorchs(name, limit):
    rng = np.random.default_rng(0)
    gradients = {"a": rng.standard_normal((300, 500), np.float32).T, "b": np.array(3, np.float32)}
    tensors = [torch.zeros(g.shape, dtype=torch.float64) for g in gradients.values()]
    for tensor, gradient in zip(tensors, gradients.values(), strict=True):
        tensor.grad = torch.tensor(gradient).double()
    expected = getattr(torch.nn.utils, name + "_")(tensors, limit)
    result = getattr(optim, name)(gradients, limit)
    assert result == (None if expected is None else pytest.approx(expected.item()))
    for tensor, gradient in zip(tensors, gradients.values(), strict=True):
        np.testing.assert_allclose(gradient, tensor.grad, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e30, 1e-30])
def test_the_norm_survives_squares_outside_float32(scale):
    gradients = {"w": np.float32([3 * scale, 4 * scale])}
    assert optim.clip_grad_norm(gradients, 1) == pytest.approx(5 * scale, abs=0, rel=1e-6)
    np.testing.assert_allclose(gradients["w"], np.array([3, 4]) * min(scale, 0.2), rtol=1e-6)


def test_a_norm_that_is_not_finite_is_returned_and_scales_nothing():
    gradients = {"w": np.float32([np.inf, 4])}
    assert optim.clip_grad_norm(gradients, 1) == math.inf
    assert gradients["w"][1] == 4


@pytest.mark.parametrize("clip", [optim.clip_grad_norm, optim.clip_grad_value])
def test_clipping_checks_everything_first(clip):
    gradients = {"a": np.float32([9]), "b": [9.0]}
    with pytest.raises(InputError, match="'b'"):
        clip(gradients, 1)
    with pytest.raises(InputError, match="at least 0"):
        clip({"a": gradients["a"]}, -1)
    assert gradients["a"] == 9


def test_uneven_batches_accumulate_to_the_large_batch():
    torch.manual_seed(0)
    model, x, y = torch.nn.Linear(300, 300), torch.randn(11, 300), torch.randint(300, (11,))

    def gradients(rows):
        model.zero_grad(set_to_none=False)  # so that each call overwrites the last one's arrays
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        return {name: weight.grad.numpy() for name, weight in model.named_parameters()}

    accumulator = optim.GradientAccumulator()
    accumulator.add({"stale": np.ones(1)})
    accumulator.reset()
    accumulator.add(gradients(slice(0, 7)), 7)
    accumulator.mean()["bias"][:] = 0
    accumulator.add({"weight": np.full((300, 300), np.nan), "bias": np.zeros(300)}, 0)
    accumulator.add(gradients(slice(7, 11)), torch.tensor(4))
    with pytest.raises(InputError, match="shape"):
        accumulator.add({"weight": np.ones((300, 300)), "bias": np.ones(1)})
    for name, expected in gradients(slice(11)).items():
        np.testing.assert_allclose(accumulator.mean()[name], expected, atol=1e-6)


def test_an_empty_accumulator_has_no_mean():
    with pytest.raises(StateError, match="add"):
        optim.GradientAccumulator().mean()
