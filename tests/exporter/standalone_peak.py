"""Print the private bytes that loading a standalone `train` model and three steps add.

usage: standalone_peak FOLDER BATCH.npz
"""

import json
import sys
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks.process import megabytes
from trainmod.backends.table import backend_named


def main(folder, batch):
    listing = json.loads((folder / "trainmod.json").read_text())
    backend, weights = backend_named(listing["backend"]), folder / listing["weights"]
    if listing["weights"].endswith(".ptd"):  # its bindings may need torch, which is no part of it
        from trainmod.backends.executorch import runtime

        runtime.bindings()
    sizes = [megabytes("RssAnon")]

    def watch():
        while True:
            sizes.append(megabytes("RssAnon"))
            time.sleep(0.001)

    threading.Thread(target=watch, daemon=True).start()
    path = folder / listing["models"]["train"]["file"]
    run = backend.open_standalone(path, weights, listing["session_options"])
    state = np.fromfile(folder / "state.bin", "<f4")
    for _ in range(3):
        *_, state = run([*batch, state, np.float32([1e-3])])
    print(int((max(sizes) - sizes[0]) * 1e6))


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(np.load(sys.argv[2]).values()))
