"""The only place that touches ExecuTorch's private Python bindings."""

from __future__ import annotations

import functools
import importlib
import io
import os
import re
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from trainmod.arrays import Array
from trainmod.backends.executorch import versions
from trainmod.backends.executorch.format import container
from trainmod.cores import usable_cores
from trainmod.errors import ArtifactError, BackendUnavailableError, InputError, StateError
from trainmod.interrupts import is_interrupt, snapshot
from trainmod.io import checksum
from trainmod.io.blob import Blob

# runtime/core/error.h
_CAUSES = {
    0x01: "an internal error",
    0x02: "a call at the wrong time",
    0x10: "a size or an operation that it does not support",
    0x11: "an operation that it does not implement",
    0x12: "an invalid argument",
    0x13: "a value of the wrong type",
    0x14: "an operator that it has no kernel for",
    0x20: "missing data or a missing delegate",
    0x21: "too little memory",
    0x22: "data that it cannot read",
    0x23: "an invalid program",
    0x24: "missing or invalid external data",
    0x30: "a delegate's data that is damaged or from another version",
}
_CODE = re.compile(r"0x:?([0-9a-f]+)")


class Pool:
    """The runtime's threads, which all modules of a process share.

    A loaded XNNPACK method keeps a pointer to them. Once they are replaced, `generation` changes,
    and such a method must be loaded again before it runs. Hold `lock` from that test to the run.
    """

    lock = threading.RLock()
    generation = 0
    _default = 0
    _claims: ClassVar[weakref.WeakSet[object]] = weakref.WeakSet()

    @classmethod
    def claim(cls, owner: object, threads: int | None) -> None:
        with cls.lock:
            if not cls._default:
                count = _logged(io.StringIO(), bindings()._threadpool_get_thread_count)
                cls._default = min(count, usable_cores())
                cls._resize(threads or cls._default)
            if threads is not None:
                cls._claims.add(owner)
                cls._resize(threads)

    @classmethod
    def release(cls, owner: object) -> None:
        with cls.lock:
            if owner in cls._claims:
                cls._claims.remove(owner)
                if not cls._claims:
                    cls._resize(cls._default)

    @classmethod
    def _resize(cls, threads: int) -> None:
        if bindings()._threadpool_get_thread_count() != threads:
            cls.generation += 1
            _logged(io.StringIO(), lambda: bindings()._unsafe_reset_threadpool(threads))

    @classmethod
    def _after_fork(cls) -> None:
        cls.generation += 1
        cls.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Pool._after_fork)


@functools.cache
def bindings() -> Any:
    """The extension module. The public `portable_lib` around it imports torch and the compiler."""
    try:
        if versions.needs_torch():
            importlib.import_module("torch")
        try:
            return importlib.import_module("executorch.extension.pybindings._C")
        except ModuleNotFoundError:  # its name before 1.5
            return importlib.import_module("executorch.extension.pybindings._portable_lib")
    except (ImportError, OSError) as error:
        raise BackendUnavailableError(versions.import_failure(error)) from error


def _logged(log: io.StringIO, call: Callable[[], Any]) -> Any:
    """`call()`, with the runtime's messages written to `log`."""
    # An interrupt could stop a context manager short of putting the stream back.
    stderr = sys.stderr
    try:
        sys.stderr = log
        return call()
    finally:
        sys.stderr = stderr


def log_of(call: Callable[[], Any]) -> str:
    """What the runtime writes during `call`, which may fail."""
    log = io.StringIO()
    try:
        _logged(log, call)
    except RuntimeError as error:
        if is_interrupt(error):
            raise
    return log.getvalue()


def _code(error: Exception) -> int | None:
    found = _CODE.search(str(error))
    return int(found[1], 16) if found else None


def _cause(error: Exception) -> str:
    code = _code(error)
    return str(error) if code is None else _CAUSES.get(code, "an unknown error")


def _load(name: str, call: Callable[[], Any]) -> Any:
    """`call()`, which loads the file `name` or a method of it, with its errors explained."""
    log = io.StringIO()
    with Pool.lock:
        try:
            return _logged(log, call)
        except MemoryError:
            raise ArtifactError(
                f"{name} needs more memory than there is. If it has dynamic shapes, export it "
                "with smaller maxima."
            ) from None
        except (RuntimeError, IndexError, ValueError) as error:
            if is_interrupt(error):
                raise
            lines = [line.partition("] ")[2] for line in log.getvalue().splitlines()]
            plain = [line for line in lines if line and "0x" not in line]
            telling = [line for line in plain if "Missing operator" in line] or plain
            detail = f" ({telling[0].rstrip('.')})" if telling else ""
            raise ArtifactError(
                f"ExecuTorch cannot load {name}, because of {_cause(error)}{detail}. If the file "
                "is not damaged, pass any .ptd of its weights as data=, or export the model with "
                f"trainmod.export.{versions.remark()}"
            ) from None


def failure(error: RuntimeError, method: str) -> Exception:
    """The error for a run that the runtime gave up on."""
    if is_interrupt(error):
        return error
    if _code(error) in (0x10, 0x12):
        return InputError(
            f"method {method!r} failed on this batch: an index is out of range, or the inputs' "
            "sizes do not fit each other. Check the labels, token ids and shapes."
        )
    return StateError(
        f"ExecuTorch could not run method {method!r}, because of {_cause(error)}. The file may be "
        f"damaged: copy it again, or export the model with trainmod.export.{versions.remark()}"
    )


class _Memory:
    """What an array over the runtime's memory keeps alive. The runtime's tensors own nothing."""

    def __init__(self, array: Array, owner: object) -> None:
        self.__array_interface__ = array.__array_interface__
        self.owner = owner


class LoadedPte:
    """A loaded `.pte`. Its methods share its memory. Given as a `Blob`, it stays in its file."""

    def __init__(self, source: bytes | Blob, name: str) -> None:
        self.name = name
        self._file = source if isinstance(source, Blob) else None
        if isinstance(source, Blob):
            self.data: checksum.Buffer = source.data
            load = functools.partial(bindings()._load_program, source.opened_path())
            source.evict()  # the runtime makes a map of its own
        else:
            self.data = source  # the runtime reads it, but does not keep it alive
            load = functools.partial(bindings()._load_program_from_buffer, source)
        strongest = bindings().Verification.InternalConsistency
        self._handle = _load(name, lambda: load(program_verification=strongest))

    def check_unchanged(self) -> None:
        """Raise if the program is mapped, and its file has been written to."""
        if self._file is not None:
            self._file.check_unchanged()

    def part(self, pte: container.Pte) -> LoadedPte:
        """Load a program that is cut from this one. It is mapped if this one is."""
        if self._file is None:
            return LoadedPte(container.as_bytes(pte), self.name)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "part.pte")
            checksum.write_sealed(path, container.pieces(container.padded(pte)))
            self._file.evict()
            return LoadedPte(Blob(path, self.name), self.name)

    def load(self, method: str, *, keep: Sequence[Array]) -> Any:
        """Load a method. That resets its weights, so the arrays in `keep` are put back."""
        self.check_unchanged()
        restore = snapshot(keep)
        try:
            loaded = _load(self.name, lambda: self._handle.load_method(method))
            restore()
        except BaseException:
            restore()
            raise
        return loaded

    def view(self, tensor: Any) -> Array:
        """A tensor in the program's planned memory, as an array that keeps that alive."""
        array = as_array(tensor)
        return np.asarray(_Memory(array, self._handle)) if array.size else array.copy()


def as_array(value: Any) -> Array:
    """An output, which is torch's tensor, the runtime's own or a number, without a copy."""
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


def takes_arrays() -> bool:
    """Whether the bindings take NumPy's arrays, as they do from 1.6, or only torch's tensors."""
    return hasattr(bindings(), "ExecuTorchResult")


def as_tensor(array: Array) -> Any:
    """An input in the form that the bindings take."""
    if takes_arrays():
        return array
    tensor = importlib.import_module("torch").from_numpy(array)
    # The runtime aborts on NumPy's strides for an empty array.
    return tensor if array.size else tensor.new_empty(array.shape)
