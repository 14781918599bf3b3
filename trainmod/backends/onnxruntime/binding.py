"""Binding arrays in main memory to the inputs and outputs of an ONNX Runtime session."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from trainmod.arrays import Array, address
from trainmod.backends.onnxruntime import runtime


class Binding:
    """Uses only the runtime's public interface. A bound array must be kept alive by the caller."""

    def __init__(self, session: Any) -> None:
        # First, so that it is freed first: a device's buffers must not outlive their session.
        self._binding = session.io_binding()
        self._session = session
        self._run_options = runtime.package().RunOptions()
        self._run_options.log_severity_level = 4

    def input(self, name: str, array: Array) -> None:
        """Bind an input. The CPU reads the array at each run; another device copies it now."""
        self._binding.bind_input(name, "cpu", 0, array.dtype, array.shape, address(array))

    def value_input(self, name: str, value: Any) -> None:
        """Bind one of another binding's `outputs`, which this one then keeps alive too."""
        self._binding.bind_ortvalue_input(name, value)

    def output(self, name: str, array: Array) -> None:
        self._binding.bind_output(name, "cpu", 0, array.dtype, array.shape, address(array))

    def unsized_output(self, name: str) -> None:
        """Have the next run allocate this output."""
        self._binding.bind_output(name, "cpu")

    def shrink_after_runs(self) -> None:
        """Have each run give back the regions of the arena that are not in use."""
        self._run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def run(self) -> None:
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding, self._run_options)
        self._binding.synchronize_outputs()

    def outputs(self) -> Any:
        """The last run's values, in the order that their names were first bound in."""
        return self._binding.get_outputs()


class DirectBinding(Binding):
    """Goes past the runtime's Python wrappers, which cost several microseconds a call. CPU only."""

    def __init__(self, session: Any) -> None:
        super().__init__(session)
        self._inner = self._binding._iobinding
        self._run = session._sess.run_with_iobinding
        self._cpu = runtime.package().OrtDevice.make("cpu", 0)._get_c_device()

    def input(self, name: str, array: Array) -> None:
        self._inner.bind_input(name, self._cpu, array.dtype, array.shape, address(array))

    def value_input(self, name: str, value: Any) -> None:
        self._inner.bind_ortvalue_input(name, value)

    def output(self, name: str, array: Array) -> None:
        self._inner.bind_output(name, self._cpu, array.dtype, array.shape, address(array))

    def unsized_output(self, name: str) -> None:
        self._inner.bind_output(name, self._cpu)

    def run(self) -> None:
        self._run(self._inner, self._run_options)

    def runner(self) -> Callable[[], object]:
        """`run`, as a function that runs no Python code."""
        return functools.partial(self._run, self._inner, self._run_options)

    def outputs(self) -> Any:
        return self._inner.get_outputs()


def cpu_binding(session: Any) -> Binding:
    """The direct binding, or the public one if this runtime's private names are different."""
    try:
        binding = DirectBinding(session)
        binding.unsized_output(session.get_outputs()[0].name)
        binding._inner.clear_binding_outputs()
    except (AttributeError, TypeError):
        return Binding(session)
    return binding
