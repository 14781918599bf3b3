"""An interrupt at any point of a call loses no weight. This needs no torch."""

import itertools
import os
import sys

import pytest

import trainmod
from tests.conformance.checks import assert_identical, state
from tests.executorch.test_trials import BATCH, OURS, load
from trainmod.backends.executorch import runtime

# Not format/, which only computes bytes, and has too many places to try.
BACKEND_FOLDER = os.path.dirname(runtime.__file__)


def interrupted(call, point, error):
    """Run `call`, raising `error` at the point-th place in the backend where a signal could."""
    places = itertools.count()

    def profile(frame, event, _):
        in_backend = os.path.dirname(frame.f_code.co_filename) == BACKEND_FOLDER
        if in_backend and event in ("call", "c_return") and next(places) == point:
            raise error

    sys.setprofile(profile)
    try:
        call()
    except (error, trainmod.TrainmodError):
        return True
    finally:
        sys.setprofile(None)
    return next(places) > point


def step(module, folder):
    module.execute_forward_backward("forward", BATCH)


CALLS = {
    "step": step,
    "evaluate": lambda module, _: module.evaluate("forward", BATCH),
    "predict": lambda module, _: module.predict("forward", BATCH[:1]),
    "save": lambda module, folder: module.save(folder / "saved.pte"),
    "export_inference": lambda module, folder: module.export_inference(folder / "deployed.pte"),
}


def assert_goes_on(module, before, name, folder):
    assert_identical(state(module), before)
    assert module.execute_forward_backward("forward", BATCH)[0] == 14.5
    assert module.named_gradients()["layer.weight"] == 12
    if name == "save":
        with trainmod.load(module.save(folder / "saved.pte"), threads=1) as saved:
            assert_identical(state(saved), before)


@pytest.mark.parametrize(
    ("name", "error"), [*((name, KeyboardInterrupt) for name in CALLS), ("evaluate", MemoryError)]
)
def test_our_file(name, error, tmp_path):
    stderr = sys.stderr
    for point in itertools.count():
        with trainmod.load(OURS, threads=1) as module:
            module.named_parameters()["layer.weight"][...] = 3
            before = state(module)
            runtime.Pool.generation += 1  # as after a fork, every method must be loaded again
            if not interrupted(lambda: CALLS[name](module, tmp_path), point, error):
                break
            assert sys.stderr is stderr
            assert module.predict("forward", BATCH[:1])[0].tolist() == [[3], [6]]
            assert_goes_on(module, before, name, tmp_path)
    assert point > 3


@pytest.mark.parametrize("name", ["step", "save"])
def test_another_tools_file(name, tmp_path):
    with load() as module:
        step(module, tmp_path)
        module.named_parameters()["layer.weight"][...] = 3
        before = state(module)
        for point in itertools.count():
            runtime.Pool.generation += 1
            if not interrupted(lambda: CALLS[name](module, tmp_path), point, KeyboardInterrupt):
                break
            assert_goes_on(module, before, name, tmp_path)
    assert point > 3
