"""Programs that the tests run in a process of their own, because a failure would end it."""

import numpy as np


def any_batch(module):
    """Valid inputs for a module whose inputs have fixed shapes."""
    random = np.random.default_rng(0)
    return [
        (random.random(spec.shape) * 2).astype(spec.dtype) for spec in module.signature().inputs
    ]
