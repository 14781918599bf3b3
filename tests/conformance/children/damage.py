"""usage: damage ARTIFACT FOLDER

Damage each kind of file that trainmod writes, one byte at a time, and load it. Prints a line for
each damaged file that was not refused, and last the number of tries.
"""

import random
import sys
from pathlib import Path

import trainmod
from tests.conformance.children import any_batch
from tests.conformance.recordings import copy


def damaged_versions(data):
    draw = random.Random(0)
    size = len(data)
    # Headers and trailers are where a checksum's own bookkeeping lies, so try all of their bytes.
    ends = [*range(min(96, size)), *range(max(size - 96, 0), size)]
    for at in ends + [draw.randrange(size) for _ in range(150)]:
        flip = draw.choice([1 << draw.randrange(8), draw.randrange(1, 256)])
        yield f"byte {at} ^ {flip}", data[:at] + bytes([data[at] ^ flip]) + data[at + 1 :]
    for length in (0, 1, 7, 8, 64, size // 2, size - 64, size - 8, size - 1):
        yield f"cut to {length}", data[:length]


def try_damage(path, load):
    tries = 0
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        whole = file.read_bytes()
        for what, data in damaged_versions(whole):
            file.write_bytes(data)
            tries += 1
            try:
                load(path)
            except trainmod.ArtifactError:
                continue
            except Exception as error:
                what += f": {error!r}"
            print(f"{file} of {len(whole)} bytes, {what}", flush=True)
        file.write_bytes(whole)
    load(path)
    return tries


def main(artifact, folder):
    module = trainmod.load(artifact)
    optimizer = trainmod.optim.AdamW(module.named_parameters(), lr=0.1)
    module.execute_forward_backward("forward", any_batch(module))
    optimizer.step(module.named_gradients())
    exported = copy(artifact, folder / f"exported{artifact.suffix}")
    module.save(saved := folder / f"saved{artifact.suffix}")
    trainmod.save_checkpoint(checkpoint := folder / "run.safetensors", module, optimizer)

    tries = try_damage(exported, trainmod.load) + try_damage(saved, trainmod.load)
    tries += try_damage(checkpoint, lambda path: trainmod.load_checkpoint(path, module, optimizer))
    print(tries)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
