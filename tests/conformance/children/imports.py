"""usage: ARTIFACT BATCH FOLDER. Train, save and deploy, then print every module imported."""

import pickle
import sys
from pathlib import Path

import trainmod


def main(artifact, batch_file, folder):
    batch = pickle.loads(batch_file.read_bytes())
    with trainmod.load(artifact) as module:
        optimizer = trainmod.optim.AdamW(module.named_parameters())
        module.execute_forward_backward("forward", batch)
        optimizer.step(module.named_gradients())
        module.evaluate("forward", batch)
        module.save(folder / f"saved{artifact.suffix}")
        module.export_inference(folder / f"deployed{artifact.suffix or '.onnx'}")
        trainmod.save_checkpoint(folder / "run.safetensors", module)
    print(*sys.modules)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
