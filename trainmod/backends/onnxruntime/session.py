"""One ONNX Runtime session, bound to a module's own arrays."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from trainmod import extents
from trainmod.arrays import Array, aligned_zeros
from trainmod.backends.heap import trim_heap
from trainmod.backends.onnxruntime import errors, process, runtime
from trainmod.backends.onnxruntime.binding import Binding, cpu_binding
from trainmod.backends.onnxruntime.foreign.guards import GUARD
from trainmod.backends.onnxruntime.format import edit, wire
from trainmod.backends.onnxruntime.format.graphs import LoadedProgram, Runnable
from trainmod.backends.onnxruntime.format.index_probes import add_probes
from trainmod.backends.onnxruntime.format.proto import GraphProto, ModelProto
from trainmod.backends.onnxruntime.format.views import fold_views
from trainmod.backends.options import LoadOptions
from trainmod.cores import usable_cores
from trainmod.errors import BackendUnavailableError, InputError, quoted
from trainmod.io.blob import SMALL, bulk, is_view
from trainmod.module.manifest import Port

_CPU = "CPUExecutionProvider"
# Up to this size, copying to or from an array that stays bound is quicker than binding a new one.
_COPY_BELOW = 64 << 10
# Bytes of constants, and of those that are convolution weights.
_PACK_UP_TO = 16 << 20
_PACK_KERNELS_UP_TO = 128 << 20
# Bytes of one constant under a budget: enough for a shape, from which the runtime infers others.
INLINE_UP_TO = 256
# Multiply-adds in an operator. Sharing out a smaller one costs more than it saves.
_THREADS_PAY_ABOVE = 2_000_000


def check_providers(providers: Sequence[Any] | None) -> None:
    available = runtime.package().get_available_providers()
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


def chosen_devices(options: LoadOptions) -> list[str]:
    """The names of the chosen providers, other than the CPU's."""
    names = [entry if isinstance(entry, str) else entry[0] for entry in options.providers or ()]
    return [name for name in names if name != _CPU]


def _session_options(options: LoadOptions, program: LoadedProgram, method: str) -> Any:
    ort, grain = runtime.package(), program.grains.get(method)
    settings = ort.SessionOptions()
    fine_grained = grain is not None and grain < _THREADS_PAY_ABOVE
    settings.intra_op_num_threads = 1 if fine_grained else options.threads or usable_cores()
    settings.log_severity_level = 4  # a failure is raised, and need not be printed as well
    # The nodes run in the file's order, and each tensor is freed after its last use. Planned reuse
    # keeps tensors longer. A memory pattern saves an allocation a node, but is a second block
    # beside what the first run used, so it suits only small tensors.
    settings.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    settings.enable_mem_reuse = False
    settings.enable_mem_pattern = fine_grained and program.manifest.max_memory is None
    if program.manifest.in_order:
        # The optimisers would merge what is computed twice. A node that they rewrite goes to the
        # end of the order, after all that is ready, so that nothing is freed in time.
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Threads that spin on after a run would take the cores from the optimizer.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return settings


def _serialized(
    program: LoadedProgram,
    model: ModelProto,
    needed: set[str],
    inputs: Mapping[str, Port],
    outputs: Sequence[str],
) -> tuple[bytes, dict[str, Array]]:
    """A pruned `model` made whole, and the `needed` weights that it takes as further inputs."""
    constants = program.constants
    if program.manifest.in_order:
        nodes, constants = fold_views(model.graph.node, constants, set(outputs))
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        needed = {*outputs, *(name for node in nodes for name in edit.reads(node))}
    constants = {name: array for name, array in constants.items() if name in needed}
    inline = _initializers(model.graph, constants, program.manifest.max_memory is not None)
    weights = program.state | constants
    fed = {name: array for name, array in weights.items() if name in needed and name not in inline}
    ports = dict(inputs) | {name: edit.array_port(name, array) for name, array in fed.items()}
    model.graph.input.extend(edit.value_info(name, port) for name, port in ports.items())
    for name in outputs:
        model.graph.output.add(name=name)
    for blob in program.blobs:
        blob.check_unchanged()
    data = b"".join(wire.pieces(model, inline))
    for blob in program.blobs:
        blob.evict()
    return data, fed


def _initializers(
    graph: GraphProto, constants: dict[str, Array], has_budget: bool
) -> dict[str, Array]:
    """The constants for the runtime to fold and pack. The rest are inputs, as trained weights are.

    An initializer takes up to four times its size: it is copied, and packed once for each use.
    """
    if has_budget:
        return {name: array for name, array in constants.items() if array.nbytes <= INLINE_UP_TO}
    if sum(map(bulk, constants.values())) <= _PACK_UP_TO:
        return constants
    # Only with constant weights does a convolution get the runtime's blocked, fused kernels.
    kernels = {name for node in graph.node if node.op_type == "Conv" for name in node.input[1:]}
    if sum(constants[name].nbytes for name in kernels & constants.keys()) > _PACK_KERNELS_UP_TO:
        kernels = set()
    return {n: array for n, array in constants.items() if bulk(array) <= SMALL or n in kernels}


def _open(model: bytes, options: LoadOptions, settings: Any) -> Any:
    ort = runtime.package()
    providers, devices = list(options.providers or [_CPU]), chosen_devices(options)
    if devices:
        process.claim_devices()
    try:
        session = ort.InferenceSession(model, settings, providers=providers, enable_fallback=0)
    except Exception as error:
        raise errors.load_error(error, devices) from error
    session._model_bytes = None  # kept only for a change of providers

    # The runtime leaves out a provider whose libraries or device it cannot find.
    if missing := [name for name in devices if name not in session.get_providers()]:
        problem = f"ONNX Runtime could not start {quoted(missing)}. Check the device and its driver"
        if len(missing) == len(providers):
            raise BackendUnavailableError(f"{problem}, or leave providers= out to use the CPU.")
        warnings.warn(f"{problem}. Using {quoted(session.get_providers())}.", stacklevel=2)
    return session


class BoundSession:
    """Computes `outputs` from `inputs`, and fills `filled`: tensor name -> array of ours.

    An output's port is None if its shape is not known ahead.
    """

    # The id of the session that has left the pages of its last run in the heap, if one has.
    _untrimmed: ClassVar[int | None] = None

    def __init__(
        self,
        program: LoadedProgram,
        method: str,
        runnable: Runnable,
        inputs: Sequence[Port],
        outputs: Mapping[str, Port | None],
        filled: Mapping[str, Array],
        options: LoadOptions,
    ) -> None:
        names = [runnable.inputs[port.name] for port in inputs]
        declared = dict(zip(names, inputs, strict=True))
        on_device = bool(chosen_devices(options))
        model, needed = edit.pruned(runnable.model, [*outputs, *filled])
        probes = add_probes(model.graph, [*names, *program.state]) if on_device else {}
        probed = {name: aligned_zeros((3,), np.int64) for name in probes}
        self._probes = [(probes[name], array) for name, array in probed.items()]
        filled = {**filled, **probed}
        data, fed = _serialized(program, model, needed, declared, [*outputs, *filled])
        del model  # before the runtime makes its own copies
        self._has_budget = program.manifest.max_memory is not None and not on_device
        if self._has_budget:
            trim_heap()
        session = _open(data, options, _session_options(options, program, method))
        self._binding = Binding(session) if on_device else cpu_binding(session)
        self._trains = program.manifest.methods[method].trains
        if self._has_budget:
            self._binding.shrink_after_runs()
            trim_heap()
        self._ports = inputs
        self.session = session
        process.sessions.add(self)
        self._blobs = program.blobs if any(map(is_view, fed.values())) else []

        self._bound = fed, filled  # a bound address does not keep its array alive
        # Binding copies an input to a device. So frozen weights, which are bound once, stay there,
        # and all that can change is bound for each run.
        self._rebound = {name: fed[name] for name in program.state if on_device and name in fed}
        for name, array in fed.items():
            if name not in self._rebound:
                self._binding.input(name, array)
        self._staged_inputs: list[tuple[int, Array]] = []
        self._other_inputs: list[tuple[int, str]] = []
        for position, (name, port) in enumerate(declared.items()):
            if on_device or (staging := _staging(port)) is None:
                self._other_inputs.append((position, name))
            else:
                self._staged_inputs.append((position, staging))
                self._binding.input(name, staging)
        self._outputs = [(name, port, _staging(port)) for name, port in outputs.items()]
        for name, _, staging in self._outputs:  # first, so that their positions are known
            if staging is None:
                self._binding.unsized_output(name)
            else:
                self._binding.output(name, staging)
        for name, array in filled.items():
            self._binding.output(name, array)
        self._all_staged = all(staging is not None for _, _, staging in self._outputs)
        self._staged_outputs = [staging for _, _, staging in self._outputs if staging is not None]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """New arrays of the outputs."""
        for blob in self._blobs:
            blob.check_unchanged()
        for position, bound in self._staged_inputs:
            bound[...] = inputs[position]
        for position, name in self._other_inputs:
            self._binding.input(name, inputs[position])
        for name in self._rebound:
            self._binding.input(name, self._rebound[name])
        fresh = None if self._all_staged else self._bind_outputs(inputs)
        if self._has_budget and BoundSession._untrimmed not in (None, id(self)):
            trim_heap()
        try:
            self._binding.run()
        except Exception as error:
            raise errors.run_error(error) from error
        if self._has_budget:
            self._after_run()
        for node, probe in self._probes:
            _check_probe(node, probe)
        if fresh is None:
            return [*map(np.ndarray.copy, self._staged_outputs)]
        values = self._binding.outputs()
        results = []
        for position, (name, _, staging) in enumerate(self._outputs):
            if name in fresh:
                results.append(fresh[name])
            else:
                results.append(np.array(values[position].numpy() if staging is None else staging))
        return results

    def _after_run(self) -> None:
        """Return the arena's pages to the system, unless a decoder's next step will want them."""
        BoundSession._untrimmed = None if self._trains else id(self)
        if self._trains:
            trim_heap()

    def _bind_outputs(self, inputs: Sequence[Array]) -> dict[str, Array]:
        """Bind the outputs that have no staging array, and return the new arrays that took."""
        # An output that the runtime allocates would keep its part of the arena until the next run.
        # It would also have to be copied, and an inference method's may be a whole cache.
        sizes = _symbol_sizes(self._ports, inputs) if self._has_budget or not self._trains else {}
        fresh = {}
        for name, port, staging in self._outputs:
            if staging is not None:
                continue
            if port is not None and (shape := _known_shape(port, sizes)) is not None:
                fresh[name] = np.empty(shape, port.dtype)
                self._binding.output(name, fresh[name])
            else:  # or the runtime would use the last run's tensor, whatever its shape
                self._binding.unsized_output(name)
        return fresh


def _check_probe(node: str, probe: Array) -> None:
    lowest, highest, size = probe.tolist()
    if lowest < -size or highest >= size:
        index = highest if highest >= size else lowest
        if GUARD in node:
            raise errors.guard_error(index, size)
        raise errors.index_error("found after the run on the device")


def _symbol_sizes(ports: Sequence[Port], arrays: Sequence[Array]) -> dict[str, int]:
    return {
        extent: size
        for port, array in zip(ports, arrays, strict=True)
        for extent, size in zip(port.shape, array.shape, strict=True)
        if isinstance(extent, str)
    }


def _known_shape(port: Port, sizes: Mapping[str, int]) -> tuple[int, ...] | None:
    """The shape of `port`, if `sizes` has each of its symbols."""
    try:
        return tuple(extents.resolve(extent, sizes) for extent in port.shape)
    except KeyError:
        return None


def _staging(port: Port | None) -> Array | None:
    if port is None or (shape := _known_shape(port, {})) is None:
        return None
    small = math.prod(shape) * np.dtype(port.dtype).itemsize <= _COPY_BELOW
    return aligned_zeros(shape, port.dtype) if small else None
