"""A step of `cnn` in Chromium, beside TensorFlow.js and onnxruntime-web's own training recipe."""

from __future__ import annotations

import json
import statistics
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, Error, Page, sync_playwright

from benchmarks import ROOT, THREADS
from benchmarks.formatting import number, table
from benchmarks.lab import Lab, say
from benchmarks.process import WorkerError
from benchmarks.race import Schedule, in_turn
from benchmarks.ratios import paired

PAGES = ROOT / "benchmarks/web"
CHROMIUM = ROOT / ".venv-chromium/chromium"
OURS = "trainmod, on onnxruntime-web"
# Each one's module in PAGES, and the options of its `load`.
CONTENDERS = {
    OURS: ("standalone", {}),
    "ONNX Runtime's recipe": ("recipe", {}),
    "TensorFlow.js, as it comes": ("tfjs", {"kernels": []}),
    "TensorFlow.js, given that kernel": ("tfjs", {"kernels": ["Conv2DBackpropFilter"]}),
    "TensorFlow.js, given both gradients of a convolution": (
        "tfjs",
        {"kernels": ["Conv2DBackpropFilter", "Conv2DBackpropInput"]},
    ),
}
_LOSS_TOLERANCE = 2e-3
_STEPS_A_TURN = 5


@contextmanager
def _serving(files: Path) -> Iterator[str]:
    """Serve PAGES on loopback, and `files` under /files/. Yields the address."""

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path: str) -> str:
            self.directory = str(files if path.startswith("/files/") else PAGES)
            return super().translate_path(path.removeprefix("/files"))

        def end_headers(self) -> None:
            # Without these, a page has no shared memory, and so no threads.
            self.send_header("Cross-Origin-Opener-Policy", "same-origin")
            self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
            super().end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def _steps(page: Page, count: int) -> dict[str, list[float]]:
    return page.evaluate("count => steps(count)", count)


def _start(page: Page, label: str, threads: int, expected: list[float]) -> str | None:
    """Load a contender and make its first steps. Returns why it cannot race, if it cannot."""
    module, options = CONTENDERS[label]
    try:
        page.evaluate("given => load(...given)", [module, options | {"threads": threads}])
        losses = _steps(page, len(expected))["losses"]
    except Error as error:
        return f"failed: `{error.message.splitlines()[0].removeprefix('Page.evaluate: ')}`"
    if not np.allclose(losses, expected, rtol=_LOSS_TOLERANCE, atol=0):
        return f"wrong: its losses are {np.round(losses, 4).tolist()}"
    return None


def _rows(browser: Browser, address: str, threads: int, expected: list[float]) -> list[list[str]]:
    pages, faults = {}, {}
    with ExitStack() as stack:
        for label in CONTENDERS:
            say(f"starting {label} (threads: {threads})")
            page = stack.enter_context(browser.new_context()).new_page()
            page.goto(address)
            if fault := _start(page, label, threads, expected):
                faults[label] = fault
            else:
                pages[label] = page
        if OURS in faults:
            raise WorkerError(f"{OURS}: {faults[OURS]}")
        rounds: dict[str, list[float]] = {label: [] for label in pages}
        for turn in range(Schedule.rounds):
            for label in in_turn(list(pages), turn):
                rounds[label].append(statistics.median(_steps(pages[label], _STEPS_A_TURN)["ms"]))

    def cells(label: str) -> list[str]:
        if label in faults:
            return [faults[label]]
        ratio = "" if label == OURS else f"{paired(rounds[label], rounds[OURS])}"
        return ["right", number(statistics.median(rounds[label])), ratio]

    return [[str(threads), label, *cells(label)] for label in CONTENDERS]


def _version(package: str) -> str:
    return json.loads((PAGES / "node_modules" / package / "package.json").read_text())["version"]


def run(lab: Lab) -> str:
    """Export, measure, and return the table."""
    if not (CHROMIUM.exists() and (PAGES / "node_modules").is_dir()):
        raise WorkerError("the browser suite needs Chromium and npm packages: use `make bench`")
    work = lab.workload("cnn")
    lab.prepare_oracle(work)
    folder = work.folder / "browser"
    arguments = {"workload": asdict(work), "target": folder, "fresh": not lab.keep_exports}
    record = lab.prepared(folder, "benchmarks.contenders.browser:export", **arguments)
    if "error" in record:
        raise WorkerError(record["error"])
    with (
        _serving(folder) as address,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM) as browser,
    ):
        rows = [row for n in (1, THREADS) for row in _rows(browser, address, n, record["value"])]
        versions = (
            f"Chromium {browser.version}, with onnxruntime-web {_version('onnxruntime-web')} for "
            f"trainmod and {_version('onnxruntime-web-training')} for the recipe, and "
            f"TensorFlow.js {_version('@tensorflow/tfjs')}."
        )
    header = ["threads", "contender", "losses", "step, ms", "times ours"]
    return f"{versions}\n\n{table(header, rows, text_columns=3)}"
