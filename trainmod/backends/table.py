"""The table of backends. A row holds all that the rest of trainmod knows about one."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainmod.arrays import Array
from trainmod.backends.options import LoadOptions, OrtArtifacts, Source
from trainmod.errors import InputError, quoted
from trainmod.module.training_module import TrainingModule

if TYPE_CHECKING:
    from trainmod.ir.plain import PlainProgram, WrittenFiles
    from trainmod.ir.program import Program
    from trainmod.planner import MemoryModel


@dataclass(frozen=True, kw_only=True)
class Backend:
    """One format on one runtime."""

    name: str
    # What it reads, as messages put it.
    reads: str

    # How `load` recognises an artifact: one file by a pattern that its first bytes match, a
    # folder by any of these files in it, and a folder's separate files by their class.
    magic: bytes | None = None
    folder_files: tuple[str, ...] = ()
    separate_files: type | None = None
    # The options that its loader takes, besides `threads` and `seed`.
    load_options: tuple[str, ...]

    # The suffix that makes `export` choose it. The row that has none gets every other path.
    suffix: str | None
    # The packages that its writer imports. The extra with the backend's name installs them.
    export_needs: tuple[str, ...] = ()
    # Whether its convolutions with constant weights want the channels last.
    channels_last: bool = False
    # Whether it is quick at a batch of many tiny matrix products.
    small_products: bool = False
    # Whether comparing floats takes it longer than a few steps of arithmetic do.
    slow_comparisons: bool = False
    # Whether each dynamic dimension needs a greatest size.
    bounded_sizes: bool = False

    # Its functions, as "module:name" within this package, for the methods below. Each is
    # imported on first use, so that training loads no lowering and no other runtime.
    checker: str
    limiter: str | None = None
    loader: str
    writer: str
    standalone_writer: str
    standalone_runner: str
    modeller: str
    standalone_modeller: str

    @property
    def writes_folder(self) -> bool:
        return bool(self.folder_files)

    def problem(self) -> str | None:
        """Why it cannot run here and how to mend that, or None. This imports no runtime."""
        reason: str | None = _imported(self.checker)()
        return reason

    def trains(self) -> str:
        """What it can train here, which may be only some of what it reads."""
        limit = _imported(self.limiter)() if self.limiter else None
        return f"{self.reads}, {limit}" if limit else self.reads

    def load(self, source: Source, options: LoadOptions) -> TrainingModule:
        """Load an artifact that this row recognises."""
        module: TrainingModule = _imported(self.loader)(source, options)
        return module

    def memory_model(self) -> MemoryModel:
        """What its runtime takes, for the planner."""
        model: MemoryModel = _imported(self.modeller)()
        return model

    def write(self, program: Program, path: Path) -> None:
        """Lower `program` and write it to `path`, which `atomic.staged` should have given."""
        _imported(self.writer)(program, path)

    def in_an_app(self) -> Backend:
        """This row, with the memory that its runtime takes for a standalone export's models."""
        return replace(self, modeller=self.standalone_modeller)

    def write_standalone(self, program: PlainProgram, folder: Path) -> WrittenFiles:
        """Lower the models of a standalone export, and write them into `folder`."""
        files: WrittenFiles = _imported(self.standalone_writer)(program, folder)
        return files

    def open_standalone(
        self, path: Path, weights: Path | None, options: Mapping[str, Any]
    ) -> Callable[[Sequence[Array]], list[Array]]:
        """One of those models, as a function that runs it on the plain inference runtime."""
        run: Callable[..., list[Array]] = _imported(self.standalone_runner)(path, weights, options)
        return run


BACKENDS = (
    Backend(
        name="executorch",
        reads="a .pte file",
        magic=rb"(?s).{4}ET\d\d",
        load_options=("data",),
        suffix=".pte",
        channels_last=True,
        small_products=True,
        slow_comparisons=True,
        bounded_sizes=True,
        checker="executorch.versions:problem",
        loader="executorch.loader:load",
        writer="executorch.lower:write",
        standalone_writer="executorch.lower.standalone:write",
        standalone_runner="executorch.standalone:Runner",
        modeller="executorch.lower.footprint:memory_model",
        standalone_modeller="executorch.lower.footprint:memory_model",
    ),
    Backend(
        name="onnxruntime-training",
        reads="a folder of ONNX Runtime training artifacts",
        folder_files=("training_model.onnx", "checkpoint"),
        separate_files=OrtArtifacts,
        load_options=("providers",),
        suffix=None,
        export_needs=("onnx",),
        checker="onnxruntime.runtime:problem",
        limiter="onnxruntime.runtime:folder_limit",
        loader="onnxruntime.folder_module:OrtFolderModule",
        writer="onnxruntime.lower:write_folder",
        standalone_writer="onnxruntime.lower.standalone:write",
        standalone_runner="onnxruntime.standalone:Runner",
        modeller="onnxruntime.lower.footprint:folder_model",
        standalone_modeller="onnxruntime.lower.footprint:standalone_model",
    ),
    Backend(
        name="onnxruntime",
        reads="an .onnx file",
        magic=rb"\x08",  # the tag of a model's first field, its IR version
        load_options=("providers",),
        suffix=".onnx",
        export_needs=("onnx",),
        checker="onnxruntime.runtime:problem",
        loader="onnxruntime.file_module:OrtFileModule",
        writer="onnxruntime.lower:write_file",
        standalone_writer="onnxruntime.lower.standalone:write",
        standalone_runner="onnxruntime.standalone:Runner",
        modeller="onnxruntime.lower.footprint:memory_model",
        standalone_modeller="onnxruntime.lower.footprint:standalone_model",
    ),
)
# What `export_standalone` writes for, unless it is given another.
STANDALONE_DEFAULT = "onnxruntime"


def available_backends() -> list[str]:
    """The names of the backends that can run here."""
    return [backend.name for backend in BACKENDS if backend.problem() is None]


def backend_named(name: object) -> Backend:
    for backend in BACKENDS:
        if isinstance(name, str) and name == backend.name:
            return backend
    names = quoted(backend.name for backend in BACKENDS)
    raise InputError(f"there is no backend {name!r}. Choose from {names}.")


def backend_for_path(path: Path) -> Backend:
    """The backend that `export` writes `path` for, unless it is given another."""
    by_suffix = {backend.suffix: backend for backend in BACKENDS}
    return by_suffix.get(path.suffix.lower(), by_suffix[None])


def _imported(function: str) -> Any:
    return pkgutil.resolve_name(f"trainmod.backends.{function}")
