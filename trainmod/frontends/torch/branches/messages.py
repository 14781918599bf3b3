"""What the user is told of a read that is refused, and of a check that a batch fails."""

from __future__ import annotations

import contextlib
import os
import re
from types import FrameType
from typing import Any

import torch.nn.functional as F
from torch.distributions import Distribution

from trainmod.errors import ExportError
from trainmod.frontends.torch import compat
from trainmod.frontends.torch.remedies import known_remedy
from trainmod.frontends.torch.tracing.location import Location, frames_from, is_users
from trainmod.ir import primitives as prims
from trainmod.ir.graph import walk
from trainmod.ir.value import Value
from trainmod.module.manifest import RANDOM_STATE

_LONGEST = 600


def data_dependent(location: Location) -> ExportError:
    return _known(location) or ExportError(
        f"data-dependent control flow cannot be exported: the code {location} reads a tensor's "
        "value (an `if` on a tensor, .item(), .tolist() or .numpy()), and that value changes from "
        "step to step. Keep it a tensor: compute both branches and choose with torch.where."
    )


def of_branch(condition: Value, location: Location) -> ExportError:
    """Why a branch on `condition` is refused, if both of its ways work."""
    sources = {x["name"] for x in walk([condition]) if x.op in (prims.INPUT, prims.STATE)}
    if sources != {RANDOM_STATE}:
        return data_dependent(location)
    return _known(location) or ExportError(
        f"data-dependent control flow cannot be exported: the code {location} branches on a random "
        "number, as LayerDrop and stochastic depth do, and an artifact takes the same steps each "
        "time. Set its probability to 0, or always compute the layer and choose with torch.where."
    )


def leaves_torch(location: Location) -> ExportError:
    return _known(location) or ExportError(
        f"the code {location} hands a tensor's data-dependent values to NumPy, SciPy or another "
        "library outside torch, and an artifact holds only torch's operators. Write that step with "
        "them. If it needs no gradient, as a matching does, compute it outside the model, from "
        "`predict`'s outputs if need be, and pass its result as an input."
    )


def _known(location: Location) -> ExportError | None:
    remedy = known_remedy(location)
    return ExportError(f"the code {location} cannot be exported. {remedy}") if remedy else None


def plain_number(location: Location) -> ExportError:
    return _known(location) or ExportError(
        f"data-dependent control flow cannot be exported: the code {location} needs a plain Python "
        "number for a size that depends on values, as `range` and a loop over a selection do. Work "
        "on the whole selection at once, or loop over all that it could hold, with a mask."
    )


def of_check(location: Location, reason: str) -> str:
    """The message that an artifact keeps. It names no folder of the machine that exported it."""
    where = str(location)
    if folder := os.path.dirname(location.file or ""):
        where = where.replace(folder + os.sep, "", 1)
    reason = re.sub(r"FakeTensor\(\.\.\.(?:[^()]|\([^()]*\))*\)", "…", reason)
    reason = re.sub(r"\bu\d+\b", "n", reason)  # torch's names for counts
    reason = " ".join(reason.split())[:_LONGEST]
    return f"the batch fails a check {where}" + (f": {reason}" if reason else "")


def of_size_check(frame: FrameType, fact: Any) -> str:
    """The message of the `torch._check` that `frame` is in, or else the relation itself."""
    for caller, _ in frames_from(frame):
        if (message := compat.check_message(caller)) is not None:
            # It is written to be called on failure, and may read values itself.
            with contextlib.suppress(Exception):
                return str(message())
            break
    return f"a size that depends on its values does not meet {fact}"


def known_check(frame: FrameType) -> tuple[bool, str] | None:
    """If torch reads a value to validate an argument: the answer that passes, and the message."""
    for caller, _ in frames_from(frame):
        code, names = caller.f_code, caller.f_locals
        if code is F.gaussian_nll_loss.__code__:
            return False, "a variance is negative"
        if code is Distribution.__init__.__code__:
            kind, constraint = type(names["self"]).__name__, names["constraint"]
            return True, f"parameter {names['param']} of {kind} must satisfy {constraint}"
        if code is compat.VALIDATE_SAMPLE.get().__code__:
            kind = type(names["self"]).__name__
            return True, f"a value must be within the support of {kind}, {names['support']}"
        if is_users(code.co_filename):
            break
    return None
