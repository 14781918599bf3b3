"""The table of backends, and `load`, which picks from it.

A backend is a module with two functions:

    problem() -> str | None                       why it cannot run here, and how to mend that
    load(source, options) -> TrainingModule       `source` is a Path, bytes or OrtArtifacts

One that may train only some of its format's files also has `limit() -> str | None`, to say which.

Importing a backend's module must not import its runtime.
"""

from __future__ import annotations

import importlib
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from trainmod.errors import ArtifactError, BackendUnavailableError, InputError, quoted
from trainmod.io.artifact_files import ArtifactFiles, note_read
from trainmod.io.atomic import as_path
from trainmod.module.training_module import TrainingModule

File: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

MAX_THREADS = 1024


@dataclass(frozen=True, kw_only=True, repr=False)
class OrtArtifacts:
    """ONNX Runtime's training artifacts as separate files, each a path or bytes."""

    checkpoint: File
    training_model: File
    eval_model: File | None = None
    optimizer_model: File | None = None


@dataclass(frozen=True)
class Options:
    """`load`'s options, checked. One that the backend does not take is None."""

    data: Path | bytes | None
    threads: int | None
    seed: int | None
    providers: tuple[Any, ...] | None


@dataclass(frozen=True)
class Backend:
    module: str
    reads: str
    # Those of `data` and `providers` that it takes.
    options: tuple[str, ...]


BACKENDS = {
    "executorch": Backend("executorch", "a .pte file", ("data",)),
    "onnxruntime-training": Backend(
        "onnxruntime.training", "a folder of ONNX Runtime training artifacts", ("providers",)
    ),
    "onnxruntime": Backend("onnxruntime.plain", "an .onnx file", ("providers",)),
}

_LOADABLE = "Pass a training .pte, an .onnx from trainmod.export, or a training artifacts folder."

# (offset, bytes there, what such a file is)
_WRONG_KINDS = (
    (4, b"ODTC", "only the checkpoint of ONNX Runtime training artifacts"),
    (4, b"FT01", "a .ptd, which holds only weights and goes in data= beside its .pte"),
    (4, b"ORTM", "an inference-only model in ONNX Runtime's .ort format"),
    (4, b"TFL3", "a TensorFlow Lite model"),
    (8, b'{"', "a safetensors file, which load_checkpoint loads into a module"),
    (0, b"PK\x03\x04", "a zip archive, such as torch.save writes"),
    (0, b"GGUF", "a GGUF model"),
    (0, b"version https://git-lfs", "a Git LFS pointer, whose file `git lfs pull` fetches"),
)


def available_backends() -> list[str]:
    """The names of the backends that can run here."""
    return [name for name in BACKENDS if problem(name) is None]


def problem(name: str) -> str | None:
    """Why this backend cannot run here and how to mend that, or None if it can."""
    reason: str | None = _implementation(name).problem()
    return reason


def trains(name: str) -> str:
    """What this backend, which can run here, is able to train."""
    limit = getattr(_implementation(name), "limit", lambda: None)()
    return BACKENDS[name].reads + (f", {limit}" if limit else "")


def require(name: str) -> None:
    """Raise unless `name` is a backend that can run here."""
    check_name(name)
    reason = problem(name)
    if reason is not None:
        raise BackendUnavailableError(f"the {name} backend cannot run here: {reason}")


def load(
    source: File | OrtArtifacts,
    *,
    backend: str | None = None,
    data: File | None = None,
    threads: int | None = None,
    seed: int | None = None,
    providers: Sequence[Any] | None = None,
) -> TrainingModule:
    """Load a trainable artifact, whose format is detected. Nothing is written beside it.

    `source` is a path, the bytes of a one-file artifact, or `OrtArtifacts`. `data` is a `.pte`'s
    `.ptd`, `seed` drives dropout, and `providers` goes to ONNX Runtime.
    """
    if backend is not None:
        check_name(backend)
    options = Options(
        data=None if data is None else as_file(data, "data"),
        threads=_threads(threads),
        seed=None if seed is None else _whole_number(seed, "seed"),
        providers=_providers(providers),
    )
    found = source if isinstance(source, OrtArtifacts) else as_file(source, "source")
    name = _detect(found)
    if backend not in (None, name):
        raise ArtifactError(
            f"the {backend} backend reads {BACKENDS[str(backend)].reads}, but this is "
            f"{BACKENDS[name].reads}. Leave backend= out, or export the model for {backend}."
        )
    for option in ("data", "providers"):
        if getattr(options, option) is not None and option not in BACKENDS[name].options:
            raise InputError(f"the {name} backend does not take {option}=. Leave it out.")
    require(name)
    files = ArtifactFiles()
    with files.recording():
        module: TrainingModule = _implementation(name).load(found, options)
        if isinstance(options.data, Path):
            note_read(options.data)
    if isinstance(found, Path):
        files.add(found)
    module._files = files
    return module


def as_file(file: object, what: str) -> Path | bytes:
    if isinstance(file, bytes | bytearray | memoryview):
        return bytes(file)
    if not isinstance(file, str | os.PathLike):
        raise InputError(f"{what} must be a path or bytes, but is a {type(file).__name__}.")
    return as_path(file, what)


def _implementation(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{BACKENDS[name].module}")


def check_name(name: object) -> None:
    if not isinstance(name, str) or name not in BACKENDS:
        raise InputError(f"there is no backend {name!r}. Choose from {quoted(BACKENDS)}.")


def _whole_number(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{what} must be an integer or None, but is {value!r}.")
    return int(value)


def _threads(threads: object) -> int | None:
    if threads is None:
        return None
    count = _whole_number(threads, "threads")
    if not 1 <= count <= MAX_THREADS:
        raise InputError(
            f"threads must be from 1 to {MAX_THREADS}, but is {count}. Leave it out to use every "
            "core."
        )
    return count


def _providers(providers: object) -> tuple[Any, ...] | None:
    if providers is None:
        return None
    if isinstance(providers, str):
        return (providers,)
    if not isinstance(providers, Sequence) or not providers:
        raise InputError(
            f"providers must be a list such as ['CPUExecutionProvider'], but is {providers!r}."
        )
    return tuple(providers)


def _detect(source: Path | bytes | OrtArtifacts) -> str:
    if isinstance(source, OrtArtifacts):
        return "onnxruntime-training"
    if isinstance(source, bytes):
        name, head = "the given data", source[:32]
    else:
        name = str(source)
        try:
            if source.is_dir():
                return _detect_folder(source)
            if source.exists() and not source.is_file():  # opening a pipe would wait for ever
                raise ArtifactError(f"{name} is not an ordinary file. {_LOADABLE}")
            with open(source, "rb") as file:
                head = file.read(32)
        except OSError as error:
            raise ArtifactError(f"cannot read {name}: {error.strerror}. Check the path.") from error
    if not head:
        raise ArtifactError(f"{name} is empty. Copy it again, or export the model again.")
    if head[4:6] == b"ET" and head[6:8].isdigit():
        return "executorch"
    for offset, magic, kind in _WRONG_KINDS:
        if head.startswith(magic, offset):
            raise ArtifactError(f"{name} is not a trainable artifact: it is {kind}. {_LOADABLE}")
    if head[0] == 0x08:  # an ONNX model starts with its IR version
        return "onnxruntime"
    raise ArtifactError(
        f"{name} is damaged or of the wrong kind: it starts like neither a .pte nor an ONNX model. "
        + _LOADABLE
    )


def _detect_folder(folder: Path) -> str:
    if not any(os.path.lexists(folder / name) for name in ("training_model.onnx", "checkpoint")):
        raise ArtifactError(
            f"{folder} is a folder that holds neither training_model.onnx nor checkpoint. "
            + _LOADABLE
        )
    return "onnxruntime-training"
