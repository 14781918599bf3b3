"""An interrupt at any moment leaves a change made whole, or not begun."""

import contextlib
import itertools
import signal
import sys

import numpy as np
import pytest

import trainmod
from tests.support import ROOT
from tests.unit.small_model import X, Y, snapshot, start
from trainmod import Trainer, optim
from trainmod.optim import fused

PACKAGE = str(ROOT / "trainmod")
BATCHES = [(X[i : i + 5], Y[i : i + 5]) for i in range(0, 15, 5)]


def interrupted(action, moment, *, event="opcode", within=PACKAGE):
    """Whether `action` got as far as this many events in our code, where it then met Ctrl-C."""
    events = itertools.count()

    def trace(frame, kind, _):
        if not frame.f_code.co_filename.startswith(within):
            return None
        frame.f_trace_opcodes = True
        if kind == event and next(events) == moment:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    with np.errstate():  # this can raise even where no signal can, and skip an __exit__
        sys.settrace(trace)
        try:
            action()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
    return False


def equal(first, second):
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(equal(first[k], second[k]) for k in first)
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(equal, first, second))
    return np.array_equal(first, second)


def assert_whole_or_not_begun(prepare, **where):
    """`prepare` gives an action, and a function that reads what the action changes."""
    before = prepare()[1]()
    action, observe = prepare()
    action()
    after = observe()
    assert not equal(before, after)
    for moment in itertools.count():
        action, observe = prepare()
        if not interrupted(action, moment, **where):
            break
        found = observe()
        assert equal(found, before) or equal(found, after), moment
    assert moment > 5


def arrays():
    values = np.arange(1, 13, dtype=np.float32)
    return {"dense": values[:4].copy(), "strided": values[::2]}


@pytest.fixture(params=["compiled", "numpy"])
def each_path(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(fused, "COMPILED", False)


@pytest.mark.parametrize(
    "build",
    [
        lambda w: optim.SGD(w, 0.1, momentum=0.9),
        lambda w: optim.AdamW(w, optim.linear_schedule(0.1, 9), amsgrad=True),
        lambda w: optim.Adam([{"params": {name: w[name]}} for name in w]),
    ],
)
@pytest.mark.parametrize("layout", [np.asarray, np.ascontiguousarray])
def test_an_update(each_path, build, layout):
    def gradients():
        return {name: layout(array) for name, array in arrays().items()}

    def prepare():
        weights = gradients()
        optimizer = build(weights)
        return lambda: optimizer.step(gradients()), lambda: (weights, optimizer.state_dict())

    assert_whole_or_not_begun(prepare, event="opcode" if fused.COMPILED else "line")


def test_loading_an_optimizers_state():
    source = optim.Adam(arrays(), 0.5, betas=(0.5, 0.5))
    source.step(arrays())

    def prepare():
        weights = arrays()
        optimizer = optim.Adam(weights)

        def observe():
            optimizer.step({name: 0 * weight for name, weight in weights.items()})
            return weights, optimizer.state_dict()

        return lambda: optimizer.load_state_dict(state), observe

    state = source.state_dict()
    assert_whole_or_not_begun(prepare, event="line")


@pytest.mark.parametrize("clip", [optim.clip_grad_norm, optim.clip_grad_value])
def test_clipping(clip):
    def prepare():
        gradients = arrays()
        return lambda: clip(gradients, 0.5), lambda: gradients

    assert_whole_or_not_begun(prepare)


@pytest.mark.parametrize(("added", "reset"), [(0, False), (1, False), (1, True)])
def test_accumulating(added, reset):
    def prepare():
        accumulator = optim.GradientAccumulator()
        for _ in range(added):
            accumulator.add(arrays(), 3)

        def observe():
            accumulator.add({name: -array for name, array in arrays().items()})
            return accumulator.mean()

        return accumulator.reset if reset else lambda: accumulator.add(arrays(), 2), observe

    assert_whole_or_not_begun(prepare)


@pytest.fixture
def rewind():
    """A function that gives one module and a new optimizer, as they were at the start."""
    module, _ = start()
    initial = {name: array.copy() for name, array in module._state().items()}

    def rewind():
        for name, array in module._state().items():
            array[...] = initial[name]
        return module, optim.AdamW(module.named_parameters(), optim.linear_schedule(0.1, 9))

    return rewind


def test_a_step_with_buffers_and_dropout(rewind):
    def prepare():
        pair = rewind()
        return (
            lambda: pair[0].execute_forward_backward("forward", BATCHES[0]),
            lambda: snapshot(*pair),
        )

    prepare()[0]()  # the first step also makes the session
    assert_whole_or_not_begun(prepare, event="line")


def test_loading_a_checkpoint(rewind, tmp_path):
    Trainer(*rewind()).fit(BATCHES, checkpoint=tmp_path / "run")

    def prepare():
        pair = rewind()
        return lambda: trainmod.load_checkpoint(tmp_path / "run", *pair), lambda: snapshot(*pair)

    assert_whole_or_not_begun(prepare, event="line", within=f"{PACKAGE}/checkpoint.py")


def test_a_run_stops_between_updates_and_resumes_exactly(rewind, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # hundreds of saves follow

    def fit(pair, **options):
        return Trainer(*pair, accumulate=2).fit(BATCHES, **options)

    pair = rewind()
    states = [snapshot(*pair)]
    for batches in (BATCHES[:2], BATCHES[2:]):
        Trainer(*pair, accumulate=2).fit(batches)
        states.append(snapshot(*pair))
    history = fit(rewind())

    for moment in itertools.count():
        pair, path = rewind(), tmp_path / f"run{moment}"
        run = lambda: fit(pair, checkpoint=path)  # noqa: B023, E731
        stopped = interrupted(run, moment, event="line", within=f"{PACKAGE}/trainer/loop.py")
        steps = pair[1].state_dict()["step"]
        assert equal(snapshot(*pair), states[steps]), moment
        assert path.exists() or not steps
        pair = rewind()
        assert fit(pair, checkpoint=path, resume=True) == history, moment
        assert equal(snapshot(*pair), states[-1]), moment
        if not stopped:
            break


@contextlib.contextmanager
def handler(number, function):
    before = signal.signal(number, function)
    try:
        yield
    finally:
        signal.signal(number, before)


def time_out(*_):
    raise TimeoutError


@pytest.mark.parametrize(
    ("number", "function", "error"),
    [
        (signal.SIGTERM, lambda *_: sys.exit(1), SystemExit),
        (signal.SIGUSR1, signal.default_int_handler, KeyboardInterrupt),
        (signal.SIGUSR1, time_out, TimeoutError),
    ],
)
def test_any_signal_that_raises_ends_a_run_with_a_checkpoint(tmp_path, number, function, error):
    module, optimizer = start()
    step = module._step

    def signalled(*arguments):
        outputs = step(*arguments)
        if optimizer.state_dict()["step"] == 2:
            signal.raise_signal(number)
        return outputs

    module._step = signalled
    with handler(number, function), pytest.raises(error):
        Trainer(module, optimizer).fit(BATCHES, checkpoint=tmp_path / "run")
    expected, loaded = start(), start()
    Trainer(*expected).fit(BATCHES[:2])
    trainmod.load_checkpoint(tmp_path / "run", *loaded)
    assert equal(snapshot(module, optimizer), snapshot(*expected))
    assert equal(snapshot(*loaded), snapshot(*expected))


def test_a_stream_of_real_signals_never_parts_the_weights_from_the_count(each_path):
    weights = {name: np.zeros(200_000, np.float32) for name in "ab"}
    gradients = {name: np.ones(200_000, np.float32) for name in "ab"}
    optimizer = optim.SGD(weights, 1.0)

    def interrupt_our_code(_, frame):
        if frame.f_code.co_filename.startswith(PACKAGE):
            raise KeyboardInterrupt

    interrupts = 0
    with handler(signal.SIGVTALRM, interrupt_our_code), np.errstate():
        signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4, 1e-4)
        try:
            while interrupts < 30:
                try:
                    optimizer.step(gradients)
                except KeyboardInterrupt:
                    interrupts += 1
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    for weight in weights.values():
        assert (weight == -optimizer.state_dict()["step"]).all()
