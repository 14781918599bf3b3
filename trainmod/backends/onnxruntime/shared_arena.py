"""The one arena that all sessions under a budget take their tensors from.

A session's own arena grows by regions that double in size, and hands out a gap whole unless it is
twice too large. A run may then write to half as much again as it holds, and a replay can be off by
a fifth. This one is a single region, reserved before the run, whose gaps are cut to size.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainmod.backends.heap import trim_heap
from trainmod.backends.onnxruntime import runtime
from trainmod.backends.onnxruntime.binding import Binding
from trainmod.backends.onnxruntime.format import edit
from trainmod.backends.onnxruntime.format.proto import TensorProto

GRAIN = 256
# The region's size over that of a run. The best fit is then a gap, before the untouched end is.
ROOM = 1.5
_AS_REQUESTED = 1


class _Arena:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.runs = 0
        # The size of run that the region was reserved for, or 0 if there is none.
        self.size = 0
        self._session: Any = None

    def start(self) -> None:
        """Register the arena, and open the session that reserves and frees its region."""
        if self._session is not None:
            return
        ort = runtime.package()
        memory = ort.OrtMemoryInfo(
            "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
        )
        config = {"arena_extend_strategy": _AS_REQUESTED, "max_dead_bytes_per_chunk": GRAIN}
        with contextlib.suppress(RuntimeError):  # older builds keep the application's own
            ort.create_and_register_allocator(memory, ort.OrtArenaCfg(config))
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = 1
        settings.enable_mem_pattern = False
        _use_registered(settings)
        self._session = ort.InferenceSession(_lookup(), settings, ["CPUExecutionProvider"])

    def reserve(self, size: int) -> None:
        """Add a region of `size` bytes, unless there is such a gap, and write to none of it.

        The runtime has no call for that. A lookup in an empty table allocates its row, then fails.
        """
        binding = self._binding(np.empty((0, size), np.uint8))
        binding.unsized_output("row")
        with contextlib.suppress(RuntimeError):
            binding.run()

    def shrink(self) -> None:
        """Free every region that is not in use, which the runtime does only at a run's end."""
        binding, row = self._binding(_TABLE), np.zeros_like(_TABLE)
        binding.output("row", row)
        binding.shrink_after_runs()
        binding.run()

    def _binding(self, table: Any) -> Binding:
        binding = Binding(self._session)
        binding.input("table", table)
        binding.input("index", _INDEX)
        return binding


_TABLE, _INDEX = np.zeros((1, 1), np.uint8), np.zeros(1, np.int64)
_arena = _Arena()


def join(settings: Any) -> None:
    """Have the session that is opened with `settings` use this arena."""
    with _arena.lock:
        _arena.start()
    _use_registered(settings)


@contextlib.contextmanager
def reserved(size: int) -> Iterator[None]:
    """Hold a region for a run that takes `size` bytes. It stays until `release`."""
    with _arena.lock:
        if _arena.size < size:
            release()
        _arena.runs += 1
    try:
        with _arena.lock:
            if _arena.size < size or _arena.runs > 1:
                _arena.size = max(_arena.size, size)
                _arena.reserve(int(size * ROOM))
                _arena.reserve(size)  # if the system refused that much address space
        yield
    finally:
        with _arena.lock:
            _arena.runs -= 1


def release() -> None:
    """Give the arena's pages back to the system, unless a run is using them."""
    with _arena.lock:
        if _arena.size and not _arena.runs:
            _arena.size = 0
            _arena.shrink()
            trim_heap()


def _use_registered(settings: Any) -> None:
    settings.add_session_config_entry("session.use_env_allocators", "1")
    # These would stay in the arena for as long as their session.
    settings.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    settings.add_session_config_entry("session.disable_prepacking", "1")


def _lookup() -> bytes:
    model = edit.new_model("reserve")
    model.graph.node.append(edit.node("Gather", ["table", "index"], "row"))
    model.graph.input.add(name="table").type.tensor_type.elem_type = TensorProto.UINT8
    model.graph.input.add(name="index").type.tensor_type.elem_type = TensorProto.INT64
    model.graph.output.add(name="row")
    return bytes(model.SerializeToString())


def _after_fork() -> None:
    """A child has none of the threads that were running."""
    _arena.lock, _arena.runs = threading.RLock(), 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
