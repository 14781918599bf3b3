"""Reference models: what people fine-tune on a device, at sizes two cores can train.

Each entry of CASES builds a `Case`: a module whose forward returns the loss first and any
extra outputs after it, and a function that draws one batch. Weights are random and seeded, so
nothing is downloaded. PyTorch's eager autograd on the same module is the right answer.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Case:
    module: nn.Module
    batch: Callable[[], tuple[Tensor, ...]]


CASES: dict[str, Callable[[], Case]] = {}


def build(name: str) -> Case:
    torch.manual_seed(0)
    return CASES[name]()


def case(builder: Callable[[], Case]) -> Callable[[], Case]:
    CASES[builder.__name__] = builder
    return builder


class Classifier(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.net(x)
        logits = getattr(logits, "logits", logits)
        return F.cross_entropy(logits, label), logits.detach()


def classify(net: nn.Module, shape: tuple[int, ...], classes: int) -> Case:
    return Case(Classifier(net), lambda: (torch.randn(shape), torch.randint(classes, shape[:1])))


@case
def xor() -> Case:
    return classify(nn.Sequential(nn.Linear(2, 10), nn.Sigmoid(), nn.Linear(10, 2)), (1, 2), 2)


@case
def mlp() -> Case:
    layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)]
    return classify(nn.Sequential(*layers), (32, 784), 10)


def conv_net(norm: Callable[[int], nn.Module]) -> nn.Module:
    blocks: list[nn.Module] = []
    for c_in, c_out in ((3, 32), (32, 64), (64, 128)):
        blocks += [nn.Conv2d(c_in, c_out, 3, padding=1), norm(c_out), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(2048, 10))


@case
def cnn() -> Case:
    return classify(conv_net(lambda _: nn.Identity()), (16, 3, 32, 32), 10)


@case
def cnn_batchnorm() -> Case:
    """Running statistics must move as PyTorch's do, and evaluation must use them."""
    return classify(conv_net(nn.BatchNorm2d), (8, 3, 32, 32), 10)


@case
def cnn_groupnorm() -> Case:
    return classify(conv_net(lambda c: nn.GroupNorm(4, c)), (4, 3, 32, 32), 10)


@case
def keyword_spotter() -> Case:
    net = nn.Sequential(
        nn.Conv1d(40, 64, 5, stride=2), nn.Hardswish(),
        nn.Conv1d(64, 64, 3, groups=64, dilation=2), nn.Conv1d(64, 64, 1), nn.SiLU(),
        nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 12),
    )  # fmt: skip
    return classify(net, (8, 40, 100), 12)


@case
def resnet() -> Case:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    return classify(ResNetForImageClassification(config), (4, 3, 64, 64), 10)


@case
def mobilenet_v2() -> Case:
    """Transfer learning: normalisation frozen, the last three blocks and the head trained."""
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config = MobileNetV2Config(num_labels=10, tf_padding=False, classifier_dropout_prob=0.0)
    net = MobileNetV2ForImageClassification(config)
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)  # keeps activations alive without statistics
    trained = ("layer.13.", "layer.14.", "layer.15.", "mobilenet_v2.conv_1x1.", "classifier.")
    for name, weight in net.named_parameters():
        weight.requires_grad_(any(p in name for p in trained) and "normalization" not in name)
    return classify(net.eval(), (8, 3, 96, 96), 10)


@case
def vit() -> Case:
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(
        hidden_size=192, num_hidden_layers=2, num_attention_heads=3, intermediate_size=768,
        image_size=64, patch_size=8, num_labels=10,
    )  # fmt: skip
    return classify(ViTForImageClassification(config), (4, 3, 64, 64), 10)


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1), nn.LeakyReLU(), nn.AvgPool2d(2))
        self.up = nn.Sequential(
            nn.Upsample(scale_factor=2), nn.ConvTranspose2d(8, 1, 4, 2, 1), nn.Tanh()
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.smooth_l1_loss(self.up(self.down(x)), x)


@case
def autoencoder() -> Case:
    return Case(Autoencoder(), lambda: (torch.randn(4, 1, 28, 28),))


class LstmForecaster(nn.Module):
    """Takes its hidden state as an input and hands the next one back, not detached."""

    def __init__(self) -> None:
        super().__init__()
        self.rnn = nn.LSTM(8, 64, batch_first=True)
        self.head = nn.Linear(64, 1)

    def forward(self, x: Tensor, h: Tensor, c: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        steps, (h, c) = self.rnn(x, (h, c))
        return F.mse_loss(self.head(steps[:, -1]), target), h, c


@case
def lstm_state() -> Case:
    shapes = ((16, 24, 8), (1, 16, 64), (1, 16, 64), (16, 1))
    return Case(LstmForecaster(), lambda: tuple(torch.randn(s) for s in shapes))


class GruTagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(200, 16, padding_idx=0)
        self.rnn = nn.GRU(16, 32, batch_first=True, bidirectional=True)
        self.head = nn.Linear(64, 5)

    def forward(self, tokens: Tensor, tags: Tensor) -> Tensor:
        logits = self.head(self.rnn(self.embed(tokens))[0])
        return F.cross_entropy(logits.flatten(0, 1), tags.flatten(), ignore_index=0)


@case
def gru_tagger() -> Case:
    return Case(GruTagger(), lambda: (torch.randint(200, (4, 10)), torch.randint(5, (4, 10))))


class Recommender(nn.Module):
    """Repeated indices must add up in the gradient; `spare` takes no part in the loss."""

    def __init__(self) -> None:
        super().__init__()
        self.user = nn.Embedding(20, 16)
        self.item = nn.Embedding(500, 16)
        self.spare = nn.Linear(16, 1)

    def forward(self, user: Tensor, item: Tensor, liked: Tensor) -> Tensor:
        score = (self.user(user) * self.item(item)).sum(-1)
        return F.binary_cross_entropy_with_logits(score, liked)


@case
def recommender() -> Case:
    return Case(
        Recommender(),
        lambda: (torch.randint(20, (64,)), torch.randint(500, (64,)), torch.rand(64).round()),
    )


class TextModel(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
        return self.net(input_ids=input_ids, attention_mask=attention_mask, labels=labels).loss


def text_batch(rows: int, length: int, vocab: int, classes: int | None) -> tuple[Tensor, ...]:
    ids = torch.randint(vocab, (rows, length))
    mask = torch.ones_like(ids)
    mask[0, length // 2 :] = 0
    labels = torch.randint(classes, (rows,)) if classes else ids.masked_fill(mask == 0, -100)
    return ids, mask, labels


@case
def minilm() -> Case:
    """all-MiniLM-L6-v2's shape, every weight trained."""
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536,
        hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, num_labels=4,
    )  # fmt: skip
    net = BertForSequenceClassification(config)
    return Case(TextModel(net), lambda: text_batch(8, 64, config.vocab_size, 4))


@case
def gpt2_tied() -> Case:
    """The embedding and the output head are one weight, with one gradient."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_layer=2, n_embd=128, n_head=4, vocab_size=1000, n_positions=64, use_cache=False,
        resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    return Case(TextModel(GPT2LMHeadModel(config)), lambda: text_batch(2, 32, 1000, None))


def llama_lora(layers: int, vocab: int, length: int) -> Case:
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=576, intermediate_size=1536, num_hidden_layers=layers, vocab_size=vocab,
        num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    adapters = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    net = get_peft_model(LlamaForCausalLM(config), adapters)
    return Case(TextModel(net), lambda: text_batch(1, length, vocab, None))


@case
def llama_lora_small() -> Case:
    return llama_lora(layers=2, vocab=2000, length=32)


@case
def smollm_lora() -> Case:
    """SmolLM2-135M's shape, rank-8 adapters on the query and value projections."""
    return llama_lora(layers=30, vocab=49152, length=128)
