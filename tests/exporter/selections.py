"""Losses whose shapes depend on values, by name, and models and batches to try them with.

Each takes hidden rows `h` [n, 4], a mask [n] and labels [n] below 4, and gives a scalar.
"""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Losses(nn.Module):
    """Each function has a layer of its own, so that a wrong gradient names it."""

    def __init__(self, functions):
        super().__init__()
        torch.manual_seed(0)
        self.functions = functions
        self.layers = nn.ModuleList(nn.Linear(3, 4) for _ in functions)

    def forward(self, x, mask, y):
        pairs = zip(self.functions.values(), self.layers, strict=True)
        losses = torch.stack([function(layer(x), mask, y) for function, layer in pairs])
        return losses.sum(), losses


def batch(rows, chosen, seed=0):
    generator = torch.Generator().manual_seed(seed + 10 * rows + chosen)
    mask = torch.randperm(rows, generator=generator) < chosen
    labels = torch.randint(4, (rows,), generator=generator)
    return torch.randn(rows, 3, generator=generator), mask, labels


def assert_same(module, model, inputs):
    """Outputs, gradients and buffers, NaN and shapes included."""
    model = copy.deepcopy(model)
    model.load_state_dict({k: torch.tensor(x) for k, x in module.named_buffers().items()}, False)
    outputs = model(*inputs)
    if outputs[0].requires_grad:
        outputs[0].backward()
    ours = module.execute_forward_backward("forward", inputs)
    theirs = {f"output {i}": x for i, x in enumerate(outputs)} | dict(model.named_buffers())
    for name, x in model.named_parameters():
        theirs[name] = torch.zeros_like(x) if x.grad is None else x.grad
    found = {f"output {i}": x for i, x in enumerate(ours)} | module.named_gradients()
    names = list(getattr(model, "functions", ()))
    for name, x in reversed((found | module.named_buffers()).items()):
        what = names[int(name.split(".")[1])] if name.startswith("layers.") else name
        wanted = theirs[name].detach().numpy()
        assert x.shape == wanted.shape, what
        np.testing.assert_allclose(x, wanted, rtol=1e-3, atol=1e-4, err_msg=what)


def ramp(x):
    """A sum in which every entry's place counts."""
    return (x.flatten() * torch.arange(1, x.numel() + 1).float().sqrt()).sum()


def written(h, mask, y):
    out = torch.zeros_like(h)
    out[mask] = h[mask].tanh()
    out[~mask] += 2 * h[~mask]
    out[mask, y[mask]] = h[mask, 0]
    return ramp(out)


def triplets(h, mask, y):
    same = y[:, None] == y
    a, p, n = torch.where(
        (same & ~torch.eye(len(y), dtype=torch.bool))[:, :, None] & ~same[:, None]
    )
    return F.triplet_margin_loss(h[a], h[p], h[n], reduction="sum") / max(len(a), 1)


def prototypes(h, mask, y):
    classes, inverse, counts = y.unique(return_inverse=True, return_counts=True)
    centres = h.new_zeros(len(classes), 4).index_add(0, inverse, h) / counts[:, None]
    return F.cross_entropy(h @ centres.T, inverse) + ramp(centres) + ramp(classes)


def edges(h, mask, y):
    source, sink = (h[:, :1] > h[:, 1]).nonzero().t()
    return ramp(torch.zeros_like(h).index_add(0, sink, h[source]))


def hard_negatives(h, mask, y):
    negatives = h[~mask][:, 0]
    return ramp(negatives.topk(min(len(negatives), 2 * mask.sum().item())).values)


def bounded_repeats(h, mask, y):
    rows = h.repeat_interleave(y, 0)
    torch._check(len(rows) <= 3 * len(h))
    return ramp(rows)


def runs(h, mask, y):
    values, inverse, counts = (y // 2).unique_consecutive(return_inverse=True, return_counts=True)
    return (ramp(values) + ramp(inverse) + ramp(counts)) * h.sum()


def distinct_rows(h, mask, y):
    pairs = torch.stack([y % 2, mask.long()], 1)
    rows, inverse, counts = pairs.unique(dim=0, return_inverse=True, return_counts=True)
    return (ramp(rows) + ramp(inverse) + ramp(counts)) * h.sum()


def attention(h, mask, y):
    rows = h[mask].view(1, len(h[mask]), 2, 2).transpose(1, 2)
    return ramp(F.scaled_dot_product_attention(rows, rows, rows))


COMMON = {
    "rows": lambda h, m, y: ramp(h[m]),
    "mean": lambda h, m, y: h[m].square().mean(),
    "cross-entropy": lambda h, m, y: F.cross_entropy(h[m], y[m]),
    "by value": lambda h, m, y: h[h > 0].log().sum() + ramp(h.masked_select(m[:, None])),
    "sizes": lambda h, m, y: h[m].sum() / max(len(h[m]), 1) + h.sum() * h[~m].shape[0],
    "written": written,
    "prototypes": prototypes,
}

MORE = {
    "triplets": triplets,
    "edges": edges,
    "hard negatives": hard_negatives,
    "bounded repeats": bounded_repeats,
    "runs": runs,
    "distinct rows": distinct_rows,
    "attention": attention,
    "twice": lambda h, m, y: ramp(h[m][y[m] > 0]),
    "mask made twice": lambda h, m, y: F.mse_loss(h[y > 1], h.flip(1)[y > 1], reduction="sum"),
    "equal by chance": lambda h, m, y: ramp(h[m] * h[m.flip(0)]),
    "binary": lambda h, m, y: F.binary_cross_entropy_with_logits(h[m, 0], m.float()[m]),
    "columns": lambda h, m, y: ramp(h.T[:, m]) + ramp(h[:, h[0] > 0]),
    "where": lambda h, m, y: ramp(h[torch.where(m)[0]]) + ramp(h[torch.where(h > 0)]),
    "argwhere": lambda h, m, y: ramp(torch.argwhere(h > 0)) * h.sum(),
    "cat": lambda h, m, y: ramp(torch.cat([h[m], h[:2], h[~m]])),
    "stack": lambda h, m, y: ramp(torch.stack([h[m], h[m].exp()])),
    "pairs": lambda h, m, y: ramp(h[m] @ h[~m].T) + ramp(h[m, 0, None] - h[~m, 1]),
    "gram": lambda h, m, y: ramp(h[m].T @ h[m]),
    "softmax": lambda h, m, y: ramp(h[m].softmax(0)) + ramp(h[m].log_softmax(1)),
    "logsumexp": lambda h, m, y: h[m].logsumexp(0).clamp(min=-9).sum(),
    "slices": lambda h, m, y: ramp(h[m][1:]) + ramp(h[m][-2:]) + ramp(h[m][::2].flip(0)),
    "count as size": lambda h, m, y: ramp(h[: m.sum()]) + ramp(h[m] + torch.ones(m.sum(), 4)),
    "int": lambda h, m, y: ramp(h[int(m.sum()) :]) / (float(m.sum()) + 1),
    "max of a tensor": lambda h, m, y: h[m].sum() / max(m.sum(), 1),
    "sorted": lambda h, m, y: ramp(h[m, 0].sort().values.cumsum(0)),
    "padded": lambda h, m, y: ramp(F.pad(h[m], (0, 0, 1, len(h) - len(h[m])), value=2.0)),
    "layer norm": lambda h, m, y: ramp(F.layer_norm(h[m], (4,))),
    "class weights": lambda h, m, y: F.cross_entropy(h, y, 1 / (y.bincount(minlength=4) + 1)),
    "histogram": lambda h, m, y: ramp(y.clamp(0, 3).bincount(m.float())) * h.sum(),
    "repeats": lambda h, m, y: ramp(h.repeat_interleave(m.long() * 2, 0)),
    "unique floats": lambda h, m, y: ramp(h.detach().round().unique()) * h.sum(),
    "scattered": lambda h, m, y: ramp(h.masked_scatter(m[:, None], h[m].sin())),
    "divided": lambda h, m, y: ramp(h[m, 0] * (7 // (y * m + m)[m])),
    "images": lambda h, m, y: ramp(
        F.max_pool2d(F.conv2d(h[m].view(-1, 1, 2, 2), h[0].view(1, 1, 2, 2), padding=1), 2)
    ),
    "range": lambda h, m, y: ramp(h[m][range(len(y[m])), y[m]]),
    "listed": lambda h, m, y: ramp(h.split(torch.stack([m.sum(), (~m).sum()]).tolist())[1]),
    "combinations": lambda h, m, y: ramp(h[torch.combinations(m.nonzero()[:, 0])]),
    "isin": lambda h, m, y: ramp(h[torch.isin(y, y[m])]),
    "product": lambda h, m, y: h[m].prod(),
    "item": lambda h, m, y: h.sum() * h.abs().max().item(),
}


def any_guard(h, mask, y):
    loss = h.square().mean()
    if mask.any():
        loss = loss + h[mask].max() + h[mask][-1].sum()
    return loss


def early_return(h, mask, y):
    index = mask.nonzero()[:, 0]
    if len(index) == 0:
        return torch.tensor(0.0)
    return F.cross_entropy(h[index], y[index])


def counted(h, mask, y):
    n = int((y > 1).sum())
    return h[y > 1].var(0).sum() / n if n > 1 else h.sum() * 0


def squeezed(h, mask, y):
    index = mask.nonzero().squeeze()
    return h[index].sum(0).square().sum()


def by_class(h, mask, y):
    return sum(h[y == c].mean(0).square().sum() for c in (y % 3).clamp(0, 2).unique()[:3])


def guarded_index(h, mask, y):
    if (y < 3).all():
        return h[:, :3].gather(1, y[:, None]).sum()
    return h.sum()


GUARDED = {
    "any": any_guard,
    "early return": early_return,
    "counted": counted,
    "squeezed": squeezed,
    "by class": by_class,
    "guarded index": guarded_index,
    "numel": lambda h, m, y: h[m].mean() if h[m].numel() else h.sum() * 0,
    "sum": lambda h, m, y: h[m].mean() if m.sum() > 0 and (~m).sum() else h.sum(),
}
