"""The federated example, on a real SuperLink and both kinds of runtime."""

import contextlib
import os
import re
import subprocess
import sys
import time

import pytest
from safetensors.numpy import load_file

from tests.support import ROOT

pytestmark = pytest.mark.examples

SECONDS = 1200


def running(processes):
    """Each process that has not ended, with its command."""
    import psutil

    commands = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                commands[process] = " ".join(process.cmdline())
    return commands


def descendants(process):
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        return set(process.children(recursive=True))
    return set()


def test_the_others_finish_when_a_device_is_killed_in_a_round(tmp_path):
    import psutil

    log = tmp_path / "log"
    command = [sys.executable, ROOT / "examples" / "federated.py", "--rounds", "3"]
    command += ["--backend", "onnxruntime", "--backend", "executorch", "--output", "model"]
    environment = os.environ | {"FLWR_LOG_LEVEL": "WARNING"}
    with log.open("w") as file:
        script = psutil.Popen(
            command, cwd=tmp_path, env=environment, stdout=file, stderr=subprocess.STDOUT
        )
    started, victim, first_round = {script}, None, set()
    deadline = time.monotonic() + SECONDS
    try:
        while script.poll() is None and time.monotonic() < deadline:
            time.sleep(0.25)
            started |= descendants(script)
            if victim is None and (found := re.search(r"device 3: .* (\d+)\n", log.read_text())):
                victim = psutil.Process(int(found[1]))
            if victim is not None:
                # A SuperNode runs each round in a new process.
                commands = running(descendants(victim))
                this_round = {key for key in commands if "flwr-clientapp" in commands[key]}
                first_round = first_round or this_round
                if this_round and this_round.isdisjoint(first_round):
                    victim.kill()
        while (left := running(started)) and time.monotonic() < deadline:
            deadline = min(deadline, time.monotonic() + 30)
            time.sleep(0.25)
    finally:
        for process in running(started):
            process.kill()

    output = log.read_text()
    assert script.returncode == 0, output
    assert not left
    assert re.findall(r"round \d: (\d) devices", output) == ["3", "2", "2"], output
    assert "deprecat" not in output.lower(), output
    assert float(re.search(r"federated ([\d.]+)%", output)[1]) > 95

    # Each round is two epochs of 15 batches, and only the devices' buffers ever count them.
    saved = load_file(tmp_path / "model")
    assert saved["layers.3.num_batches_tracked"] == 3 * 2 * 15
    assert saved["layers.3.running_mean"].all()
