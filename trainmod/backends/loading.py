"""`load`: from an artifact to a `TrainingModule`, on whichever backend reads it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainmod.backends.detection import detect
from trainmod.backends.options import File, OrtArtifacts, as_file, check_options
from trainmod.backends.table import backend_named
from trainmod.errors import ArtifactError, BackendUnavailableError, InputError
from trainmod.io.artifact_files import ArtifactFiles, note_read
from trainmod.module.training_module import TrainingModule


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
    wanted = None if backend is None else backend_named(backend)
    options = check_options(data=data, threads=threads, seed=seed, providers=providers)
    artifact = source if isinstance(source, OrtArtifacts) else as_file(source, "source")
    found = detect(artifact)
    if wanted is not None and wanted is not found:
        raise ArtifactError(
            f"the {wanted.name} backend reads {wanted.reads}, but this is {found.reads}. Leave "
            f"backend= out, or export the model for {wanted.name}."
        )
    for option, value in (("data", data), ("providers", providers)):
        if value is not None and option not in found.load_options:
            raise InputError(f"the {found.name} backend does not take {option}=. Leave it out.")
    if (problem := found.problem()) is not None:
        raise BackendUnavailableError(f"the {found.name} backend cannot run here: {problem}")

    files = ArtifactFiles()
    with files.recording():
        module = found.load(artifact, options)
        if isinstance(options.data, Path):
            note_read(options.data)
    if isinstance(artifact, Path):
        files.add(artifact)
    module._set_origin(found.name, files, saves_folder=found.writes_folder, threads=options.threads)
    return module
