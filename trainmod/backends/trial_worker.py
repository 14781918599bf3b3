"""The child's side of `trial.py`: a fresh interpreter that runs requests from its standard input.

On Linux it imports the runtime once, and forks for each trial. Elsewhere it runs one and exits.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import pickle
import select
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from trainmod.arrays import Array
from trainmod.module.training_module import TrainingModule

# A trial's exit statuses; any other is a crash. HUNG is the one that faulthandler exits with.
RETURNED, CALL_RAISED, LOAD_RAISED, HUNG = 70, 71, 72, 1
# What starts a line that is meant for the parent.
ANSWER = b"trainmod trial: "
_IDLE_SECONDS = 20

serving = False


class HookCall(NamedTuple):
    """A hook of `TrainingModule`, to call once the weights and buffers are those in `state`."""

    state: dict[str, Array]
    hook: str
    arguments: tuple[Any, ...]


class TrialRequest(NamedTuple):
    import_runtime: Callable[[], object]
    build: Callable[..., TrainingModule]
    arguments: tuple[Any, ...]
    call: HookCall | None
    seconds: float


def serve() -> NoReturn:
    """For each request, answer once as it begins and once with its exit status."""
    global serving
    serving = True
    answers = os.dup(1)
    os.dup2(2, 1)
    _become_expendable()
    try:
        while True:
            request = pickle.load(sys.stdin.buffer)
            request.import_runtime()
            os.write(answers, b"\n" + ANSWER + b"begun\n")
            if sys.platform != "linux" or (child := os.fork()) == 0:
                os._exit(_run(request))
            del request
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            os.write(answers, ANSWER + b"%d\n" % status)
            if not select.select([sys.stdin], [], [], _IDLE_SECONDS)[0]:
                break
    finally:
        os._exit(2)


def _become_expendable() -> None:
    """Leave no core dump, and be the first to go when memory runs out."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there is no status
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _run(request: TrialRequest) -> int:
    faulthandler.dump_traceback_later(request.seconds, exit=True)
    gc.freeze()  # so that the collection below visits only what the trial made
    status = _load_and_call(request)
    gc.collect()  # a corrupt heap may show only when it is freed
    return status


def _load_and_call(request: TrialRequest) -> int:
    status = LOAD_RAISED
    with contextlib.suppress(Exception), request.build(*request.arguments) as module:
        status = CALL_RAISED
        if (call := request.call) is not None:
            for fqn, array in module._state().items():
                array[...] = call.state[fqn]
            # What the first run overwrites may show only in the second.
            for _ in range(2):
                getattr(module, call.hook)(*call.arguments)
        status = RETURNED
    return status
