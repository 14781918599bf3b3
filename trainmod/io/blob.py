"""The bytes of a file, mapped so that large weights are never held twice."""

from __future__ import annotations

import math
import mmap
import os
import stat
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainmod.arrays import Array, aligned_copy
from trainmod.errors import ArtifactError
from trainmod.io import artifact_files, checksum, kinds

# Frozen weights that together pass this size stay in their file, apart from the small ones.
MAP_ABOVE = 32 << 20
SMALL = 64 << 10
QUANTISED = ("int8", "uint8", "float16")
# A quantised weight is there to save memory, so it counts as this many times its size.
QUANTISED_BULK = 16


class Blob:
    """A file or the bytes of one. `role` names it in messages when it has no path."""

    def __init__(self, source: Path | bytes, role: str) -> None:
        self.data: bytes | mmap.mmap
        self.path = source if isinstance(source, Path) else None
        self.name = str(self.path or role)
        self._seal: bytes | None = None
        if isinstance(source, bytes):
            self.data = source
        else:
            try:
                self.data = self._map(source)
            except OSError as error:
                raise ArtifactError(
                    f"cannot read {source} ({role}): {error.strerror}. Check the path, and that "
                    "the whole artifact was copied."
                ) from error
        if not len(self.data):
            raise ArtifactError(f"{self.name} is empty. Copy it again, or export the model again.")
        kinds.refuse_pointer(self.data[: kinds.HEAD_SIZE], self.name)

    def _map(self, path: Path) -> bytes | mmap.mmap:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a device, pipe or socket"
            raise ArtifactError(f"{path} must be a file, but is {kind}. Check the path.")
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        artifact_files.note_read(path)
        self._stamp = self._current_stamp()
        return mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) if self._stamp[0] else b""

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def opened_path(self) -> str:
        """A path by which a library opens this very file, even if another has taken its name."""
        by_descriptor = f"/dev/fd/{self._descriptor}"
        return by_descriptor if os.path.exists(by_descriptor) else str(self.path)

    @property
    def is_sealed(self) -> bool:
        return checksum.is_sealed(self.data)

    def verify(self) -> None:
        """Refuse the file unless it ends in its own checksum."""
        if self._seal is None:
            if self.path is None:
                checksum.verify(self.data, self.name)
            else:
                checksum.verify_file(self._descriptor, self.name)
            self._seal = self.data[-checksum.SEAL_SIZE :]

    def check_unchanged(self) -> None:
        """Raise if the file was written in place: reading a map past a file's end is fatal.

        Replacing or deleting the file, as our own saves do, leaves the mapped one as it was.
        """
        if self.path is None or (stamp := self._current_stamp()) == self._stamp:
            return
        if stamp[0] == self._stamp[0] and self.data[-checksum.SEAL_SIZE :] == self._seal:
            checksum.verify_file(self._descriptor, self.name)  # only touched, or copied again
            self._stamp = stamp
            return
        raise ArtifactError(
            f"{self.name} was overwritten while a module was reading weights from it. Keep the "
            "trained weights with save_checkpoint, then load the artifact again."
        )

    def array(
        self, offset: int, shape: Sequence[int], dtype: Any, name: str, size: int | None = None
    ) -> Array:
        """A read-only view of the tensor `name`, for which the file sets `size` bytes aside."""
        is_too_large = len(shape) > 32 or math.prod(n or 1 for n in shape) >= 2**48
        if is_too_large or min(shape, default=0) < 0:
            raise self.damaged(f"{name!r} has an impossible shape")
        needed = math.prod(shape) * np.dtype(dtype).itemsize
        if offset < 0 or offset + needed > len(self.data) or size not in (None, needed):
            held = max(len(self.data) - offset, 0) if size is None else size
            raise self.damaged(f"{name!r} claims {needed} bytes, but it holds {held}")
        return np.frombuffer(self.data, dtype, math.prod(shape), offset).reshape(shape)

    def beside(self, location: str) -> Blob:
        """The external data that this file refers to as `location`."""
        if self.path is None:
            raise ArtifactError(
                f"{self.name} keeps weights in the external data file {location!r}, which bytes "
                "cannot reach. Load it from its path."
            )
        folder = Path(os.path.realpath(self.path)).parent
        relative = location.replace("\0", "")
        # A model hub's cache names its files by links, into one folder of hashes.
        is_by_link = not os.path.exists(folder / relative)
        target = Path(os.path.realpath((self.path.parent if is_by_link else folder) / relative))
        if is_by_link and not os.path.exists(target):
            target = Path(os.path.realpath(folder / relative))
        if os.path.isabs(location) or not target.is_relative_to(folder):
            raise ArtifactError(
                f"{self.name} points to the external data {location!r}, which is outside its "
                "folder. Keep a model's data beside it, and load only files that you trust."
            )
        if not os.path.exists(target):
            raise ArtifactError(
                f"the external data file {target} of {self.name} is missing. Copy the two together."
            )
        return Blob(target, "external data")

    def evict(self) -> None:
        """Stop counting the pages read so far against this process."""
        if isinstance(self.data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self.data.madvise(mmap.MADV_DONTNEED)

    def damaged(self, problem: str) -> ArtifactError:
        return ArtifactError(
            f"{self.name} is truncated, damaged or of the wrong kind: {problem}. Copy it again, "
            "or export the model again."
        )


def bulk(array: Array) -> int:
    """The size by which to judge whether `array` is worth a private copy."""
    return array.nbytes * (QUANTISED_BULK if array.dtype.name in QUANTISED else 1)


def copied(views: Mapping[str, Array], blobs: Sequence[Blob]) -> dict[str, Array]:
    """Writable copies of views into `blobs`."""
    copies = {}
    for name, view in views.items():
        copies[name] = aligned_copy(view)
        if view.nbytes > SMALL:
            for blob in blobs:
                blob.evict()
    return copies


def settled(views: Mapping[str, Array], blobs: Sequence[Blob]) -> dict[str, Array]:
    """Constants to keep: large ones of a large model as they are, and copies of the rest.

    A module with no view left does not depend on its file at all.
    """
    if sum(map(bulk, views.values())) <= MAP_ABOVE:
        return copied(views, blobs)
    small = {n: v for n, v in views.items() if bulk(v) <= SMALL or not v.flags.aligned}
    kept = dict(views) | copied(small, blobs)
    for blob in blobs:
        blob.evict()
    return kept


def is_view(array: Array) -> bool:
    """Whether `settled` left this array in its file."""
    return not array.flags.writeable
