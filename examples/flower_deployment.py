"""A Flower deployment on loopback: a SuperLink and its SuperNodes, run by Flower's own commands."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import psutil

HOST = "127.0.0.1"
START_SECONDS = 300

Settings = Mapping[str, str | int | float | Path]


class Deployment:
    """Use it in `with`, which at its end kills every process that was started."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: list[subprocess.Popen] = []
        self.ports: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Each service starts processes of its own, some of them outside its process group.
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.returncode is None:
                    kill_tree(psutil.Process(process.pid))
            process.wait()

    def start_link(self) -> None:
        link = self.serve("link", "flower-superlink", "--disable-runtime-dependency-installation")
        deadline = time.monotonic() + START_SECONDS
        while not listens(self.ports[0]):
            if link.poll() is not None or time.monotonic() > deadline:
                sys.exit("The SuperLink did not start.")
            time.sleep(0.2)

    def start_node(self, settings: Settings) -> subprocess.Popen:
        arguments = ["--superlink", f"{HOST}:{self.ports[0]}", "--node-config", pairs(settings)]
        return self.serve(f"node-{len(self.ports)}", "flower-supernode", *arguments)

    def run(self, app: Path, settings: Settings) -> None:
        """Submit the app, show its log as it comes, and exit unless it ran to its end."""
        home = self.folder / "user"
        home.mkdir()
        (home / "config.toml").write_text(
            '[superlink]\ndefault = "loopback"\n\n'
            f'[superlink.loopback]\naddress = "{HOST}:{self.ports[0]}"\ninsecure = true\n'
        )
        self.start("user", "flwr", "run", app, "--stream", "--run-config", pairs(settings)).wait()
        # `flwr run` succeeds once the run is submitted, however that ends.
        listing = self.start("user", "flwr", "list", "--format", "json", stdout=subprocess.PIPE)
        statuses = [run["status"] for run in json.loads(listing.communicate()[0]).get("runs", [])]
        if statuses != ["finished:completed"]:
            sys.exit(f"Flower's run did not complete ({', '.join(statuses) or 'not started'}).")

    def serve(self, name: str, *command: str) -> subprocess.Popen:
        self.ports.append(free_port(self.ports))
        address = ["--insecure", "--host", HOST, "--port", str(self.ports[-1])]
        process = self.start(name, *command, *address, stdout=subprocess.DEVNULL)
        # A service's children leave when it is gone, which a killed one is only once it is reaped.
        threading.Thread(target=process.wait, daemon=True).start()
        return process

    def start(self, name: str, *command: str | Path, stdout: int | None = None) -> subprocess.Popen:
        environment = os.environ | {
            "FLWR_HOME": str(self.folder / name),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_LOG_LEVEL": os.environ.get("FLWR_LOG_LEVEL", "ERROR"),
            # Flower finds its own commands on the path, which may lack this environment.
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
            "PYTHONUNBUFFERED": "1",
            "no_proxy": HOST,
        }
        self.processes.append(subprocess.Popen(command, env=environment, stdout=stdout))
        return self.processes[-1]


def kill_tree(root: psutil.Process) -> None:
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def free_port(taken: list[int]) -> int:
    while True:
        with socket.create_server((HOST, 0)) as probe:
            if (port := probe.getsockname()[1]) not in taken:
                return port


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def pairs(settings: Settings) -> str:
    """`settings` in the form of `--node-config` and `--run-config`, whose values are TOML."""
    return " ".join(f"{key}={json.dumps(value, default=str)}" for key, value in settings.items())
