"""Trying another tool's artifact in a child process, before this one risks it.

Such a file has no checksum, and a runtime may crash or loop on a damaged one. The child only tells
whether a call ends in good order: its results and errors come from the call made here afterwards.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, ClassVar

from trainmod.arrays import Array
from trainmod.backends import trial_worker
from trainmod.backends.trial_worker import HookCall, TrialRequest
from trainmod.errors import ArtifactError
from trainmod.module.training_module import TrainingModule

# A call has hung once it takes this long, and this much more for each byte that it works on.
SECONDS = 30.0
SECONDS_PER_BYTE = 2e-6

_START = (
    f"import sys; sys.path[:] = sys.argv[1:]; from {trial_worker.__name__} import serve; serve()"
)
_ENVIRONMENT = {
    # The worker forks, so no library may start threads as it is imported.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc then fills new and freed memory, so that a stray read of either fails every time.
    "MALLOC_PERTURB_": "165",
}


class Trial:
    """The trials of one artifact, which `build(*arguments)` loads as a module.

    `build`, its arguments and `import_runtime` are pickled. `build` may make a `Trial` of its own,
    which does nothing in the child. `size` is about how many bytes the loaded artifact works on.
    """

    def __init__(
        self,
        name: str,
        build: Callable[..., TrainingModule],
        arguments: tuple[Any, ...],
        *,
        import_runtime: Callable[[], object],
        size: int,
    ) -> None:
        self._name, self._size = name, size
        self._request = TrialRequest(import_runtime, build, arguments, call=None, seconds=0)
        self._passed: set[Hashable] = set()
        self._possible = not trial_worker.serving

    def load(self) -> None:
        """Raise `ArtifactError` if loading the artifact ends a child, or hangs it."""
        if self._possible:
            self._try("loading it", None, ())

    def step(self, module: TrainingModule, method: str, inputs: list[Array]) -> None:
        """The same for `module._step`, until a step of this method has passed."""
        if self._possible and method not in self._passed:
            call = HookCall(module._state(), "_step", (method, inputs))
            if self._try(f"a step of method {method!r} on this batch", call, inputs):
                self._passed.add(method)

    def infer(
        self,
        module: TrainingModule,
        method: str,
        inputs: dict[str, Array],
        outputs: tuple[str, ...],
    ) -> None:
        """The same for `module._infer`, until it has passed for these outputs."""
        if self._possible and (method, outputs) not in self._passed:
            call = HookCall(module._state(), "_infer", (method, inputs, outputs))
            if self._try(f"evaluating method {method!r} on this batch", call, inputs.values()):
                self._passed.add((method, outputs))

    def _try(self, doing: str, call: HookCall | None, inputs: Iterable[Array]) -> bool:
        """Whether the call returned. One that raised has not run the whole graph."""
        size = self._size + sum(array.nbytes for array in inputs)
        seconds = SECONDS + SECONDS_PER_BYTE * size
        status = _Worker.ask(self._request._replace(call=call, seconds=seconds))
        if status is None:
            warnings.warn(
                f"{self._name} is from another tool, and no child Python could be started to try "
                "it in. If it is damaged, it may crash this process.",
                stacklevel=2,
            )
        if status is None or status == trial_worker.LOAD_RAISED:
            # If it loads here all the same, it needs something that only this process has.
            self._possible = False
        elif status not in (trial_worker.RETURNED, trial_worker.CALL_RAISED):
            raise ArtifactError(
                f"{self._name} is damaged, or more than the runtime can run: in a child process, "
                f"{doing} {_ending(status, seconds)}. Copy it again, or export the model with "
                "trainmod.export."
            )
        return status == trial_worker.RETURNED


def _ending(status: int, seconds: float) -> str:
    if status == trial_worker.HUNG:
        return f"did not end within {seconds:.0f} seconds"
    if -status == getattr(signal, "SIGKILL", None):
        return "was killed, probably for want of memory"
    if -status in signal.valid_signals():
        return f"crashed the runtime ({signal.strsignal(-status)})"
    return f"crashed the runtime (exit status {status})"


class _Worker:
    """A fresh interpreter, kept while trials follow each other so that it starts only once."""

    _lock = threading.Lock()
    _process: ClassVar[subprocess.Popen[bytes] | None] = None
    # A forked process's copies of its parent's workers, which it may neither use nor wait for.
    _inherited: ClassVar[list[object]] = []

    @classmethod
    def ask(cls, request: TrialRequest) -> int | None:
        """The trial's exit status, or None if no interpreter would begin it."""
        with cls._lock:
            # It is put back only between requests, so an interrupt leaves no answer unread.
            process, cls._process = cls._process, None
            try:
                pythons = _interpreters()
                while process is None or not _begin(process, request):
                    _stop(process)
                    if not pythons:
                        return None
                    process = _start(pythons.pop(0))
                answer = _answer(process)
                status = process.wait() if answer is None else int(answer)
                cls._process = process
                return status
            finally:
                if cls._process is None:
                    _stop(process)

    @classmethod
    def stop(cls) -> None:
        process, cls._process = cls._process, None
        _stop(process)

    @classmethod
    def after_fork(cls) -> None:
        cls._inherited.append(cls._process)
        cls._lock, cls._process = threading.Lock(), None


atexit.register(_Worker.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Worker.after_fork)


def _interpreters() -> list[str]:
    """Programs that may be this Python. In a frozen or embedding app, sys.executable is the app."""
    own = [sys.executable] if sys.executable and not getattr(sys, "frozen", False) else []
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    name = "python.exe" if os.name == "nt" else f"bin/python{version}"
    installed = [os.path.join(prefix, name) for prefix in (sys.exec_prefix, sys.base_exec_prefix)]
    named = [path for path in own if Path(path).name.lower().startswith("python")]
    return list(dict.fromkeys(named + installed))


def _start(python: str) -> subprocess.Popen[bytes] | None:
    try:
        folders = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        package = sys.modules[__name__.partition(".")[0]]
        if (root := os.path.dirname(package.__path__[0])) not in folders:
            folders.insert(0, root)
        return subprocess.Popen(
            [python, "-c", _START, *folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT,
            start_new_session=True,  # so that Ctrl-C at a terminal does not look like a crash
        )
    except OSError:
        return None


def _begin(process: Any, request: TrialRequest) -> bool:
    """Send `request`, and tell whether the worker took it up. An idle one may have left."""
    if process.poll() is not None:
        return False
    try:
        pickle.dump(request, process.stdin, pickle.HIGHEST_PROTOCOL)
        process.stdin.flush()
    except BrokenPipeError:
        return False
    return _answer(process) is not None


def _answer(process: Any) -> bytes | None:
    """The worker's next answer, passing over what else was printed as it started."""
    for line in process.stdout:
        if line.startswith(trial_worker.ANSWER):
            return bytes(line.removeprefix(trial_worker.ANSWER))
    return None


def _stop(process: Any) -> None:
    if process is None:
        return
    if process.poll() is None:
        with contextlib.suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(process.pid, signal.SIGKILL)  # with any trial that it has forked
            else:
                process.kill()
    process.wait()
    for pipe in (process.stdin, process.stdout):
        with contextlib.suppress(OSError):
            pipe.close()
