"""The least that a runtime needs to run one of our files: one native call, with all bound."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.timing import median_seconds
from benchmarks.workload import Batch

Timer = Callable[[float], float]


def _executorch(path: Path, batch: Batch) -> Timer:
    import torch

    # isort: split
    from executorch.extension.pybindings import _portable_lib as runtime

    content = path.read_bytes()
    program = runtime._load_program_from_buffer(content)
    method, inputs = program.load_method("forward"), tuple(map(torch.from_numpy, batch))

    def timer(seconds: float, _alive: object = (content, program)) -> float:
        # A run may reuse its inputs' memory, so they are set each time, off the clock.
        return median_seconds(method.execute, seconds, before=lambda: method.set_inputs(inputs))

    return timer


def _only_live(kind: type) -> Any:
    (found,) = [thing for thing in gc.get_objects() if type(thing) is kind]
    return found


def _onnxruntime() -> Timer:
    import onnxruntime

    # The backend's own session: a second one, set up less well, would flatter the overhead.
    session, binding = _only_live(onnxruntime.InferenceSession), _only_live(onnxruntime.IOBinding)
    run, options = session._sess.run_with_iobinding, onnxruntime.RunOptions()
    return functools.partial(median_seconds, functools.partial(run, binding._iobinding, options))


def bare_timer(contender: Any) -> Timer:
    """For a contender of ours: repeats the bare call for so many seconds, and gives its median."""
    if contender.backend == "executorch":
        return _executorch(contender.artifact, contender.workload.batch(0))
    return _onnxruntime()
