"""The least that a runtime needs to run one of our files: one call, with everything bound."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import THREADS
from benchmarks.contenders import Contender
from benchmarks.contenders.ours import Ours
from benchmarks.workload import Batch


def _executorch(path: Path, batch: Batch) -> Callable[[], object]:
    import torch

    # isort: split
    from executorch.extension.pybindings import _portable_lib as runtime

    content = path.read_bytes()
    program = runtime._load_program_from_buffer(content)
    method, inputs = program.load_method("forward"), tuple(map(torch.from_numpy, batch))

    def call(_alive: object = (content, program)) -> None:  # the method owns neither
        method.set_inputs(inputs)
        method.execute()

    return call


def _onnx(path: Path) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    binding, arrays = session.io_binding(), []
    sides = (session.get_inputs(), binding.bind_input), (session.get_outputs(), binding.bind_output)
    for values, bind in sides:
        for value in values:
            element = value.type.removeprefix("tensor(").removesuffix(")")
            array = np.zeros(value.shape, "float32" if element == "float" else element)
            bind(value.name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
            arrays.append(array)
    # The native call, beneath the Python wrapper's own checks.
    call = functools.partial(session._sess.run_with_iobinding, binding._iobinding, None)
    call.alive = (session, binding, arrays)  # type: ignore[attr-defined]
    return call


def bare_call(contender: Contender) -> Callable[[], object]:
    assert isinstance(contender, Ours)
    if contender.backend == "executorch":
        return _executorch(contender.artifact, contender.workload.batch(0))
    path = contender.artifact
    return _onnx(path / "training_model.onnx" if path.is_dir() else path)
