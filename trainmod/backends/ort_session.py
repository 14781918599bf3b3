"""One ONNX Runtime session, bound to a module's own arrays."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainmod.arrays import Array, address, aligned_zeros
from trainmod.backends import Options, ort_runtime
from trainmod.cores import usable_cores
from trainmod.errors import ArtifactError, BackendUnavailableError, InputError
from trainmod.formats import onnx_edit as edit
from trainmod.formats import onnx_wire as wire
from trainmod.formats.blob import is_view
from trainmod.formats.manifest import Port
from trainmod.formats.onnx_graphs import LoadedProgram, Runnable
from trainmod.formats.ort_guards import GUARD
from trainmod.signature import quoted

# Up to this size, copying to or from an array that stays bound is quicker than binding a new one.
_COPY_BELOW = 64 << 10


def check_providers(providers: Sequence[Any] | None) -> None:
    available = ort_runtime.runtime().get_available_providers()
    for entry in providers or ():
        has_options = isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], dict)
        name = entry[0] if has_options else entry
        if not isinstance(name, str):
            raise InputError(
                f"each of providers must be a name or a (name, options) pair, but one is {entry!r}."
            )
        if name not in available:
            raise BackendUnavailableError(
                f"this ONNX Runtime has no provider {name!r}. Choose from {quoted(available)}, or "
                "install a build that has it."
            )


def _session_options(options: Options) -> Any:
    ort = ort_runtime.runtime()
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = options.threads or usable_cores()
    settings.log_severity_level = 4  # a failure is raised, and need not be printed as well
    # The nodes run in the file's order, and each tensor is freed after its last use. Planned reuse
    # keeps tensors longer, and a memory pattern is a second block beside what the first run used.
    settings.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    settings.enable_mem_reuse = False
    settings.enable_mem_pattern = False
    # Threads that spin on after a run would take the cores from the optimizer.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return settings


class Session:
    """Computes `outputs` from `inputs`, and fills `filled`: tensor name -> array of ours.

    An output's port is None if its shape is not known ahead.
    """

    def __init__(
        self,
        program: LoadedProgram,
        runnable: Runnable,
        inputs: Sequence[Port],
        outputs: Mapping[str, Port | None],
        filled: Mapping[str, Array],
        options: Options,
    ) -> None:
        ort = ort_runtime.runtime()
        model, needed = edit.pruned(runnable.model, [*outputs, *filled])
        graph = model.graph
        constants = {name: array for name, array in program.constants.items() if name in needed}
        # The runtime would copy an initializer, so mapped weights come in as inputs.
        fed = {name: array for name, array in program.state.items() if name in needed}
        fed |= {name: array for name, array in constants.items() if is_view(array)}
        names = [runnable.inputs[port.name] for port in inputs]
        graph.input.extend(map(edit.value_info, names, inputs))
        graph.input.extend(edit.value_info(n, edit.array_port(n, a)) for n, a in fed.items())
        for name in (*outputs, *filled):
            graph.output.add(name=name)
        inline = {name: array for name, array in constants.items() if name not in fed}
        data = b"".join(wire.pieces(model, inline))
        del model, graph
        try:
            self.session = ort.InferenceSession(
                data,
                _session_options(options),
                providers=list(options.providers or ["CPUExecutionProvider"]),
                enable_fallback=0,
            )
        except Exception as error:
            raise ArtifactError(
                f"ONNX Runtime {ort.__version__} cannot load this artifact's graph: "
                f"{_reason(error)}. If the files are not damaged, export the model again."
            ) from error
        self.session._model_bytes = None  # kept only for a change of providers

        self._blobs = program.blobs if len(inline) < len(constants) else []
        self._wrapper = self.session.io_binding()
        # The wrappers around these two cost several microseconds a call.
        self._binding = self._wrapper._iobinding
        self._run = self.session._sess.run_with_iobinding
        self._cpu = ort.OrtDevice.make("cpu", 0)._get_c_device()
        self._run_options = ort.RunOptions()
        self._run_options.log_severity_level = 4

        self._inputs = [(name, _staging(port)) for name, port in zip(names, inputs, strict=True)]
        self._outputs = [(name, port, _staging(port)) for name, port in outputs.items()]
        self._bound = fed, filled  # a bound address does not keep its array alive
        for name, array in (*fed.items(), *self._inputs):
            if array is not None:
                self._bind(self._binding.bind_input, name, array)
        for name, _, staging in self._outputs:  # first, so that their positions are known
            if staging is None:
                self._binding.bind_output(name, self._cpu)
            else:
                self._bind(self._binding.bind_output, name, staging)
        for name, array in filled.items():
            self._bind(self._binding.bind_output, name, array)
        self._all_staged = all(staging is not None for _, _, staging in self._outputs)
        self._staged = [staging for _, _, staging in self._outputs if staging is not None]

    def _bind(self, bind: Any, name: str, array: Array) -> None:
        bind(name, self._cpu, array.dtype, array.shape, address(array))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """New arrays of the outputs."""
        for blob in self._blobs:
            blob.check_unchanged()
        for (name, staging), array in zip(self._inputs, inputs, strict=True):
            if staging is None:
                self._bind(self._binding.bind_input, name, array)
            else:
                staging[...] = array
        if not self._all_staged:
            return self._run_unstaged()
        self._execute()
        return [staging.copy() for staging in self._staged]

    def _run_unstaged(self) -> list[Array]:
        fresh = {}
        for name, port, staging in self._outputs:
            if staging is not None:
                continue
            if port is not None and (shape := _fixed_shape(port)) is not None:
                fresh[name] = np.empty(shape, port.dtype)
                self._bind(self._binding.bind_output, name, fresh[name])
            else:  # or the runtime would use the last run's tensor, whatever its shape
                self._binding.bind_output(name, self._cpu)
        self._execute()
        values = self._binding.get_outputs()
        results = []
        for position, (name, _, staging) in enumerate(self._outputs):
            if name in fresh:
                results.append(fresh[name])
            else:
                results.append(np.array(values[position].numpy() if staging is None else staging))
        return results

    def _execute(self) -> None:
        try:
            self._run(self._binding, self._run_options)
        except Exception as error:
            raise _run_error(error) from error


def _fixed_shape(port: Port) -> tuple[int, ...] | None:
    shape = tuple(size for size in port.shape if isinstance(size, int))
    return shape if shape == port.shape else None


def _staging(port: Port | None) -> Array | None:
    if port is None or (shape := _fixed_shape(port)) is None:
        return None
    small = math.prod(shape) * np.dtype(port.dtype).itemsize <= _COPY_BELOW
    return aligned_zeros(shape, port.dtype) if small else None


def _reason(error: Exception) -> str:
    """The runtime's message, without its status codes and C++ source locations."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"\S*/\S+\.(?:cc|h):\d+ (?:[^()]*\([^()]*\)(?: const)? )?", "", text)
    return " ".join(text.split()).rstrip(".")[:600]


def _run_error(error: Exception) -> Exception:
    text = _reason(error)
    found = re.search(r"idx=(-?\d+) must be within the inclusive range \[(-\d+)", text)
    if found and GUARD in text:
        index, size = int(found[1]), -int(found[2])
        if index < 0:
            index += size
        return InputError(
            f"the batch's labels or token ids must be from 0 to {size - 1}, but one is {index}, "
            "which is out of range. Check them; weights and buffers are as they were."
        )
    if re.search(r"(Gather|Scatter)\w* node", text) and re.search(r"(?i)range|bounds|indice", text):
        return InputError(
            f"the batch holds an index that is out of range ({text}). Check its labels and token "
            "ids; weights and buffers are as they were."
        )
    return RuntimeError(text)
