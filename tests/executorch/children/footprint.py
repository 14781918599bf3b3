"""usage: footprint ARTIFACT

Train and evaluate a model, and print this process's peak resident memory in megabytes.
"""

import re
import sys
from pathlib import Path

import numpy as np

import trainmod

if __name__ == "__main__":
    with trainmod.load(sys.argv[1]) as module:
        optimizer = trainmod.optim.AdamW(module.named_parameters(), lr=0.01)
        batch = [np.ones(spec.shape, spec.dtype) for spec in module.signature().inputs]
        before = module.evaluate("forward", batch)["loss"]
        for _ in range(100):
            module.execute_forward_backward("forward", batch)
            optimizer.step(module.named_gradients())
        assert module.evaluate("forward", batch)["loss"] < before
    # Not getrusage, whose peak starts at that of the process that started this one.
    kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    print(int(kibibytes) * 1024 // 10**6)
