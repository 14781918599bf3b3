"""Sessions after a fork, without the runtime's private names, and on a device."""

import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import trainmod
from tests.onnxruntime import programs
from tests.support import ROOT
from trainmod.backends.onnxruntime import opening, runtime
from trainmod.backends.onnxruntime.format import single_file

FORKING = """
import gc, os, signal, sys
import numpy as np
import trainmod

module = trainmod.load(sys.argv[1], threads=4)
batch = np.arange(5), np.ones((5, 3), np.float32)
loss = module.execute_forward_backward("forward", batch)[0]
module.evaluate("forward", batch)
for action in ("exit", "close", "drop", "step"):
    if (child := os.fork()) == 0:
        signal.alarm(15)
        if action == "step":
            assert module.execute_forward_backward("forward", batch)[0] == loss
            module.evaluate("forward", batch)
        elif action == "close":
            module.close()
        elif action == "drop":
            del module
            gc.collect()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0, action
assert module.execute_forward_backward("forward", batch)[0] == loss
"""


@pytest.fixture
def write(tmp_path):
    programs.required("onnxruntime")

    def write(program):
        single_file.write(program, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


@pytest.fixture
def device(request):
    providers = request.config.getoption("providers")
    if not providers:
        pytest.skip("needs --providers, as in .ci/webgpu")
    return providers[0]


def assert_trains(module, program, sizes, rows=10):
    weights = module.named_parameters()
    for seed, size in enumerate(sizes):
        batch = programs.batch(size, rows, seed)
        loss, y, gradients = programs.expected(program, weights, *batch)
        outputs = module.execute_forward_backward("forward", batch)
        assert_allclose(outputs[0], loss, rtol=1e-4)
        assert_allclose(outputs[1], y, atol=1e-4)
        for fqn, gradient in module.named_gradients().items():
            assert_allclose(gradient, gradients[fqn], atol=1e-4)
            weights[fqn] -= 0.1 * gradient
    assert module.named_buffers()["steps"] == len(sizes)


def test_a_forked_child_exits_closes_and_steps(write):
    path = write(programs.build())
    subprocess.run([sys.executable, "-c", FORKING, path], check=True, cwd=ROOT)


class PublicOnly:
    """A real object of the runtime, whose private attributes cannot be read."""

    def __init__(self, wrapped):
        self.wrapped = wrapped

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.wrapped, name)


@pytest.mark.parametrize(("declared", "sizes"), [("n", [5, 2]), (5, [5, 5]), (9000, [9000] * 2)])
def test_training_needs_no_private_attribute_of_a_session(write, monkeypatch, declared, sizes):
    program = programs.build(batch_size=declared)
    module = trainmod.load(write(program))
    ort = runtime.package()
    opened = ort.InferenceSession
    monkeypatch.setattr(ort, "InferenceSession", lambda *a, **k: PublicOnly(opened(*a, **k)))
    assert_trains(module, program, sizes)


def test_another_tools_folder_trains_or_asks_for_the_training_build(shared):
    programs.required("onnxruntime-training")
    folder = shared / "data" / "seizureguard"
    if hasattr(runtime.package().capi._pybind_state, "Module"):
        assert trainmod.load(folder).named_parameters()
    else:
        with pytest.raises(trainmod.BackendUnavailableError, match=r"another tool.*training build"):
            trainmod.load(folder)


def test_the_device_does_the_products(write, device, monkeypatch, tmp_path):
    settings_for = opening.session_options

    def profiled(*arguments):
        settings = settings_for(*arguments)
        settings.enable_profiling = True
        settings.profile_file_prefix = str(tmp_path / "profile")
        return settings

    monkeypatch.setattr(opening, "session_options", profiled)
    program = programs.build()
    module = trainmod.load(write(program))
    assert_trains(module, program, [5, 5, 2])
    with open(module._steps["forward"][0].session.end_profiling()) as file:
        nodes = [event.get("args") or {} for event in json.load(file)]
    products = [node for node in nodes if node.get("op_name") in ("MatMul", "Gemm")]
    assert {node["provider"] for node in products if "provider" in node} == {device}


def test_frozen_weights_stay_on_the_device(write, device, monkeypatch):
    monkeypatch.setattr(opening, "_PACK_UP_TO", 0)
    program = programs.build(rows=20_000)
    program.constants["table"] = program.constants["table"].astype(np.float32)
    module = trainmod.load(write(program))
    assert_trains(module, program, [5, 5], rows=20_000)
    batch = programs.batch(rows=20_000)
    before = module.execute_forward_backward("forward", batch)[1]
    module._program.constants["table"][...] = 0  # which a copy at each step would pass on
    assert_array_equal(module.execute_forward_backward("forward", batch)[1], before)


def test_a_device_refuses_an_index_that_only_the_run_finds(write, device):
    program = programs.build()
    program.constants["table"] = program.constants["table"][:4].astype(np.float32)
    module = trainmod.load(write(program))
    with pytest.raises(trainmod.InputError, match="out of range"):
        module.execute_forward_backward("forward", (np.arange(5), programs.batch()[1]))
    assert module.named_buffers()["steps"] == 0


def test_a_process_on_a_device_exits_cleanly_and_its_forked_child_is_told(write, device):
    script = (
        "import os, signal, sys, trainmod\n"
        "module = trainmod.load(sys.argv[1], providers=sys.argv[2])\n"
        "step = lambda: module.execute_forward_backward('forward', ([1], [[0, 0, 0]]))\n"
        "step()\n"
        "if (child := os.fork()) == 0:\n"
        "    signal.alarm(15)\n"
        "    try:\n"
        "        step()\n"
        "    except trainmod.StateError as error:\n"
        "        module.close()\n"
        "        os._exit('spawn' not in str(error))\n"
        "    os._exit(1)\n"
        "assert os.waitpid(child, 0)[1] == 0\n"
    )
    command = [sys.executable, "-c", script, write(programs.build()), device]
    subprocess.run(command, check=True, cwd=ROOT)
