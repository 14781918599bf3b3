"""The compiled update and its NumPy twin."""

import concurrent.futures
import os
import subprocess
import sys

import numpy as np
import pytest

from trainmod import InputError, optim
from trainmod.optim import adam, fused

# Large enough for threads, with sizes that end inside a vector, a block and a task.
SHAPES = {"table": (700, 301), "none": (0,), "odd": (16385,), "one": (), "short": (3, 5)}

OPTIMIZERS = {
    "sgd": lambda w: optim.SGD(w, 0.1, weight_decay=0.1),
    "momentum": lambda w: optim.SGD(w, 0.1, momentum=0.01),
    "nesterov": lambda w: optim.SGD(w, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": lambda w: optim.Adam(w, 0.1, weight_decay=0.1),
    "no eps": lambda w: optim.Adam(w, 0.1, eps=0),
    "adamw": lambda w: optim.AdamW(w, 0.1, betas=(0.01, 0.01)),
    "amsgrad": lambda w: optim.AdamW(w, 0.1, amsgrad=True, weight_decay=0),
    "late decay": lambda w: adam.LateDecayAdamW(w, 0.1),
}


@pytest.fixture
def kernel():
    if not fused.COMPILED:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the kernel was not compiled")


@pytest.fixture(params=["compiled", "numpy"])
def each_path(request, monkeypatch):
    if request.param == "compiled":
        request.getfixturevalue("kernel")
    else:
        monkeypatch.setattr(fused, "COMPILED", False)


def train(build, steps=8):
    """Gradients of every magnitude, and rows of the table that get one late, once or never."""
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    optimizer = build(weights)
    for _ in range(steps):
        gradients = {name: rng.standard_normal(s, np.float32) for name, s in SHAPES.items()}
        gradients["table"] *= rng.random((700, 1)) < 0.1
        gradients["odd"] *= np.logspace(-44, 10, 16385, dtype=np.float32)
        optimizer.step(gradients)
    state = optimizer.state_dict()["state"]
    arrays = [*weights.values(), *(array for slots in state.values() for array in slots.values())]
    return [np.where(np.isnan(array), np.nan, array).tobytes() for array in arrays]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_numpy_gives_the_kernels_bits(kernel, monkeypatch, name):
    monkeypatch.setattr(fused, "threads", lambda: 4)
    compiled = train(OPTIMIZERS[name])
    monkeypatch.setattr(fused, "COMPILED", False)
    assert train(OPTIMIZERS[name]) == compiled


@pytest.mark.parametrize("kind", [optim.AdamW, lambda w: optim.SGD(w, momentum=0.9)])
def test_moments_decay_to_zero_without_turning_denormal(each_path, kind):
    optimizer = kind({"w": np.ones(3, np.float32)})
    optimizer.step({"w": np.float32([1e-17, 5e-18, 2e-17])})
    for _ in range(3000):
        optimizer.step({"w": np.zeros(3, np.float32)})
        for moment in optimizer.state_dict()["state"]["w"].values():
            assert ((moment == 0) | (moment >= np.finfo(np.float32).tiny)).all()
    assert not moment.any()


def test_loaded_moments_move_weights_that_get_no_gradient(each_path):
    source = optim.Adam({"w": np.zeros(1000, np.float32)})
    source.step({"w": np.ones(1000)})
    weight = np.zeros(1000, np.float32)
    optimizer = optim.Adam({"w": weight})
    optimizer.load_state_dict(source.state_dict())
    optimizer.step({"w": np.zeros(1000)})
    assert (weight < 0).all()


def unaligned(values):
    array = np.ndarray(values.shape, np.float32, np.zeros(values.nbytes + 1, np.uint8), 1)
    array[...] = values
    return array


LAYOUTS = [np.asfortranarray, unaligned, lambda a: np.repeat(a, 2, 1)[::-1, ::2][::-1]]
VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_weight_in_any_layout_is_updated_in_place(each_path, layout):
    weight = layout(VALUES)
    optimizer = optim.SGD({"w": weight}, 1)
    weight *= 3
    optimizer.step({"w": VALUES})
    np.testing.assert_array_equal(weight, 2 * VALUES)


@pytest.mark.parametrize(
    "form", [*LAYOUTS, np.float64, np.int32, np.ndarray.tolist, lambda a: a.astype(">f4")]
)
def test_gradients_are_converted(each_path, form):
    weight = np.zeros((2, 3), np.float32)
    optim.SGD({"w": weight}, 1).step({"w": form(VALUES)})
    np.testing.assert_array_equal(weight, -VALUES)


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        (None, "mapping"),
        ([VALUES, VALUES], "mapping"),
        ({"a": VALUES}, "none for 'b'"),
        ({"a": VALUES, "b": None}, "None"),
        ({"a": VALUES, "b": VALUES.reshape(3, 2)}, "shape"),
        ({"a": VALUES, "b": VALUES[0]}, "shape"),
        ({"a": VALUES, "b": VALUES.tobytes()}, "real numbers"),
        ({"a": VALUES, "b": VALUES * 1j}, "real numbers"),
    ],
)
def test_a_bad_gradient_changes_nothing(each_path, gradients, message):
    weights = {"a": VALUES.copy(), "b": VALUES.copy()}
    optimizer = optim.AdamW(weights)
    before = optimizer.state_dict()
    with pytest.raises(InputError, match=message):
        optimizer.step(gradients)
    np.testing.assert_equal(weights, {"a": VALUES, "b": VALUES})
    np.testing.assert_equal(optimizer.state_dict(), before)


def test_optimizers_on_several_threads_share_the_pool(kernel):
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        results = list(threads.map(train, [OPTIMIZERS["adamw"]] * 3))
    assert results == [train(OPTIMIZERS["adamw"])] * 3


FORK = """
import os, numpy as np
from trainmod.optim import SGD, fused
fused.threads = lambda: 3
weight = np.zeros(1 << 20, np.float32)
optimizer, gradients = SGD({"w": weight}, 1), {"w": np.ones_like(weight)}
optimizer.step(gradients)
child = os.fork()
for _ in range(20):
    optimizer.step(gradients)
assert (weight == -21).all()
assert not child or os.waitpid(child, 0)[1] == 0
"""


def test_a_forked_child_goes_on_updating(kernel):
    subprocess.run([sys.executable, "-c", FORK], check=True, timeout=120)
