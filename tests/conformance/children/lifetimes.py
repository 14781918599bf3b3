"""usage: lifetimes ARTIFACT (which it destroys)

Do what would be a use after free, or a bus error, in a careless binding of a native runtime.
"""

import contextlib
import gc
import sys
import threading
from pathlib import Path

import numpy as np

import trainmod
from tests.conformance.children import any_batch


def arrays_outlive_their_module(path, close):
    module = trainmod.load(path, threads=1)
    arrays = list(module.execute_forward_backward("forward", any_batch(module)))
    for table in (module.named_parameters(), module.named_gradients(), module.named_buffers()):
        arrays += [array[...] for array in table.values()]
    expected = [array.copy() for array in arrays]
    if close:
        module.close()
    del module, table
    gc.collect()
    litter = [np.full(size, 0xFF, np.uint8) for size in range(16, 40_000, 48)]
    with trainmod.load(path, threads=1) as successor:
        for weight in successor.named_parameters().values():
            weight[...] = 9
        successor.execute_forward_backward("forward", any_batch(successor))
    for array, values in zip(arrays, expected, strict=True):
        np.testing.assert_array_equal(array, values)
    del litter


def another_thread_count_spares_a_loaded_module(path):
    with trainmod.load(path, threads=1) as module:
        batch = any_batch(module)
        expected = module.evaluate("forward", batch)[0]
        # A runtime with one thread pool for the process may refuse a second count.
        with contextlib.suppress(trainmod.TrainmodError), trainmod.load(path, threads=2) as other:
            np.testing.assert_allclose(other.evaluate("forward", batch)[0], expected, rtol=1e-5)
        for _ in range(20):
            np.testing.assert_allclose(module.evaluate("forward", batch)[0], expected, rtol=1e-5)


def close_during_a_step(path):
    module = trainmod.load(path, threads=1)
    batch = any_batch(module)
    closer = threading.Timer(0.02, module.close)
    closer.start()
    with contextlib.suppress(trainmod.StateError):
        while closer.is_alive():
            module.execute_forward_backward("forward", batch)
    closer.join()


def file_shrinks_under_a_module(path):
    with trainmod.load(path, threads=1) as module:
        batch = any_batch(module)
        for file in list(path.iterdir()) if path.is_dir() else [path]:
            file.write_bytes(b"")
        with contextlib.suppress(trainmod.ArtifactError):
            assert np.isfinite(module.execute_forward_backward("forward", batch)[0])
            assert np.isfinite(module.evaluate("forward", batch)[0])


if __name__ == "__main__":
    artifact = Path(sys.argv[1])
    arrays_outlive_their_module(artifact, close=True)
    arrays_outlive_their_module(artifact, close=False)
    another_thread_count_spares_a_loaded_module(artifact)
    close_during_a_step(artifact)
    file_shrinks_under_a_module(artifact)
    print("survived")
