"""Teach a pretrained DINOv2 your own classes, from a folder of images with one subfolder a class.

The backbone runs once for each image. A head then trains on what it gave, and after that the
backbone's last block trains too, until the held-out accuracy stops rising.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import SUFFIXES, parser_with_backend, positive
from image_folder import Photos, read_folder
from photo_plots import plot
from torch import Tensor, nn
from tqdm import tqdm
from transformers import Dinov2Model

import trainmod

BATCH_SIZE, HELD_OUT_SHARE = 16, 0.2
HEAD_LR, BLOCK_LR = 1e-3, 2e-5
ROWS = {0: torch.export.Dim("rows", max=BATCH_SIZE)}

History = dict[str, list[float]]


class Backbone(nn.Module):
    """From RGB values of 0 to 255 to the tokens that enter the last block, and to the features."""

    def __init__(self, model: Dinov2Model) -> None:
        super().__init__()
        self.embeddings = model.embeddings
        self.blocks = nn.Sequential(*model.encoder.layer[:-1])
        self.last = LastBlock(model.encoder.layer[-1], model.layernorm)
        # ImageNet's, which DINOv2 was trained with.
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]))
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225]))

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        normalised = ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)
        tokens = self.blocks(self.embeddings(normalised))
        return {"tokens": tokens, "features": self.last(tokens)}


class LastBlock(nn.Sequential):
    def forward(self, tokens: Tensor) -> Tensor:
        tokens = super().forward(tokens)
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)


class Learner(nn.Module):
    """What trains. The head has the same name in both stages, so a checkpoint carries it over."""

    def __init__(self, body: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.body, self.head = body, head

    def forward(self, x: Tensor, label: Tensor) -> dict[str, Tensor]:
        logits = self.head(self.body(x))
        return {"loss": nn.functional.cross_entropy(logits, label), "logits": logits}


class Classifier(nn.Module):
    """From pixels to logits, with the weights that a `Learner` trains."""

    def __init__(self, backbone: Backbone, head: nn.Linear) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return {"logits": self.head(self.backbone(pixels)["features"])}


def export(path: Path, learner: Learner, x: Tensor, infer: nn.Module, pixels: Tensor) -> Path:
    """One artifact, in which `forward` trains and `infer` only predicts."""
    return trainmod.export(
        {"forward": learner, "infer": infer},
        {"forward": (x, torch.tensor([0, 1])), "infer": (pixels,)},
        path,
        inference_methods=("infer",),
        dynamic_shapes={"forward": (ROWS, ROWS), "infer": (ROWS,)},
    )


def encode(module: trainmod.TrainingModule, images: list[np.ndarray], cache: Path) -> tuple:
    """Each image's tokens, which are large and so kept on disk, and its features."""
    tokens, features = None, []
    for start in tqdm(range(0, len(images), BATCH_SIZE), "backbone", unit="batch", disable=None):
        outputs = module.predict("infer", (np.stack(images[start : start + BATCH_SIZE]),))
        if tokens is None:
            shape = (len(images), *outputs["tokens"].shape[1:])
            tokens = np.memmap(cache, np.float32, "w+", shape=shape)
        tokens[start : start + BATCH_SIZE] = outputs["tokens"]
        features.append(outputs["features"])
    return tokens, np.concatenate(features)


def held_out_last(photos: Photos) -> tuple[Photos, int]:
    """The photos with a share of each class moved to the end, and how many come before those."""
    random, held = np.random.default_rng(0), np.zeros(len(photos.labels), bool)
    for label in range(len(photos.classes)):
        rows = random.permutation(np.flatnonzero(photos.labels == label))
        held[rows[: max(1, round(HELD_OUT_SHARE * len(rows)))]] = True
    order = np.argsort(held, kind="stable")
    pixels = [photos.pixels[row] for row in order]
    return Photos(pixels, photos.labels[order], photos.classes), int((~held).sum())


def accuracy(outputs: tuple, batch: tuple) -> float:
    return np.mean(outputs["logits"].argmax(1) == batch[1])


def fit(
    trainer: trainmod.Trainer, x: np.ndarray, labels: np.ndarray, split: int, **options: object
) -> History:
    def show(logs: dict[str, float]) -> None:
        print(
            f"  epoch {logs['epoch']}: loss {logs['loss']:.4f}, held-out loss "
            f"{logs['val_loss']:.4f}, held-out accuracy {logs['val_accuracy']:.1%}",
            flush=True,
        )

    return trainer.fit(
        (x[:split], labels[:split]),
        batch_size=BATCH_SIZE,
        validation=(x[split:], labels[split:]),
        metrics={"accuracy": accuracy},
        callback=show,
        **options,
    )


def predictions(module: trainmod.TrainingModule, x: np.ndarray) -> np.ndarray:
    batches = np.split(x, range(BATCH_SIZE, len(x), BATCH_SIZE))
    return np.concatenate([module.predict("forward", (b,))["logits"].argmax(1) for b in batches])


def personalise(photos: Photos, options: argparse.Namespace, folder: Path) -> None:
    photos, split = held_out_last(photos)
    labels, suffix = photos.labels, SUFFIXES[options.backend]
    print(f"{split} images to train on and {len(labels) - split} held out, in these classes:")
    print(", ".join(photos.classes), flush=True)
    limits = {"epochs": options.epochs, "patience": options.patience}
    best_head, best_both = folder / "head.safetensors", folder / "both.safetensors"

    model = Dinov2Model.from_pretrained(options.model).requires_grad_(False)
    backbone, head = Backbone(model), nn.Linear(2 * model.config.hidden_size, len(photos.classes))
    for weight in head.parameters():
        nn.init.zeros_(weight)
    pixels = torch.from_numpy(np.stack(photos.pixels[:2])).float()
    example = backbone(pixels)

    print("Training the head...", flush=True)
    learner = Learner(nn.Identity(), head)
    path = export(folder / f"head{suffix}", learner, example["features"], backbone, pixels)
    with trainmod.load(path) as module:
        tokens, features = encode(module, photos.pixels, folder / "tokens")
        trainer = trainmod.Trainer(module, trainmod.optim.AdamW(module.named_parameters(), HEAD_LR))
        first = fit(trainer, features, labels, split, best=best_head, **limits)
    head_accuracy = first["val_accuracy"][np.nanargmin(first["val_loss"])]

    print("Training the last block too...", flush=True)
    learner, classifier = Learner(backbone.last.requires_grad_(), head), Classifier(backbone, head)
    path = export(folder / f"both{suffix}", learner, example["tokens"], classifier, pixels)
    with trainmod.load(path) as module:
        optimizer = trainmod.optim.AdamW(module.named_parameters(), BLOCK_LR)
        trainmod.load_checkpoint(best_head, module, optimizer, strict=False)
        unfrozen = trainmod.save_checkpoint(folder / "unfrozen.safetensors", module)
        trainer = trainmod.Trainer(module, optimizer, max_grad_norm=1.0)
        watch = {"monitor": "val_accuracy", "mode": "max", "best": best_both}
        second = fit(trainer, tokens, labels, split, **watch, **limits)
        both_accuracy = max(second["val_accuracy"])
        helped = both_accuracy > head_accuracy
        trainmod.load_checkpoint(best_both if helped else unfrozen, module)
        predicted = predictions(module, tokens[split:])
        if options.output:
            module.export_inference(
                options.output / f"model{suffix or '.onnx'}", method_name="infer"
            )
            (options.output / "labels.txt").write_text("\n".join(photos.classes) + "\n", "utf-8")

    print(f"held-out accuracy: head {head_accuracy:.1%}, with the last block {both_accuracy:.1%}")
    print("Kept both." if helped else "Kept the head alone, as the last block did no better.")
    plot(first, second, labels[split:], predicted, photos.classes).savefig(options.plot)
    print(f"Saved the plot as {options.plot}")


def main() -> None:
    parser = parser_with_backend(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--model", default="facebook/dinov2-small", help="a DINOv2's name or folder"
    )
    parser.add_argument("--size", type=positive, default=224, help="a multiple of 14 pixels")
    parser.add_argument("--epochs", type=positive, default=30, help="the most in each stage")
    parser.add_argument("--patience", type=positive, default=3)
    parser.add_argument("--plot", type=Path, default=Path("photos.png"))
    parser.add_argument("--output", type=Path, help="a folder for the model and its labels.txt")
    options = parser.parse_args()
    if options.size % 14:
        parser.error(f"--size must be a multiple of 14, DINOv2's patch, but is {options.size}")

    photos = read_folder(options.folder, options.size)
    for folder in filter(None, (options.plot.parent, options.output)):
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        personalise(photos, options, Path(name))


if __name__ == "__main__":
    main()
