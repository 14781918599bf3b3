"""Giving a new file no wider permissions than the files that it takes the place of."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Sequence
from pathlib import Path

_ACCESS_LISTS = ("system.posix_acl_access", "system.posix_acl_default")


def inherit(new: Path, old: Path) -> None:
    """Give `new` the owner, group, access lists and mode of `old`, or of what `old` links to."""
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
    if new.stat().st_gid != status.st_gid:
        # The group's rights would go to another group, which gets only what everyone has.
        others = mode & stat.S_IRWXO
        mode &= ~stat.S_IRWXG | others << 3
    if hasattr(os, "getxattr"):
        for name in _ACCESS_LISTS:
            with contextlib.suppress(OSError):  # one that came from the folder
                os.removexattr(new, name)
            with contextlib.suppress(OSError):
                os.setxattr(new, name, os.getxattr(old, name))
    new.chmod(mode)


def narrow(new: Path, others: Sequence[Path]) -> None:
    """Let `new`, which has no predecessor, allow only what all of `others` allow."""
    if not others:
        return
    mode = stat.S_IMODE(new.stat().st_mode)
    for other in others:
        mode &= other.stat().st_mode
    inherit(new, others[0])
    new.chmod(mode & new.stat().st_mode)
