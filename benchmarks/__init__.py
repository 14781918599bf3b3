"""Time trainmod beside its peers: `python -m benchmarks --help`. Linux only.

The driver imports neither torch nor a runtime; whatever does runs in a `process.Worker`.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
THREADS = 2
# Small, so that no model learns its few batches by heart and slows down on denormal gradients.
LEARNING_RATE = 1e-5
