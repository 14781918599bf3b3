"""An export leaves the model, its inputs and the process as they were, however it ends."""

import builtins
import collections
import contextlib
import copy
import functools
import signal
import threading
import types
import warnings

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributions import Normal
from torch.export import Dim
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import trainmod
from tests.exporter.agreement import export
from trainmod.frontends.torch import process

SEEN = []
ROWS = [{0: Dim("rows")}]


@functools.cache
def ramp(size):
    return torch.arange(size)


class Recording(nn.Module):
    def __init__(self, during=lambda: None):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.recent = collections.deque(maxlen=3)
        self.counts = collections.Counter(cat=30, dog=5)
        self.log = (types.SimpleNamespace(last=None),)
        self.during = during

    def forward(self, x):
        h = self.norm(self.layer(x.mul_(2) + ramp(4)))
        self.recent.append(h)
        self.log[0].last = h
        SEEN.append(h)
        self.during()
        return h.sin().mean()


def state_of_process():
    return (
        builtins.len,
        _BatchNorm.forward,
        torch.compiler.is_compiling() is False,
        torch.compiler.is_exporting() is False,
        torch.backends.mha.get_fastpath_enabled() is True,
        torch.is_grad_enabled(),
        dict(torch.ops.aten.lstm.input.py_kernels),
        _get_current_dispatch_mode_stack(),
        _get_current_function_mode_stack(),
        signal.getsignal(signal.SIGINT),
        torch.get_rng_state().tolist(),
        [entry for entry in warnings.filters if entry[2] is Warning],
    )


def fail():
    raise ValueError("no")


@pytest.mark.parametrize(
    ("during", "error"),
    [
        (lambda: None, None),
        (fail, trainmod.ExportError),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    ],
)
def test_nothing_is_left_behind(during, error, tmp_path):
    model, x = Recording(during), torch.randn(5, 4)
    model.layer.bias.grad = gradient = torch.ones(4)
    weights, example, before = copy.deepcopy(model.state_dict()), x.clone(), state_of_process()
    with pytest.raises(error) if error else contextlib.nullcontext():
        export(model, (x,), tmp_path, dynamic_shapes=ROWS)
    assert state_of_process() == before
    assert (list(model.recent), model.log[0].last, SEEN) == ([], None, [])
    assert model.counts == {"cat": 30, "dog": 5}
    assert not isinstance(ramp(4), FakeTensor)
    assert model.training and model.layer.weight.grad is None
    assert model.layer.bias.grad is gradient and gradient.tolist() == [1] * 4
    torch.testing.assert_close((model.state_dict(), x), (weights, example), rtol=0, atol=0)


def test_a_ctrl_c_inside_a_library_waits_for_a_safe_place():
    reached = []
    with pytest.raises(KeyboardInterrupt), process.interrupts_held():
        signal.getsignal(signal.SIGINT)(signal.SIGINT, None)
        reached.append("held")
        process.deliver_interrupt()
        reached.append("never delivered")
    assert reached == ["held"]


def test_threads_may_export_one_model_at_once(tmp_path):
    model, x = Recording(), torch.randn(5, 4)
    before, paths = state_of_process(), []

    def work(i):
        path = tmp_path / f"{i}.onnx"
        paths.append(trainmod.export(model, (x,), path, dynamic_shapes=ROWS, verify=False))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert state_of_process() == before
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_another_thread_sees_nothing_of_a_trace(tmp_path, capsys, monkeypatch):
    # torch.compile turns this off for the process, and an earlier test may have used it.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)

    def look():
        with pytest.raises(ValueError):
            Normal(0.0, -1.0)
        with pytest.raises(UserWarning):
            warnings.warn("from another thread", stacklevel=1)
        print(
            torch.compiler.is_compiling() | False, type(torch.ones(2)).__name__, len(torch.ones(2))
        )

    def during():
        assert torch.compiler.is_compiling() is True
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()

    with warnings.catch_warnings(action="error", category=UserWarning):
        export(Recording(during), (torch.randn(5, 4),), tmp_path, dynamic_shapes=ROWS, verify=False)
    assert set(capsys.readouterr().out.splitlines()) == {"False Tensor 2"}


def test_a_folder_with_a_files_name_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="model.pt is named like a file") as caught:
        trainmod.export(Recording(), (torch.randn(5, 4),), tmp_path / "model.pt", verify=False)
    assert caught[0].filename == __file__
