"""The C, C++ and Node clients, built and run for real, against the Python loop's losses."""

import functools
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import trainmod
from tests.support import ROOT

pytestmark = pytest.mark.clients

BATCH, RATE = 32, 3e-3
BACKENDS = {"c": "onnxruntime", "cpp": "executorch", "node": "onnxruntime", "arm": "onnxruntime"}


class Net(nn.Module):
    """The example's inputs and outputs, with frozen weights, BatchNorm and dropout besides."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Conv2d(1, 8, 3).requires_grad_(False),
            nn.BatchNorm2d(8),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(8 * 6 * 6, 64).requires_grad_(False),
            nn.Dropout(0.2),
            nn.Linear(64, 10),
        )

    def forward(self, image, label):
        logits = self.layers(image)
        return nn.functional.cross_entropy(logits, label), logits


def examples(count, seed):
    generator = np.random.default_rng(seed)
    labels = generator.integers(10, size=count)
    images = generator.random((count, 64)) + 3 * np.eye(64)[labels * 6]
    return images.reshape(-1, 1, 8, 8).astype(np.float32), labels


TRAIN, TEST = examples(12 * BATCH + 7, seed=0), examples(50, seed=1)


def python_loop(path):
    """Two epochs: each one's losses and right guesses, and the last weights and buffers."""
    epochs = []
    with trainmod.load(path, seed=0) as module:
        optimizer = trainmod.optim.AdamW(module.named_parameters(), lr=RATE)
        for _ in range(2):
            losses = []
            for at in range(0, len(TRAIN[1]), BATCH):
                batch = [array[at : at + BATCH] for array in TRAIN]
                losses.append(float(module.execute_forward_backward("forward", batch)[0]))
                optimizer.step(module.named_gradients())
            guesses = [module.predict("forward", (x[None],))[0].argmax() for x in TEST[0]]
            epochs.append((losses, (np.array(guesses) == TEST[1]).sum()))
        state = {**module.named_parameters(), **module.named_buffers()}
        return epochs, {name: array.copy() for name, array in state.items()}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """For a backend: the clients' folder, and the ordinary export of the same model."""

    @functools.cache
    def export(backend):
        folder = tmp_path_factory.mktemp(backend)
        for name, (images, labels) in (("train", TRAIN), ("test", TEST)):
            images.tofile(folder / f"{name}_images.bin")
            labels.tofile(folder / f"{name}_labels.bin")
        example = tuple(torch.from_numpy(array[:BATCH]) for array in TRAIN)
        rows = {0: torch.export.Dim("batch", max=BATCH)}
        options = {"output_names": ("loss", "logits"), "dynamic_shapes": (rows, rows)}
        trainmod.export_standalone(Net(), example, folder / "model", backend=backend, **options)
        assert list((folder / "model").glob("weights.*"))
        ordinary = tmp_path_factory.mktemp("ordinary") / "model"
        return folder, trainmod.export(Net(), example, ordinary, backend=backend, **options)

    return export


@pytest.fixture(
    scope="module", params=["c", "cpp", "node", pytest.param("arm", marks=pytest.mark.arm)]
)
def client(request, tmp_path_factory):
    """Its backend, and a function that runs it. What is missing fails: the Makefile gets it."""
    name, built = request.param, tmp_path_factory.mktemp("built")
    if name == "node":
        command = ["node", ROOT / "examples/node/train.mjs"]
    elif name == "arm":
        command = [ROOT / ".venv-arm/train-c"]
    else:
        (executorch,) = (ROOT / ".venv-executorch").glob("lib/*/site-packages/executorch")
        make = ["make", "-f", ROOT / "examples/native/Makefile", f"train-{name}"]
        strict = "-O1 -Wall -Werror"
        variables = {"EXECUTORCH": str(executorch), "CFLAGS": strict, "CXXFLAGS": strict}
        subprocess.run(make, cwd=built, env=os.environ | variables, check=True)
        command = [built / f"train-{name}"]

    def run(folder, status=0):
        done = subprocess.run([*command, folder], capture_output=True, text=True, timeout=600)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return BACKENDS[name], run


@pytest.fixture
def folder(client, exported, tmp_path):
    return shutil.copytree(exported(client[0])[0], tmp_path / "app")


def test_it_trains_saves_resumes_and_predicts_as_python_does(client, exported, folder, tmp_path):
    backend, run = client
    ordinary = exported(backend)[1]
    epochs, expected = python_loop(ordinary)
    for losses, right in epochs:
        output = run(folder)
        printed = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
        np.testing.assert_allclose(printed, losses, rtol=1e-4)
        assert f"right {right} of 50" in output
    assert right > 20

    checkpoint = tmp_path / "run.safetensors"
    trainmod.state_to_checkpoint(folder / "model", folder / "saved.bin", checkpoint)
    with trainmod.load(ordinary) as module:
        trainmod.load_checkpoint(checkpoint, module)
        for name, array in {**module.named_parameters(), **module.named_buffers()}.items():
            np.testing.assert_allclose(array, expected[name], rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("fault", ["a short state", "another state", "label 10", "label -1"])
def test_bad_input_fails_the_run_and_leaves_the_saved_state(client, folder, fault):
    state = np.fromfile(folder / "model/state.bin", np.float32)
    state = {"a short state": state[:-1], "another state": np.ones_like(state)}.get(fault, state)
    state.tofile(folder / "saved.bin")
    if fault.startswith("label"):
        labels = TRAIN[1].copy()
        labels[BATCH + 3] = int(fault.split()[1])
        labels.tofile(folder / "train_labels.bin")
    output = client[1](folder, status=1)
    assert len(re.findall(r"^loss ", output, re.MULTILINE)) == fault.startswith("label")
    assert (folder / "saved.bin").read_bytes() == state.tobytes()


@pytest.mark.parametrize("client", ["c", "cpp"], indirect=True)
def test_it_learns_the_digits_that_the_example_exports(client, tmp_path):
    backend, run = client
    script = ROOT / "examples/standalone.py"
    subprocess.run([sys.executable, script, tmp_path, "--backend", backend], check=True)
    for _ in range(3):
        output = run(tmp_path)
    assert int(re.search(r"right (\d+) of 360", output)[1]) > 0.9 * 360
