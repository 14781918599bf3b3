"""One ONNX Runtime session, bound to a module's own arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainmod import extents
from trainmod.arrays import Array, aligned_zeros
from trainmod.backends.heap import trim_heap
from trainmod.backends.onnxruntime import chain, copies, cutting, errors, opening, process
from trainmod.backends.onnxruntime.binding import Binding, DirectBinding, cpu_binding
from trainmod.backends.onnxruntime.foreign.guards import GUARD
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.graphs import LoadedProgram, Runnable
from trainmod.backends.onnxruntime.format.index_probes import add_probes
from trainmod.backends.onnxruntime.panels import multiply_in_panels
from trainmod.backends.onnxruntime.row_shares import share_by_rows
from trainmod.backends.options import LoadOptions
from trainmod.cores import usable_cores
from trainmod.io.blob import is_view
from trainmod.module.manifest import Port
from trainmod.module.shortcut import BoundStep

# Up to this size, copying to or from an array that stays bound is quicker than binding a new one.
_COPY_BELOW = 64 << 10


class BoundSession:
    """Computes `outputs` from `inputs`, and fills `filled`: tensor name -> array of ours.

    An output's port is None if its shape is not known ahead.
    """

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
        on_device = bool(opening.chosen_devices(options))
        model, needed = edit.pruned(runnable.model, [*outputs, *filled])
        probes = add_probes(model.graph, [*names, *program.state]) if on_device else {}
        probed = {name: aligned_zeros((3,), np.int64) for name in probes}
        self._probes = [(probes[name], array) for name, array in probed.items()]
        filled = {**filled, **probed}
        self._has_budget = program.manifest.max_memory is not None and not on_device
        self._trains = program.manifest.methods[method].trains
        results = [*outputs, *filled]
        is_step = bool(runnable.gradients)
        settings = functools.partial(opening.session_options, options, program, method, is_step)
        self._binding: Binding | chain.Chain
        if self._has_budget:
            # A decoder's step is too short to pay for being run in segments.
            graph, fed = cutting.cut(program, model, declared, results, splits=self._trains)
            del model  # before the runtime makes its own copies
            gradients = {name: filled[name] for name in runnable.gradients.values()}
            self._binding = chain.Chain(graph, program.manifest, options, settings, gradients)
            del graph
            trim_heap()
        else:
            if self._trains and not (on_device or program.foreign):
                threads = options.threads or usable_cores()
                filled = share_by_rows(model, runnable.gradients.values(), filled, threads)
                multiply_in_panels(model, program)
                copies.fuse_transposes(model, results)
                filled = copies.fill_before_reshapes(model, filled, outputs)
                results = [*outputs, *filled]
            data, fed = opening.serialized(program, model, needed, declared, results)
            del model
            self.session = opening.open_session(data, options, settings())
            del data
            self._binding = Binding(self.session) if on_device else cpu_binding(self.session)
        self._ports = inputs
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
        if not program.foreign and not self._has_budget:
            inferred = _inferred_ports(self.session)
            outputs = {name: port or inferred.get(name) for name, port in outputs.items()}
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
        try:
            self._binding.run()
        except Exception as error:
            raise errors.run_error(error) from error
        else:
            return self._results(fresh)
        finally:
            if isinstance(self._binding, chain.Chain):
                self._binding.finish(runs_again=not self._trains)

    def _results(self, fresh: Mapping[str, Array] | None) -> list[Array]:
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

    def as_bound_step(self) -> BoundStep | None:
        """Its arrays and its bare run, if `run` does nothing else but copy."""
        is_plain = self._all_staged and not (self._other_inputs or self._blobs)
        if not (is_plain and isinstance(self._binding, DirectBinding)):
            return None
        inputs = [array for _, array in self._staged_inputs]
        return BoundStep(inputs, self._binding.runner(), self._staged_outputs)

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


def _inferred_ports(session: Any) -> dict[str, Port]:
    """The outputs that the runtime has found fixed shapes for."""
    dtypes = {"tensor(float)": "float32", "tensor(int64)": "int64"}
    return {
        output.name: Port(output.name, tuple(output.shape), dtypes[output.type])
        for output in session.get_outputs()
        # An unknown rank looks like a scalar's.
        if output.type in dtypes and {*map(type, output.shape)} == {int}
    }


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
