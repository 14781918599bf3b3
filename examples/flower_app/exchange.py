"""What travels between the server and a device: a module's trained weights and its buffers."""

import numpy as np
from flwr.app import Array, ArrayRecord

import trainmod


def live_arrays(module: trainmod.TrainingModule) -> dict[str, np.ndarray]:
    # Without BatchNorm's running statistics, the averaged weights would predict badly.
    return module.named_parameters() | module.named_buffers()


def pack(module: trainmod.TrainingModule) -> ArrayRecord:
    return ArrayRecord({name: Array(array) for name, array in live_arrays(module).items()})


def unpack(record: ArrayRecord, module: trainmod.TrainingModule) -> None:
    for name, array in live_arrays(module).items():
        value = record[name].numpy()
        # The average of an integer buffer, such as a count of batches, comes as a float.
        array[...] = value if array.dtype.kind == "f" else value.round()
