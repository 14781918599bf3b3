"""Each library's matrix-product peak, which takes a turn in every round of a race."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from benchmarks.lab import Lab, say
from benchmarks.process import Worker, WorkerError

_CODE = "benchmarks.probes.matmul"


@contextmanager
def multipliers(lab: Lab, libraries: Iterable[str]) -> Iterator[dict[str, Worker]]:
    """For each library that works, a worker that holds its `matmul.Product`."""
    workers = {}
    with ExitStack() as stack:
        for library in libraries:
            folder = lab.cache / "matmul" / library
            if library == "xnnpack":
                lab.prepared(folder, f"{_CODE}:export_xnnpack", path=folder / "mm.pte")
            say(f"starting {library}'s matrix product")
            runtime = library if library == "onnxruntime" else None
            worker = stack.enter_context(lab.worker(folder, "run", runtime=runtime))
            try:
                worker.create(f"{_CODE}:Product", library=library, path=folder / "mm.pte")
                workers[library] = worker
            except WorkerError as error:
                say(f"  failed: {error}")
        yield workers
