"""Opening an ONNX Runtime session: its options, its providers and the model that it is given."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainmod.arrays import Array
from trainmod.backends.onnxruntime import errors, process, runtime
from trainmod.backends.onnxruntime.format import edit, wire
from trainmod.backends.onnxruntime.format.graphs import LoadedProgram
from trainmod.backends.onnxruntime.format.proto import GraphProto, ModelProto
from trainmod.backends.onnxruntime.format.views import fold_views
from trainmod.backends.options import LoadOptions
from trainmod.cores import usable_cores
from trainmod.errors import BackendUnavailableError, InputError, TrainmodError, quoted
from trainmod.io.blob import SMALL, bulk
from trainmod.module.manifest import Port

_CPU = "CPUExecutionProvider"
# Bytes of constants, and of those that are convolution weights.
_PACK_UP_TO = 16 << 20
_PACK_KERNELS_UP_TO = 128 << 20
# Bytes of one constant under a budget: enough for a shape, from which the runtime infers others.
_INLINE_UP_TO = 256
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


def session_options(
    options: LoadOptions, program: LoadedProgram, method: str, is_step: bool
) -> Any:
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
    has_budget = program.manifest.max_memory is not None
    settings.enable_mem_pattern = fine_grained and not has_budget
    if has_budget or (is_step and program.manifest.in_order):
        # The optimisers would merge what is computed twice. A node that they rewrite goes to the
        # end of the order, after all that is ready, so that nothing is freed in time.
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Threads that spin on after a run would take the cores from the optimizer.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return settings


def serialized(
    program: LoadedProgram,
    model: ModelProto,
    needed: set[str],
    inputs: Mapping[str, Port],
    outputs: Sequence[str],
) -> tuple[bytes, dict[str, Array]]:
    """A pruned `model` made whole, and the `needed` weights that it takes as further inputs."""
    if program.manifest.in_order:
        nodes, constants = fold_views(model.graph.node, program.constants, set(outputs))
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        needed = {*outputs, *(name for node in nodes for name in edit.reads(node))}
        program = dataclasses.replace(program, constants=constants)
    return with_weights(program, model, needed, inputs, outputs)


def with_weights(
    program: LoadedProgram,
    model: ModelProto,
    needed: set[str],
    inputs: Mapping[str, Port],
    outputs: Sequence[str],
) -> tuple[bytes, dict[str, Array]]:
    """As `serialized`, but the nodes stay as they are."""
    constants = {name: array for name, array in program.constants.items() if name in needed}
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
        return {name: array for name, array in constants.items() if array.nbytes <= _INLINE_UP_TO}
    if sum(map(bulk, constants.values())) <= _PACK_UP_TO:
        return constants
    # Only with constant weights does a convolution get the runtime's blocked, fused kernels.
    kernels = {name for node in graph.node if node.op_type == "Conv" for name in node.input[1:]}
    if sum(constants[name].nbytes for name in kernels & constants.keys()) > _PACK_KERNELS_UP_TO:
        kernels = set()
    return {n: array for n, array in constants.items() if bulk(array) <= SMALL or n in kernels}


def open_session(model: bytes, options: LoadOptions, settings: Any) -> Any:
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


def in_own_format(model: bytes, options: LoadOptions, settings: Any) -> bytes:
    """`model` in the runtime's own format, from which a session takes a quarter less memory.

    It is returned as it is where there is no temporary folder to convert it in.
    """
    with contextlib.suppress(OSError, TrainmodError), tempfile.TemporaryDirectory() as folder:
        settings.optimized_model_filepath = str(Path(folder, "model.ort"))
        open_session(model, options, settings)
        model = Path(settings.optimized_model_filepath).read_bytes()
    return model
