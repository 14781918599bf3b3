"""Capture a layer's hidden states, and use them after each step to keep a prototype of each class.

The prototypes then classify without the model's head, and cost no extra forward pass.
"""

import numpy as np
import torch
from common import parser_with_backend, positive, temporary_artifact
from digits import split_digits
from torch import Tensor, nn

import trainmod

BATCH_SIZE, WIDTH = 30, 32
LAYER = "layers.1"


class RowTransformer(nn.Module):
    """Reads an image as eight tokens, one a row. It returns nothing but its loss."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(8, WIDTH)
        self.position = nn.Parameter(torch.randn(8, WIDTH) / 4)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, image: Tensor, label: Tensor) -> Tensor:
        states = self.layers(self.embed(image[:, 0]) + self.position)
        return nn.functional.cross_entropy(self.head(states.mean(1)), label)


def main() -> None:
    parser = parser_with_backend(__doc__)
    parser.add_argument("--steps", type=positive, default=600)
    options = parser.parse_args()

    (images, labels), (test_images, test_labels) = split_digits()
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    example = torch.tensor(images[:BATCH_SIZE]), torch.tensor(labels[:BATCH_SIZE])
    prototypes = np.zeros((10, WIDTH))

    with temporary_artifact(options.backend) as path:
        trainmod.export(RowTransformer(), example, path, capture=(LAYER,))
        with trainmod.load(path) as module:
            schedule = trainmod.optim.cosine_schedule(5e-3, options.steps)
            optimizer = trainmod.optim.AdamW(module.named_parameters(), schedule)
            for _ in range(options.steps):
                rows = rng.choice(len(images), BATCH_SIZE, replace=False)
                outputs = module.execute_forward_backward("forward", (images[rows], labels[rows]))
                optimizer.step(module.named_gradients())

                states = outputs[LAYER]  # [batch, tokens, hidden], and ours to keep
                prototypes *= 0.9  # older states came from older weights
                np.add.at(prototypes, labels[rows], states.mean(1))

            batches = np.split(test_images, len(test_images) // BATCH_SIZE)
            held_out = np.concatenate([module.predict("forward", (b,))[LAYER] for b in batches])

    prototypes /= np.linalg.norm(prototypes, axis=1, keepdims=True) + 1e-12
    nearest = (held_out.mean(1) @ prototypes.T).argmax(1)
    print(f"captured {LAYER} with shape {states.shape} at each step")
    print(f"nearest prototype: held-out accuracy {np.mean(nearest == test_labels):.1%}")


if __name__ == "__main__":
    main()
