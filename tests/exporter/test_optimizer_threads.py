"""An optimizer uses the threads that its weights' module was loaded with."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import trainmod
from tests.support import SUFFIXES
from trainmod.optim import fused

# The pool is one for the process, and only grows.
CHILD = """
import os, sys, numpy as np, trainmod
modules = {n: trainmod.load(sys.argv[1], threads=n) for n in (1, 3, 5)}
weights = {n: module.named_parameters()["weight"] for n, module in modules.items()}
for chosen in [{"a": weights[1]}, {"a": weights[5], "b": weights[3][1:]}, {"a": weights[5]}]:
    optimizer = trainmod.optim.SGD(chosen, 0.1)
    before = len(os.listdir("/proc/self/task"))
    optimizer.step({name: np.ones_like(weight) for name, weight in chosen.items()})
    print(len(os.listdir("/proc/self/task")) - before)
"""


class Wide(nn.Linear):
    def forward(self, x):
        return super().forward(x).sum()


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_an_update_starts_as_many_workers_as_load_allows(backend, tmp_path):
    if not fused.COMPILED and not os.environ.get("CI"):
        pytest.skip("the kernel was not compiled")
    path = tmp_path / f"wide{SUFFIXES[backend]}"
    trainmod.export(Wide(512, 512), (torch.ones(1, 512),), path, verify=False)
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    started = subprocess.check_output([sys.executable, "-c", CHILD, path], env=environment)
    assert started.split() == [b"0", b"2", b"2"]
