"""What the garbage collector runs in the middle of a trace is not the model's doing."""

import gc
import time

from trainmod.frontends.torch.python_state.observer import Observer
from trainmod.frontends.torch.sizes.symbols import Symbols
from trainmod.frontends.torch.tracing.tracer import Tracer


def test_only_the_models_own_look_at_the_clock_is_noticed():
    def timing(*_):
        time.perf_counter()

    observer = Observer(Tracer(Symbols(), {}, set()))
    gc.callbacks.append(timing)
    before = list(gc.callbacks)
    try:
        with observer.watching():
            gc.collect(0)
            time.time()
        assert gc.callbacks == before
    finally:
        gc.callbacks.remove(timing)
    assert len(observer.draws) == 1
    assert "time.time()" in observer.draws[0]
