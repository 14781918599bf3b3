"""Comparisons and small loops that the tests share."""

import importlib.util
import re
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import trainmod
from tests.conformance.recordings import OPTIMIZERS
from tests.support import ROOT


def assert_close(actual, expected, *, tolerance=1e-4):
    """Names, order and shapes match, and each error is small beside its array's largest entry."""
    assert list(actual) == list(expected)
    floor = 1e-6 * max((np.abs(array).max() for array in expected.values()), default=0)
    for name, array in expected.items():
        assert actual[name].shape == array.shape, name
        if array.dtype.kind != "f":
            np.testing.assert_array_equal(actual[name], array, err_msg=name, strict=True)
            continue
        allowed = max(tolerance * np.abs(array).max(), floor)
        np.testing.assert_allclose(
            actual[name], array, rtol=0, atol=allowed, equal_nan=False, err_msg=name
        )


def assert_outputs(outputs, expected):
    assert_close(dict(zip(expected, outputs, strict=True)), expected)


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, err_msg=name, strict=True)


def copied(arrays):
    return {name: array.copy() for name, array in arrays.items()}


def state(module):
    """A copy of every trained weight and updated buffer."""
    arrays = {}
    for method in module.method_names:
        arrays |= {**module.named_parameters(method), **module.named_buffers(method)}
    return copied(arrays)


def contents(path):
    """The bytes of a file, or of every file under a folder."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return {str(file.relative_to(path)): file.read_bytes() for file in files if file.is_file()}


@contextmanager
def refused(error_type, *words):
    """The block raises this error, with these words and no bare status code in its message."""
    with pytest.raises(error_type) as caught:
        yield
    message = str(caught.value)
    for word in words:
        assert re.search(word, message), message
    assert not re.search(r"\b0x[0-9a-fA-F]{1,2}\b", message), message


@contextmanager
def unchanged(module):
    before = state(module)
    yield
    assert_identical(state(module), before)


def optimizer_for(module, name="AdamW", method="forward", **options):
    kind = getattr(trainmod.optim, name)
    return kind(module.named_parameters(method), **(OPTIMIZERS[name] | options))


def train(module, batches, optimizer=None):
    optimizer = optimizer or optimizer_for(module)
    losses = []
    for batch in batches:
        losses.append(float(module.execute_forward_backward("forward", batch)[0]))
        optimizer.step(module.named_gradients())
    return losses


def replay(case, module, optimizer_name):
    """Do what `oracle.train` did, and return the losses."""
    optimizers = {key: optimizer_for(module, optimizer_name, key) for key in module.method_names}
    losses, outputs = [], ()
    for step in case.steps:
        fed = {at: outputs[name] for at, name in case.feedback[step.method].items() if outputs}
        inputs = [fed.get(at, given) for at, given in enumerate(step.inputs)]
        outputs = module.execute_forward_backward(step.method, inputs)
        optimizers[step.method].step(module.named_gradients(step.method))
        losses.append(float(outputs["loss"]))
    return losses


def run_stock(path, inputs):
    """Run an inference model, given its inputs by name, with its runtime's own interface."""
    if path.suffix == ".pte":
        from executorch.runtime import Runtime

        tensors = list(inputs.values())
        if importlib.util.find_spec("torch"):
            tensors = [*map(importlib.import_module("torch").from_numpy, tensors)]
        method = Runtime.get().load_program(path).load_method("forward")
        return [np.asarray(output).copy() for output in method.execute(tensors)]
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert [port.name for port in session.get_inputs()] == list(inputs)
    return session.run(None, inputs)


def in_memory(path):
    if path.is_file():
        return path.read_bytes()
    return trainmod.OrtArtifacts(
        checkpoint=(path / "checkpoint").read_bytes(),
        training_model=(path / "training_model.onnx").read_bytes(),
        eval_model=(path / "eval_model.onnx").read_bytes(),
    )


def inference_path(case, folder):
    return folder / f"deployed{case.suffix or '.onnx'}"


def run_python(*arguments):
    """Run another interpreter, for what could end this one, and return what it printed."""
    command = [sys.executable, "-X", "faulthandler", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout
