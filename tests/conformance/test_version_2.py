"""Files of format version 2 keep opening."""

import numpy as np

import trainmod
from tests.conformance.checks import refused
from tests.support import ROOT

FILES = {
    "executorch": "executorch_v2{}.pte",
    "onnxruntime": "onnx_v2{}.onnx",
    "onnxruntime-training": "onnx_v2{}",
}


def load(backend, kind=""):
    return trainmod.load(ROOT / "tests" / "fixtures" / FILES[backend].format(kind))


def test_a_file_of_version_2_trains_checks_and_predicts(backend):
    """It has an int8 lower triangle of ones after a trained scale, and a memory budget."""
    x, keep = np.linspace(-1, 2, 3 * 64).reshape(3, 64), np.array([False, True, True])
    sums = np.cumsum(0.5 * x, axis=1)
    with load(backend) as module:
        loss, kept = module.execute_forward_backward("forward", (x, keep))
        np.testing.assert_allclose(kept, sums[keep], atol=1e-4)
        np.testing.assert_allclose(loss, sums[keep].sum(), rtol=1e-5)
        gradient = x[keep].sum(0) * np.arange(64, 0, -1)
        np.testing.assert_allclose(module.named_gradients()["scale"], gradient, atol=1e-3)
        module.named_parameters()["scale"][...] = 1
        np.testing.assert_allclose(module.predict("encode", (x,))[0], 2 * sums, atol=1e-4)
        with refused(trainmod.InputError, "nothing is kept"):
            module.execute_forward_backward("forward", (x, np.zeros(3, bool)))


def test_a_file_of_version_2_with_a_loop_gives_a_table_its_rows(backend):
    """Its recurrent layer keeps a running sum of the rows that are looked up."""
    table = np.arange(1, 129).reshape(64, 2)
    with load(backend, "_rows") as module:
        for tokens in ([5, 9, 5, 63, 0, 5, 2], [1, 9]):
            (loss,) = module.execute_forward_backward("forward", (np.array([tokens]),))
            assert loss == table[tokens].cumsum(0).sum()
            gradient = np.zeros((64, 2))
            np.add.at(gradient, tokens, np.arange(len(tokens), 0, -1)[:, None])
            np.testing.assert_array_equal(module.named_gradients()["table.weight"], gradient)
