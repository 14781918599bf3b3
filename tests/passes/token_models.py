"""Small Transformers with the masks and losses that users write, and batches for them."""

import math

import torch
from torch import nn
from torch.nn import functional as F

WORDS, WIDTH, HEADS = 40, 16, 2


def softmax_with(hide):
    def attend(q, k, v, seen):
        return hide(q @ k.mT / math.sqrt(q.shape[-1]), seen).softmax(-1) @ v

    return attend


def cosine(q, k, v, seen):
    """A row of zeros would be divided by its norm."""
    q, k = (x / x.norm(dim=-1, keepdim=True) for x in (q, k))
    return F.scaled_dot_product_attention(q, k, v, seen)


LOWEST = torch.finfo(torch.float32).min
ATTENTIONS = {
    "fused": F.scaled_dot_product_attention,
    "added": softmax_with(lambda scores, seen: scores + (1 - seen.to(scores.dtype)) * LOWEST),
    "filled": softmax_with(lambda scores, seen: scores.masked_fill(~seen, -1e9)),
    "weak": softmax_with(lambda scores, seen: scores.masked_fill(~seen, -2)),
    "cosine": cosine,
    "dropout": lambda q, k, v, seen: F.scaled_dot_product_attention(q, k, v, seen, dropout_p=0.3),
    "unmasked": lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v),
}


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attend = ATTENTIONS[attention]
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x, seen):
        q, k, v = (
            f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        x = x + self.out(self.attend(q, k, v, seen).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm(x))


class Transformer(nn.Module):
    """`loss` is given the head, the last states, the mask and the labels."""

    def __init__(self, loss, attention="fused", causal=True, tied=False):
        super().__init__()
        self.loss, self.causal = loss, causal
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block(attention) for _ in range(2))
        self.head = nn.Linear(WIDTH, WORDS)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, mask, labels):
        x, seen = self.embed(ids), mask.bool()[:, None, None]
        if self.causal:
            seen = seen & torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril()
        for block in self.blocks:
            x = block(x, seen)
        return self.loss(self.head, x, mask, labels)


def tokens(**options):
    def loss(head, x, mask, labels):
        weighted = {key: x_.to(x.dtype) for key, x_ in options.items() if key == "weight"}
        return F.cross_entropy(head(x).flatten(0, 1), labels.flatten(), **options | weighted)

    return loss


def shifted(head, x, mask, labels):
    return F.cross_entropy(head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def classes_second(head, x, mask, labels):
    return F.cross_entropy(head(x).transpose(1, 2), labels)


def times_mask(head, x, mask, labels):
    each = F.cross_entropy(head(x).flatten(0, 1), labels.flatten().clamp(0), reduction="none")
    return (each.view_as(mask) * mask).sum()


def with_logits(head, x, mask, labels):
    logits = head(x)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def with_penalty(head, x, mask, labels):
    """Every row reaches the loss, so only the head may skip any."""
    return tokens()(head, x, mask, labels) + x.square().mean()


def pooled(pool):
    return lambda head, x, mask, labels: F.cross_entropy(head(pool(x, mask)), labels[:, 0].clamp(0))


first_token = pooled(lambda x, mask: x[:, 0])
final_token = pooled(lambda x, mask: x[:, -1])
mean_of_tokens = pooled(lambda x, mask: (x * mask[..., None]).sum(1) / 4)
last_unpadded = pooled(lambda x, mask: x[torch.arange(len(x)), (mask.sum(1) - 1).clamp(0)])
gathered = pooled(
    lambda x, mask: x.gather(1, mask.sum(1).sub(1).clamp(0)[:, None, None].expand(-1, 1, WIDTH))[
        :, 0
    ]
)


def batches(rows=3, length=8, words=WORDS):
    """By name: the ids, the mask and the labels."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, words, (rows, length), generator=generator)
    places, ones = torch.arange(length).expand(rows, -1), torch.ones_like(ids)
    right = places < (torch.arange(rows)[:, None] + 2)
    holes, others = torch.rand(2, rows, length, generator=generator) < 0.5
    masks = {
        "right": (right, right),
        "left": (right.flip(1), right.flip(1)),
        "full": (ones, ones),
        "prompt": (ones, places > length // 2),
        "unrelated": (holes, others),
        "empty row": (right * torch.arange(rows)[:, None].bool(), right),
        "all ignored": (right, 0 * ones),
    }
    return {
        name: (ids, mask.long(), ids.masked_fill(labelled == 0, -100))
        for name, (mask, labelled) in masks.items()
    }
