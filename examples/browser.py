"""Build the page in browser/, which learns your handwriting, and serve it on this machine."""

import argparse
import contextlib
import shutil
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import digits
import torch
from common import temporary_artifact

import trainmod

PAGE = Path(__file__).with_suffix("")
RUNTIME = PAGE / "node_modules/onnxruntime-web/dist"
RUNTIME_FILES = ("ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm")


def export(folder: Path) -> None:
    """Write a standalone model whose first state has learnt the digits, and those digits."""
    (images, labels), held_out = digits.split_digits()
    torch.manual_seed(0)
    model = digits.DigitsNet()
    batch = {0: torch.export.Dim("batch", max=digits.BATCH_SIZE)}
    trainmod.export_standalone(
        model,
        tuple(torch.from_numpy(array[: digits.BATCH_SIZE]) for array in (images, labels)),
        folder,
        output_names=("loss", "logits"),
        dynamic_shapes=(batch, batch),
    )
    with temporary_artifact("onnxruntime") as path:
        digits.export(model, path, (images, labels))
        checkpoint = path.with_name("trained.safetensors")
        with trainmod.load(path) as module:
            digits.train(module, (images, labels), epochs=10, progress=False)
            print(f"Held-out accuracy {digits.accuracy(module, held_out):.1%}")
            trainmod.save_checkpoint(checkpoint, module)
        trainmod.checkpoint_to_state(folder, checkpoint).astype("<f4").tofile(folder / "state.bin")
    images.astype("<f4").tofile(folder / "images.bin")
    labels.astype("u1").tofile(folder / "labels.bin")


class Handler(SimpleHTTPRequestHandler):
    def end_headers(self) -> None:
        self.send_header("Cache-Control", "no-cache")  # or a browser may mix two exports' files
        super().end_headers()

    def log_request(self, *_: object) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets the site, which any static host can serve")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    options = parser.parse_args()
    if not RUNTIME.is_dir():
        sys.exit(f"onnxruntime-web is missing. Run `npm install` in {PAGE}.")
    try:
        handler = partial(Handler, directory=options.folder)
        server = ThreadingHTTPServer(("127.0.0.1", options.port), handler)
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {options.port}: {error}. Pass another with --port.")

    options.folder.mkdir(parents=True, exist_ok=True)
    export(options.folder / "model")
    page = [PAGE / "index.html", PAGE / "style.css", *PAGE.glob("*.js")]
    for file in [*page, *(RUNTIME / name for name in RUNTIME_FILES)]:
        shutil.copy(file, options.folder)
    print(f"Open http://127.0.0.1:{server.server_port}/ (Ctrl-C stops the server)", flush=True)
    with server, contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()


if __name__ == "__main__":
    main()
