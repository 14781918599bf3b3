"""The suites beside the race of steps. Each measures one thing, and returns it as Markdown."""

from __future__ import annotations

import datetime
import pkgutil
from pathlib import Path

from benchmarks import report
from benchmarks.lab import Lab
from benchmarks.run import machine

# Each is a module of this package with a function `run(lab)`.
SUITES = ("memory", "quantisation", "generation", "standalone", "browser")


def run(name: str, lab: Lab, folder: Path) -> str:
    """Run a suite, and keep what it found in `folder` for `publish`."""
    found = pkgutil.resolve_name(f"benchmarks.{name}:run")(lab)
    cores = "{threads} cores of {processor}".format_map(machine())
    text = f"Measured on {datetime.date.today()} with {cores}.\n\n{found}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.md").write_text(text, encoding="utf-8")
    return text


def publish(folder: Path, page: Path) -> list[str]:
    """Write into `page` the suites that have run, and return their names."""
    names = [name for name in SUITES if (folder / f"{name}.md").is_file()]
    for name in names:
        report.replace_section(page, name, (folder / f"{name}.md").read_text(encoding="utf-8"))
    return names
