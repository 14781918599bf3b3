"""The child's side of `process.Worker`: one JSON line in, one out."""

import ctypes
import json
import os
import pkgutil
import signal
import sys
import traceback

from benchmarks import THREADS

_PR_SET_PDEATHSIG = 1


def main() -> None:
    # A stopped worker would otherwise outlive a driver that was killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # or Ctrl-C would be cached as a failure
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what libraries print goes to the log
    kept = None
    for line in sys.stdin:
        request = json.loads(line)
        name = request["name"]
        try:
            function = pkgutil.resolve_name(name) if ":" in name else getattr(kept, name)
            value = function(**request["arguments"])
            if request["keep"]:
                kept, value = value, None
            reply = json.dumps({"value": value})
        except Exception as error:
            traceback.print_exc()
            reply = json.dumps({"error": f"{type(error).__name__}: {error}"[:2000]})
        print(reply, file=replies, flush=True)


if __name__ == "__main__":
    main()
