"""The `executorch` backend: a training `.pte`, ours or ExecuTorch's own, with its `.ptd` if any."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from trainmod.backends.executorch import versions
from trainmod.backends.executorch.foreign import ForeignModule
from trainmod.backends.executorch.format import container, external, ours, weight_names
from trainmod.backends.executorch.own import NativeModule
from trainmod.errors import ArtifactError
from trainmod.io import checksum
from trainmod.io.artifact_files import note_read
from trainmod.module import manifest
from trainmod.module.training_module import TrainingModule

if TYPE_CHECKING:
    from trainmod.backends import Options


def problem() -> str | None:
    return versions.problem()


def load(source: Path | bytes, options: Options) -> TrainingModule:
    data, name = _contents(source, "the given data")
    sealed = checksum.is_sealed(data)
    if sealed:
        checksum.verify(data, name)
    named = container.read(data, name, plans=False).named
    if not sealed and not named.keys().isdisjoint(ours.METADATA):
        checksum.verify(data, name)
    if ours.SAVED in named:
        manifest.check_version(int.from_bytes(named[ours.SAVED], "little"), ours.VERSION, name)

    if options.data is not None and ours.SAVED in named:
        # `save` moved the weights in. The call that loaded the old file must go on working.
        options = dataclasses.replace(options, data=None)

    if ours.MANIFEST in named:
        manifest.check_size(len(named[ours.MANIFEST]), name)
        described = manifest.decode(bytes(named[ours.MANIFEST]), name)
        if ours.DATA_SEAL not in named and options.data is not None:
            raise _needs_no_data(name)
        if ours.DATA_SEAL in named or weight_names.any_numbered(named):
            pte = container.read(data, name)
            if ours.DATA_SEAL in named:
                _add_weights(pte, source, options.data)
            weight_names.name_by_contents(pte)  # older files have them numbered
            data = b"".join(container.pieces(pte))
        return NativeModule(data, name, described, options.threads, options.seed)

    pte = container.read(data, name)
    # Only the runtime can tell whether a delegate needs the .ptd, so it gets any that there is.
    delegated = any(plan["delegates"] for plan in pte.plans) and not sealed
    if external.wants_data(pte) or (delegated and (options.data is not None or _beside(source))):
        _add_weights(pte, source, options.data)
        data = b"".join(container.pieces(pte))
    elif options.data is not None:
        raise _needs_no_data(name)
    return ForeignModule(data, name, options.threads)


def _needs_no_data(name: str) -> ArtifactError:
    return ArtifactError(
        f"{name} holds all of its weights, so it would read nothing from a .ptd. Leave data= out, "
        "or pass the .pte that was exported with that file."
    )


def _contents(file: Path | bytes, unnamed: str) -> tuple[bytes, str]:
    """A file's bytes and name. It is not mapped, since a mapped file that shrinks is a crash."""
    if isinstance(file, bytes):
        return file, unnamed
    try:
        if file.exists() and not file.is_file():
            kind = "a folder" if file.is_dir() else "not an ordinary file"
            raise ArtifactError(f"{file} is {kind}. Pass the path of a file.")
        note_read(file)
        return file.read_bytes(), str(file)
    except OSError as error:
        raise ArtifactError(f"cannot read {file}: {error.strerror}. Check the path.") from error


def _beside(source: Path | bytes) -> Path | None:
    if isinstance(source, Path):
        for program in (source, source.resolve()):
            if external.path_beside(program).exists():
                return external.path_beside(program)
    return None


def _add_weights(pte: container.Pte, source: Path | bytes, given: Path | bytes | None) -> None:
    """Fill `pte` from its `.ptd`, which the runtime's loader cannot take."""
    file = _beside(source) if given is None else given
    if file is None:
        where = (
            f", and {external.path_beside(source)} is missing" if isinstance(source, Path) else ""
        )
        raise ArtifactError(
            f"this program's weights are external data in a .ptd file{where}. Pass that file as "
            "data=."
        )
    weights, name = _contents(file, "the given data=")
    seal = pte.named.pop(ours.DATA_SEAL, None)
    if seal is not None and seal != weights[-checksum.SEAL_SIZE :]:
        external.read(weights, name)
        checksum.verify(weights, name)
        raise ArtifactError(
            f"{name} holds another program's weights. Pass the .ptd that came with the .pte."
        )
    external.move_in(pte, weights, name)
    pte.named[ours.SAVED] = bytes([ours.VERSION])
