"""A child process that takes calls, under a memory cap and a time limit."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import ROOT, THREADS

_POLL_SECONDS = 0.1
_MACHINE_RESERVE_MB = 1000


class WorkerError(Exception):
    """The worker raised, died or passed a limit, and has been ended."""


class MachineFullError(Exception):
    """Memory ran short within the cap, which says nothing about the contender."""


@dataclass(frozen=True)
class Limits:
    """Resident memory of a worker with its descendants, and the length of any one call."""

    gigabytes: float = 10
    seconds: float = 600


def megabytes(field: str, source: str = "self/status") -> float:
    """A size from a table under /proc, such as `VmRSS` or its high-water mark `VmHWM`."""
    with contextlib.suppress(OSError):
        for line in Path("/proc", source).read_text().splitlines():
            if line.startswith(field + ":"):
                return int(line.split()[1]) * 1024 / 1e6
    return 0.0


def _family(pid: int) -> list[int]:
    pids = [pid]
    with contextlib.suppress(OSError):  # it may end while we look
        for thread in os.listdir(f"/proc/{pid}/task"):
            for child in Path(f"/proc/{pid}/task/{thread}/children").read_text().split():
                pids += _family(int(child))
    return pids


class Worker:
    """`call("package.module:name")` runs a function there, and `call("name")` a method of the
    object that `create` made. The process is stopped between calls, so that its thread pools
    cannot spin while another is timed.
    """

    def __init__(
        self,
        limits: Limits,
        log: Path,
        *,
        python: str | Path = sys.executable,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._limits = limits
        log.parent.mkdir(parents=True, exist_ok=True)
        variables = {
            **os.environ,
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": str(THREADS),
            "MKL_NUM_THREADS": str(THREADS),
            "OPENBLAS_NUM_THREADS": str(THREADS),
            "HF_HUB_OFFLINE": "1",
            "ORT_DISABLE_TELEMETRY": "1",  # the stock build otherwise starts an uploader on import
            **(environment or {}),
        }
        self.started = time.monotonic()
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.serve"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                cwd=log.parent,  # some exporters leave temporary files where they run
                env=variables,
            )
        self.pid = self._process.pid

    def create(self, name: str, /, **arguments: Any) -> None:
        self._request({"name": name, "arguments": arguments, "keep": True})

    def call(self, name: str, /, **arguments: Any) -> Any:
        return self._request({"name": name, "arguments": arguments, "keep": False})

    def close(self) -> None:
        if self._process.poll() is None:
            for pid in _family(self.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, request: dict[str, Any]) -> Any:
        try:
            reply = self._exchange(json.dumps(request, default=str))
            if "error" in reply:
                raise WorkerError(reply["error"])
        except BaseException:
            self.close()
            raise
        self._process.send_signal(signal.SIGSTOP)
        return reply["value"]

    def _exchange(self, request: str) -> dict[str, Any]:
        process, limits = self._process, self._limits
        assert process.stdin and process.stdout
        process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # the read below reports a death
            process.stdin.write(request.encode() + b"\n")
            process.stdin.flush()
        deadline = time.monotonic() + limits.seconds
        while True:
            ready = select.select([process.stdout], [], [], _POLL_SECONDS)[0]
            resident = sum(megabytes("VmRSS", f"{pid}/status") for pid in _family(self.pid))
            if resident > limits.gigabytes * 1000:
                raise WorkerError(f"passed the memory cap of {limits.gigabytes:g} GB")
            if ready:
                break
            if megabytes("MemAvailable", "meminfo") < _MACHINE_RESERVE_MB:
                raise MachineFullError(
                    f"the machine ran short of memory with a worker at {resident / 1000:.1f} GB: "
                    "lower --memory-cap, or choose fewer --contenders"
                )
            if time.monotonic() > deadline:
                raise WorkerError(f"passed the time limit of {limits.seconds:g} s")
        if line := process.stdout.readline():
            return json.loads(line)
        status = process.wait()
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        raise WorkerError(f"the process died ({cause})")
