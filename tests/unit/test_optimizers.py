"""The optimizers against torch.optim, and what they do with bad arguments."""

import copy

import numpy as np
import pytest
import torch

from trainmod import InputError, optim

SHAPES = {"matrix": (33, 17), "vector": (5,), "scalar": (), "empty": (0, 3)}

CASES = [
    ("SGD", {}),
    ("SGD", {"lr": 0.05, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.01, "momentum": 0.9}),
    ("SGD", {"lr": 0.01, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    *(
        (kind, options)
        for kind in ("Adam", "AdamW")
        for options in (
            {},
            {"lr": 0.01, "betas": (0.5, 0.9), "eps": 1e-3},
            {"lr": 0.01, "betas": (0.0, 0.0), "eps": 0.0},
            {"lr": 0.01, "weight_decay": 0.3},
            {"lr": 0.01, "amsgrad": True, "betas": (0.9, 0.8)},
        )
    ),
]


def draw(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def as_torch(arrays):
    return {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}


def assert_follows(ours, weights, theirs, tensors, before_step=lambda step: None):
    for step in range(100):
        before_step(step)
        gradients = draw(step + 1)
        for name, tensor in tensors.items():
            tensor.grad = torch.tensor(gradients[name])
        theirs.step()
        ours.step(gradients)
    for name, tensor in tensors.items():
        np.testing.assert_allclose(weights[name], tensor.detach(), rtol=2e-6, atol=2e-6)


def assert_equal(first, second):
    np.testing.assert_equal(first, second)


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_a_hundred_steps_are_pytorchs(kind, options):
    weights = draw(0)
    tensors = as_torch(weights)
    theirs = getattr(torch.optim, kind)(tensors.values(), **options)
    assert_follows(getattr(optim, kind)(weights, **options), weights, theirs, tensors)


@pytest.mark.parametrize(
    ("kind", "own"),
    [("SGD", {"momentum": 0.5}), ("Adam", {"amsgrad": True}), ("AdamW", {"eps": 1})],
)
def test_groups_keep_their_own_options_when_the_rate_is_set(kind, own):
    weights = draw(0)
    tensors = as_torch(weights)
    split = [
        (["matrix"], {"lr": 0.02, **own}),
        (["vector", "scalar", "empty"], {"weight_decay": 1}),
    ]
    ours = getattr(optim, kind)(
        [{"params": {n: weights[n] for n in names}, **options} for names, options in split], 0.01
    )
    theirs = getattr(torch.optim, kind)(
        [{"params": [tensors[n] for n in names], **options} for names, options in split], 0.01
    )

    def lower(step):
        if step == 50:
            ours.lr = theirs.param_groups[1]["lr"] = 0.003

    assert_follows(ours, weights, theirs, tensors, lower)


def test_a_schedule_is_asked_for_step_zero_first():
    weights = {"w": np.zeros(1, np.float32)}
    optimizer = optim.SGD(weights, lambda step: 10.0**step)
    for _ in range(3):
        optimizer.step({"w": [1.0], "not ours": None})
    assert weights["w"] == -111


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_a_loaded_state_goes_on_bit_for_bit(kind, options):
    weights = draw(0)
    optimizer = getattr(optim, kind)(weights, **options)
    optimizer.step(draw(1))
    optimizer.lr = 0.004
    state, other_weights = optimizer.state_dict(), copy.deepcopy(weights)
    copied_weights, copied = copy.deepcopy((weights, optimizer))
    optimizer.step(draw(2))

    other = getattr(optim, kind)(other_weights, **options)
    other.load_state_dict(state)
    other.step(draw(2))
    copied.step(draw(2))
    assert_equal(other_weights, weights)
    assert_equal(copied_weights, weights)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s.update(kind="SGD"), "that of SGD"),
        (lambda s: s.update(step=-1), "step"),
        (lambda s: s.update(lr="fast"), "lr"),
        (lambda s: s.pop("groups"), "lacks 'groups'"),
        (lambda s: s["groups"].append({}), "1 groups"),
        (lambda s: s["groups"][0].update(betas=(2, 0)), "betas"),
        (lambda s: s["groups"][0].update(amsgrad=True), "saved with"),
        (lambda s: s["groups"][0].update(params=["matrix"]), "other weights"),
        (lambda s: s["state"].pop("scalar"), "Missing: 'scalar'"),
        (lambda s: s["state"]["scalar"].pop("exp_avg"), "keeps"),
        (lambda s: s["state"]["scalar"].update(exp_avg_sq=np.ones(2)), "shape"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(damage, message):
    source, optimizer = optim.AdamW(draw(0), 0.5), optim.AdamW(draw(0))
    source.step(draw(1))
    state, before = source.state_dict(), optimizer.state_dict()
    damage(state)
    with pytest.raises(InputError, match=message):
        optimizer.load_state_dict(state)
    assert_equal(optimizer.state_dict(), before)


ONES = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: optim.SGD({}), "no weights"),
        (lambda: optim.SGD([ONES]), "mapping"),
        (lambda: optim.SGD(None), "mapping"),
        (lambda: optim.SGD({"w": np.ones(2)}), "float64"),
        (lambda: optim.SGD({"w": ONES.astype(">f4")}), ">f4"),
        (lambda: optim.SGD({"w": torch.ones(2)}), "Tensor"),
        (lambda: optim.SGD({"w": np.broadcast_to(ONES, (2, 4))}), "read-only"),
        (lambda: optim.SGD({"a": ONES, "b": ONES[2:]}), "share memory"),
        (lambda: optim.SGD([{"params": {"w": ONES}}] * 2), "two groups"),
        (lambda: optim.SGD([{"params": {"w": ONES}, "betas": 1}]), "'betas'"),
        (lambda: optim.SGD({"w": ONES}, -1), "lr"),
        (lambda: optim.SGD({"w": ONES}, float("nan")), "lr"),
        (lambda: optim.SGD({"w": ONES}, nesterov=True), "momentum"),
        (lambda: optim.Adam({"w": ONES}, betas=(0.9, 1)), "below 1"),
        (lambda: optim.Adam({"w": ONES}, eps=-1), "eps"),
        (lambda: optim.SGD({"w": ONES}, lambda _: None).step({"w": ONES}), "at step 0"),
        (lambda: setattr(optim.SGD([{"params": {"w": ONES}, "lr": 1}]), "lr", 2), "its own"),
        (lambda: optim.from_artifact("model.pte"), "trainmod.load"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(InputError, match=message):
        build()
