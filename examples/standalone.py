"""Export a digit classifier that trains without Python, for the clients in native/ and node/."""

import argparse
from pathlib import Path

import torch
from digits import BATCH_SIZE, DigitsNet, split_digits

import trainmod


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets model/, and the digits as raw arrays")
    parser.add_argument("--backend", choices=("onnxruntime", "executorch"), default="onnxruntime")
    options = parser.parse_args()

    training, held_out = split_digits()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, (images, labels) in (("train", training), ("test", held_out)):
        images.astype("<f4").tofile(options.folder / f"{name}_images.bin")
        labels.astype("<i8").tofile(options.folder / f"{name}_labels.bin")

    torch.manual_seed(0)
    batch = {0: torch.export.Dim("batch", max=BATCH_SIZE)}
    trainmod.export_standalone(
        DigitsNet(),
        tuple(torch.from_numpy(array[:BATCH_SIZE]) for array in training),
        options.folder / "model",
        backend=options.backend,
        output_names=("loss", "logits"),
        dynamic_shapes=(batch, batch),
    )
    print(f"Wrote {options.folder}. Each run of a client on it trains for one more epoch.")


if __name__ == "__main__":
    main()
