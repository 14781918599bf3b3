"""Measure how many random models with a dynamic batch and length are right at every size.

    python -m tools.random_programs [--first SEED] [--count N] [--backend NAME] [SEED ...]

Each is exported with `verify=False` and compared with eager PyTorch at about 20 sizes, on the
backends in turn. It fails if any is wrong or broken, or if under 97% are right.
"""

import argparse
import multiprocessing
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import trainmod
from tests.exporter import programs

SECONDS_PER_PROGRAM = 120
PROGRAMS_PER_PROCESS = 60


def run(program, backend):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return programs.judge(program, Path(folder), backend)
        except Exception:
            return "broken", traceback.format_exc(-4)


def verdicts(jobs):
    """Of each (program, backend), from a child process, so that a crash is a verdict too."""
    context = multiprocessing.get_context("fork")

    def work(jobs, pipe):
        for job in jobs:
            pipe.send(run(*job))

    while jobs:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(jobs[:PROGRAMS_PER_PROCESS], sender))
        child.start()
        sender.close()
        for _ in jobs[:PROGRAMS_PER_PROCESS]:
            jobs = jobs[1:]
            try:
                if not receiver.poll(SECONDS_PER_PROGRAM):
                    raise EOFError
                yield receiver.recv()
            except EOFError:
                yield "broken", "it crashed or hung"
                break
        child.kill()
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seeds", nargs="*", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=360)
    parser.add_argument("--backend", action="append")
    options = parser.parse_args()
    backends = options.backend or trainmod.available_backends()
    seeds = options.seeds or range(options.first, options.first + options.count)
    jobs = [(programs.generate(seed), backends[seed % len(backends)]) for seed in seeds]
    counts = Counter()
    for seed, (program, backend), (verdict, why) in zip(seeds, jobs, verdicts(jobs), strict=True):
        counts[verdict] += 1
        if verdict != "right":
            print(f"seed {seed} on {backend}: {verdict}: {why}\n    {program}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return counts["wrong"] or counts["broken"] or counts["right"] < 0.97 * len(jobs)


if __name__ == "__main__":
    sys.exit(bool(main()))
