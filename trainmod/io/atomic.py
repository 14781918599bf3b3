"""Saves that leave the old artifact or the new one, whole, whenever they are cut short."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import filecmp
import mmap
import os
import re
import shutil
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trainmod.errors import ArtifactError, InputError
from trainmod.interrupts import is_interrupt
from trainmod.io import permissions

_STAGING = ".trainmod-staging-"
# From the C library's headers. macOS's RENAME_SWAP has the same value as RENAME_EXCHANGE.
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
# What belongs to a training folder. Anything else in one is the user's.
FOLDER_MARK = "training_model.onnx"
FOLDER_FILES = re.compile(
    r"checkpoint(\.data)?|(training|eval|optimizer)_model(\.method-\d+)?\.onnx"
)
_FILE_SUFFIX = re.compile(
    r"\.(onnx|ort|pt[2dehl]?|safetensors|ckpt|bin|pkl|pickle|pb|h5|keras|tflite|gguf|mlmodel|model"
    r"|weights|data?|np[yz]|json|txt|zip|tar|t?gz)",
    re.IGNORECASE,
)


class FolderKind(NamedTuple):
    """A kind of folder that a save may replace."""

    name: str
    # The file that every such folder has.
    mark: str
    # The names of the files that go with the old folder, even if the new one has none like them.
    replaced: re.Pattern[str] | None = None


_TRAINING_FOLDER = FolderKind("training artifact", FOLDER_MARK)


def as_path(path: object, what: str = "path") -> Path:
    """`path` as a `Path`, or an error that says why it cannot be one."""
    if isinstance(path, str | os.PathLike):
        text = os.fsdecode(path)
        if text and "\0" not in text:
            return Path(text)
    came = repr(path) if isinstance(path, str | os.PathLike) else f"a {type(path).__name__}"
    raise InputError(f"{what} must name a file or folder, as a str or a Path, but is {came}.")


def warn_of_file_name(folder: Path, *, stacklevel: int) -> None:
    """Warn if a folder is about to be made with a file's name. `stacklevel` is the caller's own."""
    if _FILE_SUFFIX.fullmatch(folder.suffix) and not os.path.exists(folder):
        warnings.warn(
            f"{folder} is named like a file, but will be a folder of ONNX Runtime training "
            f"artifacts. Leave {folder.suffix!r} out of its name. For one file, export to a path "
            "that ends in .onnx or .pte, or call export_inference.",
            stacklevel=stacklevel + 1,
        )


def parts_of(artifact: Path) -> list[Path]:
    """A training folder's own files, or the data files that a model of ours keeps beside it."""
    artifact = Path(os.path.realpath(artifact))
    try:
        if artifact.is_dir():
            files = [file for file in artifact.iterdir() if FOLDER_FILES.fullmatch(file.name)]
        else:
            # A data file has a checksum in its name, so that the old and the new can coexist.
            pattern = re.escape(artifact.name) + r"\.[0-9a-f]{16}\.data"
            beside = (f for f in artifact.parent.iterdir() if re.fullmatch(pattern, f.name))
            files = [file for file in beside if _refers_to(artifact, file)]
        return [file for file in files if file.is_file()]
    except OSError:
        return []


def destination_of(temporary: Path) -> Path:
    """Where the path that `staged` gave will be moved to."""
    return temporary.parent.parent / temporary.name


def write(path: str | os.PathLike[str], *pieces: Any) -> None:
    """Replace the file at `path` with these buffers, one after another."""
    with staged(path) as temporary, open(temporary, "wb") as file:
        file.writelines(pieces)


@contextlib.contextmanager
def staged(path: str | os.PathLike[str], kind: FolderKind = _TRAINING_FOLDER) -> Iterator[Path]:
    """Give a path with `path`'s name in a private folder, and move what is made there into place.

    It may become a folder of this `kind`, a file, or a file with companions beside it. If the block
    raises, nothing is left. An `OSError` becomes an `ArtifactError`.
    """
    given = as_path(path)
    try:
        destination = Path(os.path.realpath(given))
        if destination.exists() and not (destination.is_file() or destination.is_dir()):
            raise ArtifactError(f"{given} is a device, pipe or socket. Save to an ordinary file.")
        with _staging_folder(destination.parent) as folder:
            made = folder / destination.name
            yield made
            if made.is_dir():
                _place_folder(made, destination, kind)
            else:
                _place_file(made, destination)
    except OSError as error:
        if is_interrupt(error):  # an alarm's TimeoutError is an OSError
            raise
        remedy = {
            errno.ENOSPC: "The disk is full: free some space",
            errno.ENOENT: "Create its folder first",
        }.get(error.errno or 0, "Check the folder's permissions and free space")
        raise ArtifactError(
            f"cannot write {given}: {error.strerror or error}. {remedy}, or save elsewhere. "
            "What was there before is unchanged."
        ) from error


@contextlib.contextmanager
def _staging_folder(parent: Path) -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        # Every save holds a shared lock on the parent. Whoever gets it alone knows that any
        # staging folder there was left by a process that was killed.
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                descriptor = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    for abandoned in parent.glob(_STAGING + "[0-9a-f]" * 12):
                        shutil.rmtree(abandoned, ignore_errors=True)
                for _ in range(100):  # not for ever, since any program may lock a folder
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        break
                    time.sleep(0.02)
        folder = parent / (_STAGING + os.urandom(6).hex())
        folder.mkdir(0o700)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def _place_file(made: Path, destination: Path) -> None:
    if destination.is_dir():
        raise ArtifactError(f"{destination} is a folder, but this is one file. Give a file's path.")
    parent = destination.parent
    companions = [file for file in made.parent.iterdir() if file != made]
    fresh = [file for file in companions if not os.path.lexists(parent / file.name)]
    for file in companions:
        if file not in fresh and not filecmp.cmp(file, parent / file.name, shallow=False):
            raise ArtifactError(
                f"{parent / file.name} exists, and cannot be replaced safely together with "
                f"{destination.name}. Save under a new name, or delete both first."
            )
    old_data = parts_of(destination)
    replaced = []
    if destination.exists():
        permissions.inherit(made, destination)
        for file in fresh:
            permissions.narrow(file, [destination, *old_data])
    if companions:
        kept = {file.name for file in companions}
        replaced = [f for f in old_data if f.name not in kept and not _is_shared(f, destination)]
    for file in (made, *fresh):
        _sync_file(file)
    try:
        for file in fresh:
            file.replace(parent / file.name)
        if fresh:
            _sync_folder(parent)
        os.replace(made, destination)
    except BaseException:
        if made.exists():  # an interrupt may also come just after the last move
            for file in fresh:
                if not file.exists():
                    (parent / file.name).unlink()
        raise
    _sync_folder(parent)
    for file in replaced:
        with contextlib.suppress(OSError):
            file.unlink()


def _is_shared(data: Path, model: Path) -> bool:
    """Whether a copy of `model`, or another link to it, may also need the file `data`."""
    try:
        others = (file for file in data.parent.iterdir() if file.resolve() != model)
        return model.stat().st_nlink > 1 or any(_refers_to(file, data) for file in others)
    except (OSError, RuntimeError):  # the latter is a loop of links
        return True


def _refers_to(model: Path, data: Path) -> bool:
    """Whether `model` is an ONNX file that names the file `data`."""
    if not model.is_file() or not model.stat().st_size:
        return False
    with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        is_onnx = text[0] == 0x08  # it starts with its IR version
        return is_onnx and text.find(os.fsencode(data.name)) >= 0


def _place_folder(made: Path, destination: Path, kind: FolderKind) -> None:
    for file in made.iterdir():
        _sync_file(file)
    if destination.is_file():
        raise ArtifactError(
            f"{destination} is a file, but this artifact is a folder. Give another path."
        )
    existing = list(destination.iterdir()) if destination.exists() else []
    if existing and not (destination / kind.mark).is_file():
        raise ArtifactError(
            f"{destination} already holds other files, and no {kind.name}. Give a new or empty "
            "folder."
        )
    stale = [
        f for f in existing if kind.replaced and kind.replaced.fullmatch(f.name) and f.is_file()
    ]
    _carry_over(destination, [entry for entry in existing if entry not in stale], made)
    inside = None
    if destination.exists():
        permissions.inherit(made, destination)
        with contextlib.suppress(OSError):
            inside = Path.cwd() if Path.cwd().is_relative_to(destination) else None
    _sync_folder(made)
    if not existing:
        if sys.platform == "win32" and destination.exists():
            destination.rmdir()
        os.replace(made, destination)
    elif not _exchange(made, destination):
        raise ArtifactError(
            f"{destination} exists, and this file system cannot replace a folder in one step. "
            "Save to a new folder."
        )
    _sync_folder(destination.parent)
    if inside is not None:  # the working directory went with the old folder
        os.chdir(inside)


def _carry_over(old: Path, entries: list[Path], new: Path) -> None:
    """Give the folder `new` the entries of `old` that it lacks, and the permissions of the rest."""
    written = {file.name for file in new.iterdir()}
    for name in written:
        if (old / name).is_file():
            permissions.inherit(new / name, old / name)
        else:
            permissions.narrow(new / name, parts_of(old))
    for entry in entries:
        if entry.name not in written or _is_folder(entry):
            _link_tree(entry, new / entry.name)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _link_tree(source: Path, target: Path) -> None:
    if not _is_folder(source):
        _link(source, target)
        return
    if os.path.ismount(source):  # it would leave with the old folder, and be emptied
        raise ArtifactError(f"{source} is a mount point, which cannot move. Save to a new folder.")
    target.mkdir()
    for entry in source.iterdir():
        _link_tree(entry, target / entry.name)
    shutil.copystat(source, target)
    permissions.inherit(target, source)


def _link(source: Path, target: Path) -> None:
    """Give one of the user's files a place in the new folder, without taking it from the old."""
    try:
        os.link(source, target, follow_symlinks=False)
    except FileExistsError:
        raise
    except (OSError, NotImplementedError):
        shutil.copy2(source, target, follow_symlinks=False)
        if not target.is_symlink():
            permissions.inherit(target, source)
            _sync_file(target)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, if the system can."""
    if sys.platform == "win32":
        return False
    libc = ctypes.CDLL(None, use_errno=True)
    one, other = os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _RENAME_EXCHANGE)
    elif hasattr(libc, "renamex_np"):  # macOS
        failed = libc.renamex_np(one, other, _RENAME_EXCHANGE)
    else:
        return False
    code = ctypes.get_errno()
    if failed and code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV):
        raise OSError(code, os.strerror(code))
    return not failed


def _sync_file(path: Path) -> None:
    with open(path, "r+b" if sys.platform == "win32" else "rb") as file:
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
