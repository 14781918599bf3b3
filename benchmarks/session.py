"""What runs in a contender's own process."""

from __future__ import annotations

import itertools
import pkgutil
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks import gradients
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.probes.bare import bare_timer
from benchmarks.process import megabytes
from benchmarks.timing import median_seconds
from benchmarks.workload import Workload

# Past this, a step gains nothing from warm caches and is too dear to run twice.
_SLOW_STEP_SECONDS = 0.1


def _contender(workload: dict[str, Any], name: str) -> Contender:
    work = Workload(**workload)
    kind = pkgutil.resolve_name(f"benchmarks.contenders.{CONTENDERS[name].code}")
    return kind(work, work.folder / name)


def export(workload: dict[str, Any], name: str, started: float) -> dict[str, float]:
    contender = _contender(workload, name)
    contender.export()
    files = (file for file in contender.folder.rglob("*") if file.is_file())
    return {
        "seconds": time.monotonic() - started,
        "peak_mb": megabytes("VmHWM"),
        "size_mb": sum(file.stat().st_size for file in files) / 1e6,
    }


class Session:
    """A loaded contender. Its weights stay the oracle's until `first_update`."""

    def __init__(self, workload: dict[str, Any], name: str, started: float) -> None:
        self.contender = contender = _contender(workload, name)
        contender.import_libraries()
        self.imports_mb = megabytes("VmRSS")
        contender.load()
        draws = range(gradients.DRAWS)
        self.batches = [contender.convert(contender.workload.batch(draw)) for draw in draws]
        self.next_batch = itertools.cycle(self.batches).__next__
        contender.forward_backward(self.batches[0])
        self.startup_seconds = time.monotonic() - started
        self.slow = False

    def save_gradients(self, draw: int, folder: str) -> None:
        """Draws are asked for in order, and the first has already run."""
        if draw:
            self.contender.forward_backward(self.batches[draw])
        gradients.save(Path(folder), self.contender.gradients())

    def first_update(self) -> float:
        """Finish the first step; the time since the process started, less the gradient check's."""
        first_step = self.startup_seconds + median_seconds(self.contender.update, 0)
        self.slow = median_seconds(self.step, 0.1) > _SLOW_STEP_SECONDS
        return first_step

    def step(self) -> None:
        self.contender.forward_backward(self.next_batch())
        self.contender.update()

    def forward_backward(self) -> None:
        self.contender.forward_backward(self.next_batch())

    def round(self, seconds: float) -> dict[str, float]:
        if not self.slow:
            median_seconds(self.step, seconds / 10)  # the others have emptied the caches
            whole = median_seconds(self.step, seconds * 0.6)
            alone = median_seconds(self.forward_backward, seconds * 0.3)
            return {"step": whole, "forward_backward": alone}
        parts: list[float] = []

        def split_step() -> None:
            parts.append(median_seconds(self.forward_backward, 0))
            self.contender.update()

        whole = median_seconds(split_step, seconds)
        return {"step": whole, "forward_backward": statistics.median(parts)}

    def memory(self) -> dict[str, float]:
        return {"imports_mb": self.imports_mb, "peak_mb": megabytes("VmHWM")}

    def drift(self, steps: int) -> float:
        """Megabytes by which the resident size grows over `steps` steps."""
        before = megabytes("VmRSS")
        for _ in range(steps):
            self.step()
        return megabytes("VmRSS") - before

    def overhead(self, seconds: float) -> dict[str, float]:
        """Our step and the runtime's bare call on the same file, turn by turn."""
        bare, turn = bare_timer(self.contender), seconds / 100
        turns = [(bare(turn), median_seconds(self.step, turn)) for _ in range(50)]
        return {
            "bare": statistics.median(bare for bare, _ in turns),
            "above": statistics.median(step - bare for bare, step in turns),
        }
