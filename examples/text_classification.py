"""Fine-tune a pretrained sentence encoder on a CSV file of texts and labels."""

import argparse
import inspect
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from common import parser_with_backend, positive, temporary_artifact
from huggingface_hub import hf_hub_download
from labelled_csv import CsvError, add_options, read_labelled
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, PreTrainedTokenizerBase

import trainmod

BATCH_SIZE, MAX_TOKENS = 32, 64
ENCODER_LR, HEAD_LR = 2e-4, 1e-2

Rows = list[tuple[str, str]]
Batch = tuple[Tensor, Tensor, Tensor]


class TorchEncoder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        # In eval mode, as it comes, it trains without dropout.
        self.model = AutoModel.from_pretrained(name, dtype=torch.float32)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.model(input_ids=tokens, attention_mask=mask).last_hidden_state


class OnnxEncoder(nn.Module):
    def __init__(self, name: str) -> None:
        """`name` is an .onnx file, or a model on the Hugging Face hub that has onnx/model.onnx."""
        super().__init__()
        file = name if name.endswith(".onnx") else hf_hub_download(name, "onnx/model.onnx")
        self.model = trainmod.from_onnx(file)
        self.takes_types = "token_type_ids" in inspect.signature(self.model.forward).parameters

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        types = {"token_type_ids": torch.zeros_like(tokens)} if self.takes_types else {}
        outputs = self.model(input_ids=tokens, attention_mask=mask, **types)
        return outputs[0] if isinstance(outputs, tuple) else outputs


class Classifier(nn.Module):
    def __init__(self, encoder: nn.Module, classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        one_token = torch.ones(1, 1, dtype=torch.int64)
        self.head = nn.Linear(encoder(one_token, one_token).shape[-1], classes)

    def forward(self, tokens: Tensor, mask: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        states = self.encoder(tokens, mask)
        weights = mask.unsqueeze(-1).float()
        logits = self.head((states * weights).sum(1) / weights.sum(1))
        return nn.functional.cross_entropy(logits, label), logits


def make_batches(
    rows: Rows, labels: list[str], tokenizer: PreTrainedTokenizerBase, seed: int
) -> list[Batch]:
    """Texts of like length go together, so that little of the work is spent on padding."""
    rng = random.Random(seed)
    rows = rng.sample(rows, len(rows))
    tokens = tokenizer([text for text, _ in rows], truncation=True, max_length=MAX_TOKENS).input_ids
    order = sorted(range(len(rows)), key=lambda row: len(tokens[row]))
    batches = []
    for start in range(0, len(order), BATCH_SIZE):
        chosen = order[start : start + BATCH_SIZE]
        padded = tokenizer.pad({"input_ids": [tokens[row] for row in chosen]}, return_tensors="pt")
        label = torch.tensor([labels.index(rows[row][1]) for row in chosen])
        batches.append((padded.input_ids, padded.attention_mask, label))
    return rng.sample(batches, len(batches))


def schedules(steps: int) -> dict:
    return {
        part: trainmod.optim.linear_schedule(peak, steps, warmup_steps=steps // 10)
        for part, peak in (("encoder.", ENCODER_LR), ("head.", HEAD_LR))
    }


def export(model: Classifier, path: Path) -> None:
    tokens = torch.randint(1000, (4, 12))
    example = tokens, torch.ones_like(tokens), torch.zeros(4, dtype=torch.int64)
    rows = {0: torch.export.Dim("rows", max=BATCH_SIZE)}
    grid = rows | {1: torch.export.Dim("tokens", max=MAX_TOKENS)}
    trainmod.export(
        model, example, path, output_names=("loss", "logits"), dynamic_shapes=(grid, grid, rows)
    )


def train(module: trainmod.TrainingModule, batches: list[Batch]) -> None:
    weights = module.named_parameters()
    groups = [
        {"params": {name: w for name, w in weights.items() if name.startswith(part)}, "lr": lr}
        for part, lr in schedules(len(batches)).items()
    ]
    trainmod.Trainer(module, trainmod.optim.AdamW(groups), max_grad_norm=1.0).fit(batches)


def train_in_pytorch(model: Classifier, batches: list[Batch]) -> None:
    groups = [{"params": part.parameters()} for part in (model.encoder, model.head)]
    optimizer = torch.optim.AdamW(groups, lr=1.0, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [*schedules(len(batches)).values()])
    for batch in batches:
        optimizer.zero_grad()
        model(*batch)[0].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()


def timed(work: Callable[[], None]) -> str:
    wall, processor = time.perf_counter(), time.process_time()
    work()
    return f"{time.perf_counter() - wall:.0f} s ({time.process_time() - processor:.0f} s of CPU)"


def report(name: str, logits: list, batches: list[Batch], took: str) -> None:
    right = np.concatenate(logits).argmax(1) == np.concatenate([batch[2] for batch in batches])
    print(f"{name}: accuracy {right.mean():.2%} on {len(right)} texts, trained in {took}")


def read_data(options: argparse.Namespace) -> tuple[Rows, Rows]:
    layout = options.text_column, options.label_column, options.encoding
    rows = read_labelled(options.csv, *layout)
    labels = {label for _, label in rows}
    if len(labels) < 2:
        raise CsvError(f"{options.csv} has only the label {labels.pop()!r}, and needs two or more.")
    if options.test is None:
        random.Random(0).shuffle(rows)
        held_out = max(1, len(rows) // 10)
        return rows[held_out:], rows[:held_out]
    test = read_labelled(options.test, *layout)
    if unknown := sorted({label for _, label in test} - labels):
        raise CsvError(f"{options.test} has labels that {options.csv} lacks: {unknown[:5]}.")
    return rows, test


def main() -> None:
    parser = parser_with_backend(__doc__)
    parser.add_argument("csv", type=Path, help="a header, then a text and its label in each row")
    parser.add_argument("--test", type=Path, help="rows to score on (default: a tenth of csv)")
    add_options(parser)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument(
        "--onnx",
        nargs="?",
        const="Xenova/all-MiniLM-L6-v2",
        metavar="NAME_OR_FILE",
        help="start from this inference model (default: %(const)s), with --model's tokenizer",
    )
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--threads", type=positive, help="for the runtime (default: every core)")
    parser.add_argument("--output", type=Path, help="a folder for the trained inference model")
    parser.add_argument("--compare", action="store_true", help="run the same loop in PyTorch too")
    options = parser.parse_args()
    try:
        training, test = read_data(options)
    except CsvError as error:
        sys.exit(str(error))

    labels = sorted({label for _, label in training + test})
    print(f"{len(training)} texts to train on, {len(labels)} labels", flush=True)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    epochs = (make_batches(training, labels, tokenizer, epoch) for epoch in range(options.epochs))
    batches = [batch for epoch in epochs for batch in epoch]
    held_out = make_batches(test, labels, tokenizer, 0)
    if options.output:
        tokenizer.save_pretrained(options.output)
        (options.output / "labels.txt").write_text("\n".join(labels) + "\n", encoding="utf-8")
    try:
        encoder = OnnxEncoder(options.onnx) if options.onnx else TorchEncoder(options.model)
    except trainmod.TrainmodError as error:
        sys.exit(str(error))
    torch.manual_seed(0)
    model = Classifier(encoder, len(labels))

    with temporary_artifact(options.backend) as path:
        export(model, path)
        with trainmod.load(path, threads=options.threads) as module:
            took = timed(lambda: train(module, batches))
            logits = [module.predict("forward", batch[:2])["logits"] for batch in held_out]
            report(options.backend, logits, held_out, took)
            if options.output:
                module.export_inference(options.output / f"model{path.suffix or '.onnx'}")

    if options.compare:
        torch.set_num_threads(options.threads or torch.get_num_threads())
        took = timed(lambda: train_in_pytorch(model, batches))
        with torch.no_grad():
            report("PyTorch", [model(*batch)[1] for batch in held_out], held_out, took)


if __name__ == "__main__":
    main()
