"""The figure of photos.py: both stages' curves, and the held-out images' confusion matrix."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

History = dict[str, list[float]]

# With more classes than this, a cell is too small for its count.
MOST_WITH_COUNTS = 15


def plot(
    first: History, second: History, labels: np.ndarray, predicted: np.ndarray, classes: list[str]
) -> Figure:
    height = max(4, len(classes) / 5)
    figure = Figure(figsize=(10 + height, height), layout="constrained")
    loss, accuracy, matrix = figure.subplots(1, 3, width_ratios=(5, 5, height))
    draw_curves(loss, "loss", first, second)
    draw_curves(accuracy, "accuracy", first, second)
    draw_confusion(matrix, labels, predicted, classes)
    return figure


def draw_curves(axes: Axes, key: str, first: History, second: History) -> None:
    switch = len(first[key])
    for name, label, colour in ((key, "training", "C0"), (f"val_{key}", "held out", "C1")):
        # Two lines, as the second stage starts from the first one's best epoch, not its last.
        axes.plot(1 + np.arange(switch), first[name], ".-", color=colour, label=label)
        axes.plot(1 + switch + np.arange(len(second[name])), second[name], ".-", color=colour)
    axes.axvline(switch + 0.5, color="grey", linestyle=":", label="last block unfrozen")
    axes.set(xlabel="epoch", title=key.capitalize())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()


def draw_confusion(
    axes: Axes, labels: np.ndarray, predicted: np.ndarray, classes: list[str]
) -> None:
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (labels, predicted), 1)
    shares = counts / counts.sum(1, keepdims=True)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    ticks = range(len(classes))
    axes.set_xticks(ticks, classes, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(ticks, classes, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true", title="Held-out images")
    if len(classes) <= MOST_WITH_COUNTS:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, count, color=colour, ha="center", va="center")
