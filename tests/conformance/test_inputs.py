"""What a call converts, and what it refuses without changing anything."""

import numpy as np
import pytest

from tests.conformance.checks import (
    assert_close,
    assert_identical,
    assert_outputs,
    copied,
    refused,
    train,
    unchanged,
)
from trainmod import InputError


class ArrayLike:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def strided(array):
    return np.repeat(array, 2, axis=0)[::2]


def reversed_in_memory(array):
    return array[::-1].copy()[::-1]


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def unaligned(array):
    view = np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1)
    return view.reshape(array.shape)


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


def replaced(array, value):
    array = array.astype(np.asarray(value).dtype)
    array.flat[-1] = value
    return array


CONVERTED = {
    "list of inputs": lambda x, label: [x, label],
    "mapping in any order": lambda x, label: {"label": label, "x": x},
    "float64": lambda x, label: (x.astype(np.float64), label),
    "int32": lambda x, label: (x, label.astype(np.int32)),
    "uint8": lambda x, label: (x, label.astype(np.uint8)),
    "nested lists": lambda x, label: (x.tolist(), label.tolist()),
    "column-major": lambda x, label: (np.asfortranarray(x), label),
    "memoryview": lambda *batch: tuple(map(memoryview, batch)),
    **{
        change.__name__: lambda *batch, change=change: tuple(map(change, batch))
        for change in (ArrayLike, strided, reversed_in_memory, read_only, unaligned, byte_swapped)
    },
}

# What is passed, and the words that its message must have.
REFUSED = {
    "bare array": (lambda x, label: x[:2], "tuple|sequence"),
    "none": (lambda x, label: None, "tuple|sequence"),
    "string": (lambda x, label: "xy", "tuple|sequence"),
    "too few": (lambda x, label: (x,), "label"),
    "too many": (lambda x, label: (x, label, x), "2", "3"),
    "missing name": (lambda x, label: {"x": x}, "label"),
    "misspelt name": (lambda x, label: {"x": x, "lable": label}, "label", "lable"),
    "extra name": (lambda x, label: {"x": x, "label": label, "extra": x}, "extra"),
    "swapped": (lambda x, label: (label, x), "'x'"),
    "short batch": (lambda x, label: (x[:5], label[:5]), "'x'", r"\(8, 6\)", r"\(5, 6\)"),
    "same size, other shape": (lambda x, label: (x.T.copy(), label), "'x'", r"\(6, 8\)"),
    "other rank": (lambda x, label: (x, label[:, None]), "'label'", r"\(8, 1\)"),
    "one-hot labels": (lambda x, label: (x, np.eye(4, dtype=np.float32)[label]), "'label'"),
    "fractional label": (lambda x, label: (x, replaced(label, 1.5)), "'label'", "int64"),
    "NaN label": (lambda x, label: (x, replaced(label, np.nan)), "'label'"),
    "label past int64": (lambda x, label: (x, replaced(label, np.uint64(2**63))), "'label'"),
    "complex": (lambda x, label: (x + 1j, label), "'x'"),
    "text": (lambda x, label: (x.astype(str), label), "'x'"),
    "ragged": (lambda x, label: ([[1.0], [1.0, 2.0]], label), "'x'"),
    "an input is none": (lambda x, label: (x, None), "'label'"),
}


@pytest.mark.parametrize("form", CONVERTED)
def test_inputs_that_convert_safely_are_converted(module, classifier, form):
    step = classifier.steps[0]
    inputs = CONVERTED[form](*step.inputs)
    assert_outputs(module.execute_forward_backward("forward", inputs), step.outputs)
    assert_close(module.named_gradients(), step.gradients)
    assert_outputs(module.evaluate("forward", inputs), step.eval_outputs)


def test_channels_last_memory_is_read_by_its_values(batchnorm):
    image, label = batchnorm.batch
    image = np.ascontiguousarray(image.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    with batchnorm.load() as module:
        outputs = module.execute_forward_backward("forward", (image, label))
    assert_outputs(outputs, batchnorm.steps[0].outputs)


def test_torch_tensors_are_taken_in_any_layout(batchnorm):
    torch = pytest.importorskip("torch", reason="there are no tensors to pass without torch")
    image, label = map(torch.from_numpy, batchnorm.batch)
    images = (image, image.double().requires_grad_(), image.to(memory_format=torch.channels_last))
    with batchnorm.load() as module:
        for given in images:
            outputs = module.execute_forward_backward("forward", (given, label))
            assert_outputs(outputs, batchnorm.steps[0].outputs)
        with refused(InputError, "'image'"):
            module.execute_forward_backward("forward", (image.to("meta"), label))


def test_a_python_number_is_taken_for_a_scalar_input(echo):
    x, strength, ignored = echo.batch
    with echo.load() as module:
        outputs = module.execute_forward_backward("forward", (x, float(strength), ignored))
    assert_outputs(outputs, echo.steps[0].outputs)


def test_a_mask_of_zeros_and_ones_is_taken_as_bool_but_a_two_is_not(tagger):
    tokens, mask, labels = tagger.batch
    with tagger.load() as module:
        outputs = module.execute_forward_backward("forward", (tokens, mask.astype(int), labels))
        assert_outputs(outputs, tagger.steps[0].outputs)
        with refused(InputError, "'mask'"):
            module.execute_forward_backward("forward", (tokens, replaced(mask, 2), labels))


@pytest.mark.parametrize("form", REFUSED)
def test_wrong_inputs_are_refused_and_change_nothing(module, classifier, form):
    make, *words = REFUSED[form]
    module.execute_forward_backward("forward", classifier.batches[1])
    gradients = copied(module.named_gradients())
    for call in (module.execute_forward_backward, module.evaluate):
        with unchanged(module), refused(InputError, *words):
            call("forward", make(*classifier.batch))
    assert_identical(module.named_gradients(), gradients)


def test_an_unknown_method_is_refused_with_the_known_ones(two_methods):
    with two_methods.load() as module:
        for call in (module.execute_forward_backward, module.evaluate, module.predict):
            with refused(InputError, "forward", "classify", "reconstruct"):
                call("forward", two_methods.batch)
        tables = (module.named_parameters, module.named_gradients, module.named_buffers)
        for call in (*tables, module.signature):
            with refused(InputError, "forward", "classify", "reconstruct"):
                call()


def test_a_batch_in_place_of_the_method_name_is_refused(module, classifier):
    with refused(InputError, "forward"):
        module.execute_forward_backward(*classifier.batch)


def test_inputs_must_agree_on_a_dynamic_dimension(tagger):
    tokens, mask, labels = tagger.batch
    with tagger.load() as module, refused(InputError, "'labels'"):
        module.execute_forward_backward("forward", (tokens, mask, labels.T.copy()))


@pytest.mark.parametrize("shape", [(9, 2), (2, 17), (0, 4)])
def test_a_size_outside_the_exported_range_is_refused(tagger, shape):
    inputs = (np.zeros(shape, int), np.ones(shape, bool), np.zeros(shape, int))
    with tagger.load() as module:
        with refused(InputError, "'tokens'"):
            module.execute_forward_backward("forward", inputs)
        outputs = module.execute_forward_backward("forward", tagger.batch)
    assert_outputs(outputs, tagger.steps[0].outputs)


@pytest.mark.parametrize("value", [3, -1, 2**32, 2**62, -(2**62)])
def test_a_label_out_of_range_raises_and_training_goes_on(batchnorm, value):
    image, label = batchnorm.batch
    with batchnorm.load() as module, batchnorm.load() as undisturbed:
        for call in (module.execute_forward_backward, module.evaluate):
            with unchanged(module), refused(InputError, "'label'", str(value)):
                call("forward", (image, replaced(label, value)))
        assert train(module, batchnorm.batches[:3]) == train(undisturbed, batchnorm.batches[:3])


@pytest.mark.parametrize("value", [11, -1, -100, 2**32, 2**62])
def test_a_token_out_of_range_raises_and_training_goes_on(tagger, value):
    tokens, mask, labels = tagger.batch
    tokens = replaced(tokens, value)
    with tagger.load() as module:
        with unchanged(module), refused(InputError, "'tokens'", str(value)):
            module.execute_forward_backward("forward", (tokens, mask, labels))
        with refused(InputError, "'tokens'", str(value)):
            module.predict("forward", (tokens, mask))
        outputs = module.execute_forward_backward("forward", tagger.batch)
    assert_outputs(outputs, tagger.steps[0].outputs)
