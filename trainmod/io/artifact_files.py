"""The files that a module was loaded from or saved to, which its other saves must leave alone."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from trainmod.errors import ArtifactError
from trainmod.io import atomic

_loading: ContextVar[ArtifactFiles | None] = ContextVar("loading", default=None)


def note_read(path: Path) -> None:
    """Count `path` as a part of the artifact that is being loaded, if one is."""
    files = _loading.get()
    if files is not None:
        files._parts.add(path)


class ArtifactFiles:
    """Knows a file by any spelling or link, and after it is renamed."""

    def __init__(self) -> None:
        # What `load` or `save` was given, and the files in it or beside it.
        self._artifacts = _Files()
        self._parts = _Files()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Take in each file that is passed to `note_read` meanwhile."""
        token = _loading.set(self)
        try:
            yield
        finally:
            _loading.reset(token)

    def add(self, artifact: Path) -> None:
        """Take in an artifact's file or folder, and its parts."""
        self._artifacts.add(artifact)
        for part in atomic.parts_of(artifact):
            self._parts.add(part)

    def check_other(self, path: Path, what: str) -> None:
        """Refuse to write `what`, which is no trainable artifact, over any of the files."""
        if self._artifacts.holds(path) or self._is_part(path):
            raise ArtifactError(
                f"{path} belongs to the artifact that this module was loaded from or saved to, and "
                f"{what} in its place could not be loaded for training. Give another path, or call "
                "module.save to update the artifact."
            )

    def check_artifact(self, path: Path) -> None:
        """Refuse to write a whole artifact over one part of another."""
        if self._is_part(path) and not self._artifacts.holds(path):
            raise ArtifactError(
                f"{path} is one part of the artifact that this module was loaded from or saved to. "
                "Give the path of the artifact itself, or a new one."
            )

    def _is_part(self, path: Path) -> bool:
        if self._parts.holds(path):
            return True
        # A folder's file counts even if it was not read or is missing, as the next load reads it.
        return any(
            atomic.FOLDER_FILES.fullmatch(spelling.name)
            and self._parts.holds(spelling.with_name(atomic.FOLDER_MARK))
            for spelling in (path, Path(os.path.realpath(path)))
        )


class _Files:
    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._identities: set[tuple[int, ...]] = set()

    def add(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            self._identities.add(_identity(path))
            self._paths.add(os.path.realpath(path))

    def holds(self, path: Path) -> bool:
        real = os.path.realpath(path)
        try:
            identity = _identity(Path(real))
        except OSError:
            self._paths.discard(real)  # it was moved or deleted, so its name is free again
            return False
        return real in self._paths or identity in self._identities


def _identity(path: Path) -> tuple[int, ...]:
    # A deleted file's inode is soon given to another.
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
