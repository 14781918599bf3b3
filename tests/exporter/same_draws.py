"""Eager PyTorch on an artifact's uniform numbers. What is made of them is written anew here."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainmod.ir import random
from trainmod.ir.evaluate import evaluate
from trainmod.module.manifest import RANDOM_STATE

aten = torch.ops.aten


class SameDraws(TorchDispatchMode):
    """For step number `step` of a module that was loaded with a `seed` below 2**24."""

    def __init__(self, seed, step):
        super().__init__()
        self.state = torch.tensor([seed, 0.0, step, 0.0], dtype=torch.float32).numpy()
        self.keys = torch.Generator().manual_seed(0)

    def uniform(self, shape, coarse=False):
        key = int(torch.randint(1 << 32, (), generator=self.keys))
        draw = random.expand(random.uniform(key, tuple(shape), coarse))
        return torch.tensor(evaluate([draw], {RANDOM_STATE: self.state})[0])

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten.bernoulli_.float:
            return args[0].copy_(self.uniform(args[0].shape, coarse=True) < (*args, 0.5)[1])
        if func is aten.exponential_.default:
            return args[0].copy_(-self.uniform(args[0].shape).double().log())
        if func is aten.rand.default:
            return self.uniform(args[0]).to(kwargs["dtype"])
        if func is aten.rrelu_with_noise.default:
            x, slopes, low, high = args[:4]
            slopes.copy_(torch.where(x > 0, 1.0, low + (high - low) * self.uniform(x.shape)))
            return x * slopes
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **kwargs)
        assert before is None or torch.equal(before, torch.get_rng_state()), f"{func} drew its own"
        return result
