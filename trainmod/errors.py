"""The exception types. A message says what was expected, what came, and what to do."""

from collections.abc import Iterable


class TrainmodError(Exception):
    """The base of every error that trainmod raises on purpose."""


class InputError(TrainmodError):
    """An argument or a batch is not what the call takes. Nothing was changed."""


class ArtifactError(TrainmodError):
    """A file cannot be read or written, is damaged, or is of the wrong kind."""


class ExportError(TrainmodError):
    """A model cannot be exported, or its exported gradients are not right."""


class BackendUnavailableError(TrainmodError):
    """The runtime that a call needs is missing or unusable."""


class StateError(TrainmodError):
    """A call came at the wrong time, or training cannot go on."""


def quoted(names: Iterable[object], most: int = 12) -> str:
    """Names as a list in a message."""
    shown = [repr(name) for name in names]
    if len(shown) > most:
        shown[most:] = [f"and {len(shown) - most} more"]
    return ", ".join(shown) or "none"
