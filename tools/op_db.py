"""Measure which of PyTorch's own operator tests (`op_db`) export with the right gradients.

    python tools/op_db.py results.jsonl [--backend NAME] [--samples N] [--only REGEX] [--again]

Each sample of each differentiable float32 entry becomes a model, which is exported with
`verify=False`, run, and compared with PyTorch at the sample's exact values. An entry is

    right    if every sample's outputs and gradients match, on every backend
    wrong    if any differs, crashes, hangs, or raises anything but an ExportError at export
    refused  otherwise

Results are appended to the file as they come, and a second run goes on from there.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import trainmod
from trainmod.backends.table import BACKENDS
from trainmod.frontends.torch.front_end import TorchFrontEnd
from trainmod.frontends.torch.operators import randomness
from trainmod.frontends.torch.verification import Subject
from trainmod.frontends.torch.verification.oracle import eagerly
from trainmod.module.manifest import RANDOM_STATE

SUFFIXES = {backend.name: backend.suffix or "" for backend in BACKENDS}
SECONDS_PER_ENTRY = 600
# These branch on values, so each further sample in one model doubles the ways to trace.
ONE_SAMPLE_A_MODEL = {"cov"}
VERDICTS = ("wrong", "refused", "right", "skipped")
GROUPS = {
    "`nn.functional.*`": r"nn\.functional\.",
    "Fourier transforms and complex numbers": r"fft\.|i?stft|complex|polar|view_as_complex"
    r"|c(double|float|half)",
    "Sparse tensors": r"(to_)?sparse|_segment_reduce",
    "Linear algebra": r"linalg\.|cholesky|lu($|_)|svd|qr|ormqr|pca_|pinverse|triangular_solve"
    r"|logdet|matrix_exp|norm\.nuc",
    "Element-wise, reduction, indexing, shape and products": r"",
}


class Sample(nn.Module):
    """Tensors that require a gradient are weights. The others are inputs, or else buffers."""

    def __init__(self, entry, sample, as_buffers):
        super().__init__()
        self.entry, self.finish = entry, sample.output_process_fn_grad
        self.leaves, self.layout = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.inputs = []
        for i, x in enumerate(self.leaves):
            if not isinstance(x, Tensor):
                continue
            if x.requires_grad:
                self.register_parameter(f"t{i}", nn.Parameter(x.detach().clone()))
            elif as_buffers:
                self.register_buffer(f"t{i}", x.clone())
            else:
                self.inputs.append(x)
            self.leaves[i] = Tensor
        self.anchor = nn.Parameter(torch.ones(()))

    def forward(self, given):
        leaves = [
            (getattr(self, f"t{i}") if hasattr(self, f"t{i}") else next(given)).clone()
            if x is Tensor
            else x
            for i, x in enumerate(self.leaves)
        ]
        first, args, kwargs = tree_unflatten(leaves, self.layout)
        results = tree_leaves(self.finish(self.entry(first, *args, **kwargs)))
        results = [x for x in results if isinstance(x, Tensor)]
        results = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]
        results = [x.float() if x.dtype == torch.bfloat16 else x for x in results]
        loss = self.anchor * 1e-6
        for n, x in enumerate(results):
            if x.requires_grad:
                weights = np.random.default_rng(n).uniform(0.5, 1.5, tuple(x.shape))
                loss = loss + (x * torch.tensor(weights.astype(np.float32))).sum()
        return loss, *results


class Samples(nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = nn.ModuleList(samples)
        self.inputs = [x for sample in self.samples for x in sample.inputs]

    def forward(self, *inputs):
        given = iter(inputs)
        results = [sample(given) for sample in self.samples]
        return sum(own[0] for own in results), [own[1:] for own in results]


def entries():
    return {
        ".".join(filter(None, (entry.name, entry.variant_test_name))): entry
        for entry in common_methods_invocations.op_db
        if entry.supports_autograd
        and torch.float32 in entry.supported_dtypes("cpu")
        and torch.float32 in entry.supported_backward_dtypes("cpu")
    }


def samples_of(entry, most):
    """A seeded choice, because the first few tend to differ in one option alone."""
    with randomness.seeded(0):
        samples = list(entry.sample_inputs("cpu", torch.float32, requires_grad=True))
    order = np.random.default_rng(0).permutation(len(samples))
    return [(int(i), samples[i]) for i in sorted(order[:most])]


def difference(ours, exact, rounded, floor=1e-6):
    """Why `ours` is not right, if it is not. NaN and infinity must be where PyTorch has them."""
    if ours.shape != exact.shape:
        return f"has shape {ours.shape}, not {exact.shape}"
    if exact.dtype.kind != "f":
        is_equal = np.array_equal(ours, exact) or np.array_equal(ours, rounded)
        return None if is_equal else "has other values"
    finite = np.isfinite(exact) & np.isfinite(rounded)
    same = [(ours == x) | (np.isnan(ours) & np.isnan(x)) for x in (exact, rounded)]
    near = np.isclose(ours, exact, 1e-4, 0) | np.isclose(ours, rounded, 1e-4, 0)
    if not (same[0] | same[1] | near)[~finite].all():
        return "differs where PyTorch's is NaN or infinite"
    ours, exact, rounded = ours[finite], exact[finite], rounded[finite]
    allowed = max(1e-4 * largest(exact), 4 * largest(rounded - exact), floor)
    error = np.abs(ours - exact).max(initial=0.0)
    return None if error <= allowed else f"is off by {error:.3g}, where {allowed:.3g} is allowed"


def largest(x):
    return float(np.abs(x[np.isfinite(x)]).max(initial=0.0))


def traced_draws(model, state):
    if RANDOM_STATE not in state:
        return []
    front_end = TorchFrontEnd(model, example_inputs=tuple(model.inputs))
    leaves = front_end.trace().methods["forward"].graphs.inputs
    inputs = {leaf["name"]: x.numpy() for leaf, x in zip(leaves, model.inputs, strict=True)}
    step_draws, _ = front_end.draws["forward"]
    return step_draws(inputs, state, {})


def answers(model, state):
    subject, draws = Subject(model, tuple(model.inputs), (), None), traced_draws(model, state)

    def answer(floats):
        with eagerly(subject, floats) as oracle:
            return oracle.run(subject.examples(), state, draws)

    rounded = answer(torch.float32)
    try:
        return answer(torch.float64), rounded
    except RuntimeError:  # no float64 kernel
        return rounded, rounded


def misses(model, path):
    with trainmod.load(path, seed=0, threads=1) as module:
        state = {name: array.copy() for name, array in module._state().items()}
        outputs = module.execute_forward_backward("forward", [x.numpy() for x in model.inputs])
        exact, rounded = answers(model, state)
        for i in range(1, len(exact.outputs)):
            if why := difference(outputs[i], exact.outputs[i], rounded.outputs[i]):
                yield f"output {i} {why}"
        for name, x in module.named_gradients().items():
            # A gradient that is truly zero is held to the scale of its sample's others.
            own = [g for n, g in exact.gradients.items() if n.split(".")[:2] == name.split(".")[:2]]
            floor = 1e-6 * max(1.0, *map(largest, own))
            if why := difference(x, exact.gradients[name], rounded.gradients[name], floor):
                yield f"gradient {name} {why}"


def judge(samples, backend):
    model = Samples(samples)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model{SUFFIXES[backend]}")
        try:
            trainmod.export(model, tuple(model.inputs), path, verify=False)
            why = "; ".join(misses(model, path))
        except Exception as error:
            is_refusal = isinstance(error, trainmod.ExportError) and not path.exists()
            return "refused" if is_refusal else "wrong", f"{type(error).__name__}: {error}"
    return "wrong" if why else "right", why


def check(entry, backend, options):
    """An entry's samples as one model, which is quicker; if that is not right, each alone."""
    samples, verdicts = {}, {}
    for number, given in samples_of(entry, options.samples):
        try:
            sample = Sample(entry, given, options.buffers)
            sample(iter(sample.inputs))[0].backward()
            samples[number] = sample
        except Exception as error:
            verdicts[number] = "skipped", f"PyTorch fails: {error}"
    are_joined = samples and entry.name not in ONE_SAMPLE_A_MODEL
    if are_joined and judge(samples.values(), backend)[0] == "right":
        verdicts |= dict.fromkeys(samples, ("right", ""))
    else:
        verdicts |= {number: judge([sample], backend) for number, sample in samples.items()}
    return [{"sample": n, "verdict": v, "why": why[:400]} for n, (v, why) in verdicts.items()]


def work(pipe, table, jobs, options):
    for name, backend in jobs:
        pipe.send(check(table[name], backend, options))


def run(table, jobs, options):
    """Each job with its results. A worker that dies or hangs is replaced."""
    context = multiprocessing.get_context("fork")
    while jobs:
        ours, theirs = context.Pipe(duplex=False)
        worker = context.Process(target=work, args=(theirs, table, jobs, options))
        worker.start()
        theirs.close()
        try:
            while jobs:
                if not ours.poll(SECONDS_PER_ENTRY):
                    raise EOFError
                results = ours.recv()
                yield jobs.pop(0), results
        except EOFError:
            yield jobs.pop(0), [{"sample": None, "verdict": "wrong", "why": "crashed or hung"}]
        finally:
            worker.kill()
            worker.join()


def worst(results):
    nothing = {"sample": None, "verdict": "skipped", "why": "no samples"}
    return min([*results, nothing], key=lambda result: VERDICTS.index(result["verdict"]))


def read(path):
    """(entry, backend) -> the latest results."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {(name, backend): results for name, backend, results in map(json.loads, lines)}


def report(done):
    by_entry = defaultdict(list)
    for (name, _), results in done.items():
        by_entry[name] += results
    groups = defaultdict(dict)
    for name, results in sorted(by_entry.items()):
        group = next(group for group, pattern in GROUPS.items() if re.match(pattern, name))
        groups[group][name] = worst(results)["verdict"]
    print("| entries | right | refused | wrong |\n|---|---|---|---|")
    for group, verdicts in groups.items():
        counts = Counter(verdicts.values())
        print(f"| {group} | {counts['right']} | {counts['refused']} | {counts['wrong']} |")
    for kind in ("refused", "wrong", "skipped"):
        for group, verdicts in groups.items():
            if names := [name for name, verdict in verdicts.items() if verdict == kind]:
                print(f"\n{kind}, {group}: {', '.join(names)}")
    print(f"\n{sum(map(len, by_entry.values()))} samples, counted once for each backend")
    return any("wrong" in verdicts.values() for verdicts in groups.values())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--backend", action="append", choices=SUFFIXES)
    parser.add_argument("--samples", type=int, default=8, help="the most to try of one entry")
    parser.add_argument("--only", default="", help="a pattern that entries' names must contain")
    parser.add_argument("--again", action="store_true", help="redo entries that were not right")
    parser.add_argument(
        "--buffers", action="store_true", help="hold indices and masks as buffers, not as inputs"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    table = {name: entry for name, entry in entries().items() if re.search(options.only, name)}
    wanted = [(name, backend) for backend in options.backend or SUFFIXES for name in table]
    done = read(options.results)
    jobs = [
        job
        for job in wanted
        if job not in done or (options.again and worst(done[job])["verdict"] != "right")
    ]
    for job, results in run(table, jobs, options):
        done[job] = results
        with options.results.open("a") as file:
            file.write(json.dumps([*job, results]) + "\n")
        if (result := worst(results))["verdict"] != "right":
            print(*job, result["verdict"], f"#{result['sample']}:", result["why"], flush=True)
    return report({job: done[job] for job in wanted})


if __name__ == "__main__":
    sys.exit(main())
