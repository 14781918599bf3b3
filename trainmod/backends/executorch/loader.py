"""Loading a `.pte`: checking it, merging in its `.ptd`, and telling ours from another tool's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from trainmod.backends.executorch.foreign import ForeignModule
from trainmod.backends.executorch.format import container, external, ours, weight_names
from trainmod.backends.executorch.own import OwnModule
from trainmod.backends.options import LoadOptions
from trainmod.errors import ArtifactError
from trainmod.io import checksum
from trainmod.io.artifact_files import note_read
from trainmod.io.blob import MAP_ABOVE, QUANTISED_BULK, Blob
from trainmod.module import manifest
from trainmod.module.training_module import TrainingModule


def load(source: Path | bytes, options: LoadOptions) -> TrainingModule:
    if isinstance(source, Path) and options.data is None and (mapped := _mapped(source)):
        file, described = mapped
        return OwnModule(file, file.name, described, options.threads, options.seed)
    data, name = _contents(source, "the given data")
    named = _checked_named_data(data, name)
    # `save` moved the weights in, and the call that loaded the old file must go on working.
    ptd = None if ours.SAVED in named else options.data

    if ours.MANIFEST in named:
        described = _manifest(named, name)
        has_ptd = ours.DATA_SEAL in named
        if ptd is not None and not has_ptd:
            raise _needs_no_data(name)
        if has_ptd or weight_names.any_numbered(named):
            pte = container.read(data, name)
            if has_ptd:
                _add_weights(pte, source, ptd)
            weight_names.name_by_contents(pte)  # older files have them numbered
            data = container.as_bytes(pte)
        return OwnModule(data, name, described, options.threads, options.seed)

    pte = container.read(data, name)
    # Only the runtime can tell whether a delegate needs the .ptd, so it gets any that there is.
    delegated = any(plan["delegates"] for plan in pte.plans) and not checksum.is_sealed(data)
    if external.wants_data(pte) or (delegated and (ptd is not None or _beside(source))):
        _add_weights(pte, source, ptd)
        data = container.as_bytes(pte)
    elif ptd is not None:
        raise _needs_no_data(name)
    return ForeignModule(data, name, options.threads)


def _mapped(path: Path) -> tuple[Blob, manifest.Manifest] | None:
    """A file of ours and its manifest, if it was made to save memory and is whole in itself.

    Any other is read, so that nothing can change under the module.
    """
    if not os.path.isfile(path) or path.stat().st_size * QUANTISED_BULK <= MAP_ABOVE:
        return None
    file = Blob(path, "the program")
    try:
        named = container.read(file.data, file.name, plans=False).named
    except ArtifactError:  # reading it whole gives the better diagnosis
        return None
    if ours.MAPPABLE not in named or ours.MANIFEST not in named or ours.DATA_SEAL in named:
        return None
    file.verify()
    _check_version(named, file.name)
    return file, _manifest(named, file.name)


def _manifest(named: Mapping[str, checksum.Buffer], name: str) -> manifest.Manifest:
    manifest.check_size(len(named[ours.MANIFEST]), name)
    return manifest.decode(bytes(named[ours.MANIFEST]), name)


def _checked_named_data(data: bytes, name: str) -> Mapping[str, checksum.Buffer]:
    """The file's named data. If we wrote or saved it, its seal and version are checked."""
    is_sealed = checksum.is_sealed(data)
    if is_sealed:
        checksum.verify(data, name)
    named = container.read(data, name, plans=False).named
    if not is_sealed and not named.keys().isdisjoint(ours.METADATA):
        checksum.verify(data, name)  # which raises, as the seal has been lost
    _check_version(named, name)
    return named


def _check_version(named: Mapping[str, checksum.Buffer], name: str) -> None:
    if ours.SAVED in named:
        manifest.check_version(int.from_bytes(named[ours.SAVED], "little"), ours.VERSION, name)


def _needs_no_data(name: str) -> ArtifactError:
    return ArtifactError(
        f"{name} holds all of its weights, so it would read nothing from a .ptd. Leave data= out, "
        "or pass the .pte that was exported with that file."
    )


def _contents(file: Path | bytes, unnamed: str) -> tuple[bytes, str]:
    """A file's bytes and name."""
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
