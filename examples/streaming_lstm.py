"""Learn to predict endless signals as they arrive, carrying an LSTM's state from step to step."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from common import parser_with_backend, positive, temporary_artifact
from matplotlib.figure import Figure
from torch import Tensor, nn

import trainmod

SENSORS, WINDOW, HIDDEN = 16, 4, 32


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn = nn.LSTM(1, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, 1)

    def forward(self, x: Tensor, target: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        states, (h, c) = self.rnn(x, (h, c))
        return nn.functional.mse_loss(self.head(states), target), h, c


def stream() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A few readings of each sensor, and the readings one tick later. Each has its own pitch."""
    pitch = np.linspace(0.3, 1.2, SENSORS)[:, None, None]
    for start in itertools.count(0, WINDOW):
        readings = np.sin(pitch * np.arange(start, start + WINDOW + 1)[:, None]).astype(np.float32)
        yield readings[:, :-1], readings[:, 1:]


def learn(path: Path, steps: int, *, carry: bool) -> list[float]:
    losses = []
    state = [np.zeros((1, SENSORS, HIDDEN), np.float32)] * 2
    with trainmod.load(path) as module:
        optimizer = trainmod.optim.Adam(module.named_parameters(), 1e-2)
        for x, target in itertools.islice(stream(), steps):
            loss, *next_state = module.execute_forward_backward("forward", (x, target, *state))
            optimizer.step(module.named_gradients())
            losses.append(float(loss))
            if carry:
                state = next_state  # values only: no gradient crosses from one step to the next
    return losses


def main() -> None:
    parser = parser_with_backend(__doc__)
    parser.add_argument("--steps", type=positive, default=1000)
    parser.add_argument("--plot", type=Path, default=Path("streaming_loss.png"))
    options = parser.parse_args()

    torch.manual_seed(0)
    state = (torch.zeros(1, SENSORS, HIDDEN) for _ in "hc")
    example = (*map(torch.tensor, next(stream())), *state)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="mean squared error", yscale="log")
    with temporary_artifact(options.backend) as path:
        trainmod.export(Forecaster(), example, path, output_names=("loss", "next_h", "next_c"))
        for name, carry in (("state carried", True), ("state reset at each step", False)):
            losses = learn(path, options.steps, carry=carry)
            print(f"{name}: loss {np.mean(losses[-50:]):.5f} over the last steps")
            axes.plot(losses, label=name, linewidth=1)
    axes.legend()
    figure.savefig(options.plot)
    print(f"Saved the plot as {options.plot}")


if __name__ == "__main__":
    main()
