"""Time trainmod's backends beside PyTorch and each runtime's own recipe."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import ROOT, report, run, suites
from benchmarks.contenders import CONTENDERS, OURS, PEERS
from benchmarks.lab import Lab, cache_folder, say
from benchmarks.process import Limits, MachineFullError, WorkerError
from benchmarks.race import Schedule
from benchmarks.workload import DEFAULT_MODELS, MODELS, OPTIONAL_MODELS

_CACHE = ROOT / ".bench_cache"
_SUITES = ("steps", *suites.SUITES)


def _names(known: Sequence[str], **groups: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = {name for word in text.split(",") for name in groups.get(word, [word])}
        if unknown := sorted(chosen - set(known)):
            choices = ", ".join([*known, *groups])
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {choices}")
        return [name for name in known if name in chosen]

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "--suites",
        type=_names(_SUITES, all=_SUITES),
        help=f"all, or any of {','.join(_SUITES)}. By default all, or with --models, "
        "--contenders or --steps-only just the steps",
    )
    add(
        "--models",
        type=_names(DEFAULT_MODELS + OPTIONAL_MODELS, usual=MODELS),
        default=DEFAULT_MODELS,
        help=f"any of {','.join(DEFAULT_MODELS + OPTIONAL_MODELS)}, or usual for the first seven. "
        "By default all but the last two",
    )
    add(
        "--contenders",
        type=_names(list(CONTENDERS), ours=OURS, peers=PEERS),
        default=list(CONTENDERS),
        help=f"ours, peers, or any of {','.join(CONTENDERS)}",
    )
    add(
        "--reference",
        type=Path,
        default=ROOT / "benchmarks/reference/models.py",
        help="the file that defines the models",
    )
    add(
        "--stock-python",
        type=Path,
        default=ROOT / ".venv-stock/bin/python",
        help="an interpreter with stock onnxruntime",
    )
    add("--rounds", type=int, default=Schedule.rounds, help="default: %(default)s")
    add("--seconds", type=float, default=Schedule.seconds, help="of a turn (%(default)s)")
    add("--memory-cap", type=float, default=Limits.gigabytes, help="GB a process (%(default)s)")
    add("--time-limit", type=float, default=Limits.seconds, help="seconds a task (%(default)s)")
    add("--cache", type=Path, default=_CACHE, help="for prepared files and logs")
    add("--results", type=Path, default=_CACHE / "results.json", help="the run's JSON file")
    add("--steps-only", action="store_true", help="skip peaks, growth, overhead and AdamW alone")
    add("--keep-exports", action="store_true", help="reuse trainmod's exports from the last run")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--prepare", action="store_true", help="export and compile, but time nothing")
    mode("--publish", action="store_true", help="only write the last results into the manual")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.publish:
        page = ROOT / "docs/performance.md"
        published = suites.publish(options.results.parent, page)
        if options.results.is_file():
            report.publish(json.loads(options.results.read_text()), page)
        elif not published:
            parser.error(f"{options.results} does not exist: run the benchmark first")
        return
    if sys.platform != "linux":
        parser.error("the benchmark reads memory from /proc, so it needs Linux")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not options.reference.is_file():
        parser.error(
            f"{options.reference} does not exist. Pass --reference PATH for a file like "
            "benchmarks/reference/models.py, or leave it out for that one."
        )
    needs_stock = any(CONTENDERS[name].library == "onnxruntime" for name in options.contenders)
    if needs_stock and not options.stock_python.exists():
        parser.error(
            f"the onnxruntime contender needs stock onnxruntime, and {options.stock_python} does "
            "not exist. Use `make bench`, which creates it, or pass --stock-python PATH."
        )
    lab = Lab(
        options.reference.resolve(),
        cache_folder(options.cache.resolve(), options.reference),
        options.stock_python.absolute(),  # resolving the link would leave its environment
        Limits(options.memory_cap, options.time_limit),
        options.keep_exports,
    )
    is_narrowed = options.steps_only or any(
        getattr(options, name) != parser.get_default(name) for name in ("models", "contenders")
    )
    for name in options.suites or (["steps"] if is_narrowed else _SUITES):
        if name == "steps":
            _steps(lab, options)
        elif not options.prepare:
            print(f"### {name.capitalize()}\n\n{suites.run(name, lab, options.results.parent)}\n")


def _steps(lab: Lab, options: argparse.Namespace) -> None:
    extras = not options.steps_only
    exports = run.prepare(lab, options.models, options.contenders, extras)
    if not options.prepare:
        schedule = Schedule(options.rounds, options.seconds)
        results = run.measure(lab, exports, schedule, extras, options.results)
        print(report.markdown(results), report.verdicts(results), sep="\n\n")
        say(f"\nResults are in {options.results}, and each process's log under {lab.cache}.")


if __name__ == "__main__":
    try:
        main()
    except (MachineFullError, WorkerError) as error:
        sys.exit(str(error))
