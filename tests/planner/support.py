"""Measuring the private memory that training adds to a process, from outside it."""

import os
import re
import select
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trainmod
from tests.support import ROOT

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def _private(pid):
    _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def measured_peak(path, *batches, evaluates=True, threads=1, python=sys.executable):
    """The most private bytes that loading `path` and running these batches adds to a process."""
    files = [f"{path}.{number}.npz" for number in range(len(batches))]
    for file, batch in zip(files, batches, strict=True):
        np.savez(file, *map(np.asarray, batch))
    options = [str(threads), "evaluate" if evaluates else ""]
    command = [python, "-m", "tests.planner.child", path, *options, *files]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout.readline() == b"ready\n"
        before = peak = _private(child.pid)
        child.stdin.write(b"\n")
        child.stdin.flush()
        while not select.select([child.stdout], [], [], 0.002)[0]:
            peak = max(peak, _private(child.pid))
        assert child.stdout.readline() == b"done\n"
        return max(peak, _private(child.pid)) - before


def least_budget(model, batch, path, **options):
    """The figure in the error for a budget that is too small."""
    with pytest.raises(trainmod.ExportError, match="max_memory") as raised:
        trainmod.export(model, batch, path, max_memory=1, **options)
    return int(re.search(r"Pass max_memory=(\d+)", str(raised.value))[1])


def planned_peak(path):
    with trainmod.load(path) as module:
        return module._manifest.planned_peak
