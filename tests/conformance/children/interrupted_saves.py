"""usage: interrupted_saves ARTIFACT FOLDER

Save in forked processes that are killed, or run out of room, at every point of the way. Each try
has its own folder, and prints a line of JSON that says how it ended. FOLDER/KIND/old and
FOLDER/KIND/new hold undisturbed saves from before and after the weights changed.
"""

import itertools
import json
import os
import resource
import signal
import sys
import traceback
from functools import partial
from pathlib import Path

import trainmod
from tests.conformance.children import any_batch
from tests.conformance.recordings import copy

# The built-in functions between which the disk can look different.
WRITING = {"open", "write", "writelines", "flush", "close", "__exit__", "fsync", "truncate"}
WRITING |= {"ftruncate", "mkdir", "rmdir", "rename", "replace", "link", "unlink", "remove"}
ENDINGS = {0: "saved", 3: "refused", -signal.SIGKILL: "killed", -signal.SIGXFSZ: "killed"}


def kill_before_call(number):
    calls = []

    def watch(_frame, event, function):
        if event != "c_call" or (name := function.__name__) not in WRITING:
            return
        on_files = function.__module__ in {"posix", "io", "_io"} or hasattr(
            function.__self__, "fileno"
        )
        # A run of writes counts once: `limit_files` is what kills within one.
        if on_files and [*calls[-1:], name] != ["write", "write"]:
            if len(calls) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            calls.append(name)

    sys.setprofile(watch)


def limit_files(size, action):
    """Past `size` bytes, the kernel fails a write (SIG_IGN) or ends the process in it (SIG_DFL)."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, action)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def attempt(save, fault, path):
    if (child := os.fork()) == 0:
        try:
            fault()
            save(path)
            os._exit(0)
        except trainmod.ArtifactError:
            os._exit(3)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return ENDINGS.get(status, f"failed with status {status}")


def try_every_fault(kind, save, folder, name):
    tries = itertools.count()

    def run(fault_name, fault, over_old):
        path = folder / str(next(tries)) / name
        path.parent.mkdir()
        if over_old:
            copy(folder / "old" / name, path)
        ending = attempt(save, fault, path)
        record = {"kind": kind, "fault": fault_name, "over_old": over_old, "ending": ending}
        print(json.dumps(record | {"path": str(path)}), flush=True)
        return ending

    largest = max(file.stat().st_size for file in (folder / "new").rglob("*") if file.is_file())
    for over_old in (False, True):
        for number in range(1000):
            if run("kill", partial(kill_before_call, number), over_old) != "killed":
                break
        for size in (0, 100, largest // 2, largest - 1):
            run("kill", partial(limit_files, size, signal.SIG_DFL), over_old)
            run("full", partial(limit_files, size, signal.SIG_IGN), over_old)


def main(artifact, folder):
    module = trainmod.load(artifact, threads=1)  # a pool's threads would not survive the fork
    optimizer = trainmod.optim.AdamW(module.named_parameters(), lr=0.1)
    saves = {
        "save": (module.save, artifact.name),
        "export_inference": (module.export_inference, f"deployed{artifact.suffix or '.onnx'}"),
        "save_checkpoint": (
            lambda path: trainmod.save_checkpoint(path, module, optimizer),
            "run.safetensors",
        ),
    }
    for age in ("old", "new"):
        module.execute_forward_backward("forward", any_batch(module))
        optimizer.step(module.named_gradients())
        for kind, (save, name) in saves.items():
            (folder / kind / age).mkdir(parents=True)
            save(folder / kind / age / name)
    for kind, (save, name) in saves.items():
        try_every_fault(kind, save, folder / kind, name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
