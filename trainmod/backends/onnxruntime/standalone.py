"""One model of a standalone export, run as an app would: through the plain inference API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainmod.arrays import Array
from trainmod.backends.onnxruntime import runtime


class Runner:
    def __init__(self, path: Path, weights: Path | None, options: Mapping[str, Any]) -> None:
        """The runtime finds `weights` by itself. `options` are as in `trainmod.json`."""
        ort = runtime.package()
        settings = ort.SessionOptions()
        settings.log_severity_level = 4  # a failure is raised, and need not be printed as well
        for name, value in options.items():
            if name == "config_entries":
                for key, text in value.items():
                    settings.add_session_config_entry(key, text)
            elif isinstance(value, str):  # a member of the option's enumeration
                setattr(settings, name, getattr(getattr(settings, name), value))
            else:
                setattr(settings, name, value)
        self._session = ort.InferenceSession(
            str(path), settings, providers=["CPUExecutionProvider"]
        )
        self._names = [port.name for port in self._session.get_inputs()]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        return list(self._session.run(None, dict(zip(self._names, inputs, strict=True))))
