"""Another tool's file is tried in a child before it can end this process. This needs no torch."""

import contextlib
import os
import random
import sys

import numpy as np
import pytest

import trainmod
from tests.conformance.checks import refused
from tests.support import ROOT
from trainmod.backends import trial
from trainmod.backends.executorch import runtime
from trainmod.backends.executorch.format import container, external

# loss = mean((w * x - y) ** 2), with w = 2
OURS = ROOT / "tests" / "fixtures" / "executorch_v1.pte"
BATCH = np.array([[1.0], [2.0]]), np.array([[1.0], [1.0]])


def foreign(edit=None):
    """The fixture with no mark of ours, after `edit` has changed its method."""
    pte = container.read(OURS.read_bytes(), "the fixture")
    pte.named.clear()
    for index in pte.plan("forward")["inputs"]:
        pte.plan("forward")["values"][index]["val"][1]["extra_tensor_info"] = None
    if edit:
        edit(pte.plan("forward"))
    return pte


def append_bool(plan):
    plan["values"].append({"val": ("Bool", {"value": False})})
    return len(plan["values"]) - 1


def loop_for_ever(plan):
    jump = {"cond_value_index": append_bool(plan), "destination_instruction": 0}
    plan["chains"][0]["instructions"].append({"instr_args": ("JumpFalseCall", jump)})


def pass_a_bool_as_a_tensor(plan):
    plan["operators"].append({"name": "aten::neg", "overload": "out"})
    call = {"index": len(plan["operators"]) - 1, "args": [append_bool(plan)] * 3}
    plan["chains"][0]["instructions"].append({"instr_args": ("KernelCall", call)})


def load(edit=None):
    return trainmod.load(b"".join(container.pieces(foreign(edit))), threads=1)


def loss(module):
    return module.execute_forward_backward("forward", BATCH)[0]


@pytest.fixture
def requests(monkeypatch):
    """The trials that are run."""
    seen, ask = [], trial._Worker.ask
    monkeypatch.setattr(trial._Worker, "ask", lambda request: seen.append(request) or ask(request))
    return seen


def test_only_a_foreign_files_load_and_first_step_are_tried(requests, tmp_path):
    with trainmod.load(OURS) as module:
        assert (loss(module), requests) == (5, [])
    with load() as module:
        module.named_parameters()["layer.weight"][...] = 1
        assert [loss(module) for _ in range(3)] == [0.5] * 3
        assert module.named_gradients()["layer.weight"] == 2
        assert len(requests) == 2
        with trainmod.load(module.save(tmp_path / "saved.pte")) as saved:
            assert loss(saved) == 0.5


@pytest.mark.parametrize("form", ["bytes", "deleted file", "with a .ptd", "saved"])
def test_a_step_that_crashes_is_refused_each_time(form, tmp_path):
    pte, data = foreign(pass_a_bool_as_a_tensor), None
    if form == "with a .ptd":
        data = b"".join(external.move_out(pte, keep=()))
    source = b"".join(container.pieces(pte))
    if form == "deleted file":
        (tmp_path / "model.pte").write_bytes(source)
        source = tmp_path / "model.pte"
    if form == "saved":
        source = trainmod.load(source).save(tmp_path / "model.pte")
    with trainmod.load(source, data=data) as module:
        (tmp_path / "model.pte").unlink(missing_ok=True)
        for _ in range(2):
            with refused(trainmod.ArtifactError, "damaged", "step of method 'forward'", "crashed"):
                loss(module)
        assert module.named_parameters()["layer.weight"] == 2


def test_a_step_that_never_ends_is_refused(monkeypatch):
    with load(loop_for_ever) as module:
        monkeypatch.setattr(trial, "SECONDS", 0.2)
        with refused(trainmod.ArtifactError, "did not end"):
            loss(module)


@pytest.mark.parametrize(("build", "arguments"), [(os.abort, ()), (os._exit, (0,))])
def test_a_load_that_ends_the_child_is_refused(build, arguments):
    tried = trial.Trial("model.pte", build, arguments, import_runtime=runtime.bindings, size=0)
    with refused(trainmod.ArtifactError, "model.pte", "loading it crashed"):
        tried.load()


def test_an_interrupted_trial_leaves_no_answer_for_the_next(monkeypatch):
    def interrupt(process):
        raise KeyboardInterrupt

    with load() as sound, load(pass_a_bool_as_a_tensor) as damaged:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(trial, "_answer", interrupt)
            loss(sound)
        # The next worker must also be found when sys.executable is of no use.
        monkeypatch.setattr(sys, "executable", "")
        with refused(trainmod.ArtifactError, "crashed"):
            loss(damaged)
        assert loss(sound) == 5


def test_with_no_interpreter_to_start_it_warns_and_trains(monkeypatch, tmp_path):
    monkeypatch.setattr(trial._Worker, "_process", None)
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    for name in ("exec_prefix", "base_exec_prefix"):
        monkeypatch.setattr(sys, name, str(tmp_path))
    with pytest.warns(UserWarning, match="no child Python"):
        module = load()
    assert loss(module) == 5


@pytest.mark.parametrize("file", ["nvflare/xor_test_model.pte", "executorch/xor.pte"])
def test_one_damaged_byte_gives_a_result_or_an_error(shared, file):
    whole, draw = (shared / "data" / file).read_bytes(), random.Random(0)
    data = shared / "data" / "executorch" / "xor.ptd" if "executorch" in file else None
    steps = 0
    for _ in range(40):
        damaged = bytearray(whole)
        damaged[draw.randrange(len(whole))] ^= draw.randrange(1, 256)
        with (
            contextlib.suppress(trainmod.TrainmodError),
            trainmod.load(damaged, data=data) as module,
        ):
            inputs = [np.ones(spec.shape, spec.dtype) for spec in module.signature().inputs]
            module.execute_forward_backward("forward", inputs)
            steps += 1
    assert 0 < steps < 40
