"""A folder of artifacts and PyTorch's answers, each made when a test first asks for it."""

import fcntl
import importlib
import importlib.util
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import trainmod
from tests.support import SUFFIXES

STEPS = 20

# These names and options mean the same in torch.optim and trainmod.optim.
OPTIMIZERS = {"SGD": {"lr": 0.05, "momentum": 0.9}, "AdamW": {"lr": 0.01}}


@dataclass
class Step:
    """A batch, and what the untrained model gives for it."""

    method: str
    inputs: tuple
    outputs: dict
    gradients: dict
    eval_outputs: dict


@dataclass
class Run:
    """Training on every step's batch in turn, with one optimizer for each method."""

    losses: list
    parameters: dict  # by method
    buffers: dict
    eval_outputs: dict  # afterwards, for the first batch


@dataclass
class Answers:
    input_names: dict  # by method, as are the next two
    feedback: dict
    parameters: dict
    buffers: dict
    steps: list[Step]
    runs: dict[str, Run]


@dataclass
class Case(Answers):
    """A model's answers, with its artifact for one backend. Tests share the file: copy to write."""

    backend: str
    path: Path

    @property
    def batch(self):
        return self.steps[0].inputs

    @property
    def batches(self):
        return [step.inputs for step in self.steps]

    @property
    def suffix(self):
        return SUFFIXES[self.backend]

    def load(self, **options):
        return trainmod.load(self.path, **options)

    def copy_to(self, folder, stem="model"):
        return copy(self.path, folder / f"{stem}{self.suffix}")


def copy(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, destination)
    return destination


class Recordings:
    def __init__(self, folder):
        self.folder = folder
        self.failures = {}

    def case(self, name, backend):
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / f"{name}.lock", "w") as lock:  # workers share the folder
            fcntl.flock(lock, fcntl.LOCK_EX)
            return self._case(name, backend)

    def _case(self, name, backend):
        answers = self.folder / name / "answers.pickle"
        path = self.folder / name / backend / f"model{SUFFIXES[backend]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        if not answers.exists():
            answers.write_bytes(pickle.dumps(self.oracle().answers(name)))
        if path in self.failures:
            pytest.fail(f"exporting {name} failed: {self.failures[path]}", pytrace=False)
        if not path.exists():
            try:
                self.oracle().export(name, path)
            except Exception as error:
                self.failures[path] = repr(error)
                raise
        return Case(**vars(pickle.loads(answers.read_bytes())), backend=backend, path=path)

    def standalone(self, name, backend, optimizer):
        """The folder from `export_standalone` for this model, with one of `OPTIMIZERS`."""
        folder = self.folder / name / backend / f"standalone-{optimizer}"
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(self.folder / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                self.oracle().export_standalone(name, folder, backend, optimizer)
        return folder

    def oracle(self):
        if importlib.util.find_spec("torch") is None:
            pytest.fail(
                f"{self.folder} lacks a recording, and making one needs torch. Run this suite "
                "with the same --recordings folder where torch is installed first.",
                pytrace=False,
            )
        return importlib.import_module("tests.conformance.oracle")
