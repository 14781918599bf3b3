"""Load an artifact, train it and evaluate it, between two lines that its parent waits for."""

import sys

import numpy as np

import trainmod


def main(path, threads, evaluates, *batch_files):
    batches = [tuple(np.load(file).values()) for file in batch_files]
    if path.endswith(".pte"):
        from trainmod.backends.executorch import versions

        if versions.needs_torch():  # which no budget counts
            import torch  # noqa: F401
    print("ready", flush=True)
    sys.stdin.readline()
    module = trainmod.load(path, threads=int(threads))
    optimizer = trainmod.optim.AdamW(module.named_parameters())
    for batch in [*batches, batches[0]]:
        outputs = module.execute_forward_backward("forward", batch)
        optimizer.step(module.named_gradients())
        if evaluates:
            outputs = module.evaluate("forward", batch)
        if evaluates and len(outputs) > 1:
            outputs = module.predict("forward", batch[:-1])
    print("done", flush=True)
    sys.stdin.readline()


if __name__ == "__main__":
    main(*sys.argv[1:])
