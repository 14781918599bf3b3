"""A step's outputs, gradients and weights, and who owns each array."""

from itertools import combinations

import numpy as np
import pytest

from tests.conformance.checks import (
    assert_close,
    assert_identical,
    assert_outputs,
    copied,
    refused,
    replay,
    train,
    unchanged,
)
from trainmod import StateError


def test_parameters_are_pytorchs_before_the_first_step(case):
    with case.load() as module:
        for method, expected in case.parameters.items():
            assert list(module.named_parameters(method)) == list(expected)
            assert_identical(module.named_parameters(method), expected)


def test_every_step_gives_pytorchs_outputs_and_its_own_gradients_alone(case):
    with case.load() as module:
        for step in case.steps:
            assert_outputs(module.execute_forward_backward(step.method, step.inputs), step.outputs)
            assert_close(module.named_gradients(step.method), step.gradients)


def test_work_that_depends_on_the_batch_gives_pytorchs_results(reader):
    with reader.load() as module:
        for step in reader.steps[:4]:
            assert_outputs(module.execute_forward_backward("forward", step.inputs), step.outputs)
            assert_close(module.named_gradients(), step.gradients)
            assert_outputs(module.evaluate("forward", step.inputs), step.eval_outputs)
            module.named_gradients()["embedding.weight"][...] = 1


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_twenty_steps_follow_pytorchs_losses(case, optimizer):
    with case.load() as module:
        losses = replay(case, module, optimizer)
    np.testing.assert_allclose(losses, case.runs[optimizer].losses, rtol=2e-4)


def test_training_ends_at_pytorchs_weights(case):
    with case.load() as module:
        replay(case, module, "SGD")
        for method, expected in case.runs["SGD"].parameters.items():
            assert_close(module.named_parameters(method), expected, tolerance=1e-3)


def test_the_signature_describes_the_step(case):
    with case.load() as module:
        assert module.backend == case.backend
        assert sorted(module.method_names) == sorted(case.parameters)
        for step in case.steps:
            signature = module.signature(step.method)
            inputs = dict(zip(case.input_names[step.method], step.inputs, strict=True))
            outputs = {
                name: array.astype(np.float32) if array.dtype.kind == "f" else array
                for name, array in step.outputs.items()
            }
            assert_describes(signature.inputs, inputs)
            assert_describes(signature.eval_inputs, inputs)
            assert_describes(signature.outputs, outputs)
            assert_describes(signature.eval_outputs, outputs)
            assert signature.fqns == tuple(step.gradients)
            assert signature.gradients_index == len(outputs)
            assert signature.parameters_index == len(outputs) + len(step.gradients)


def assert_describes(specs, arrays):
    assert [spec.name for spec in specs] == list(arrays)
    for spec, array in zip(specs, arrays.values(), strict=True):
        assert np.dtype(spec.dtype) == array.dtype
        assert all(size in (None, real) for size, real in zip(spec.shape, array.shape, strict=True))


def test_outputs_are_a_tuple_of_arrays_that_names_also_index(module, classifier):
    outputs = module.execute_forward_backward("forward", classifier.batch)
    assert isinstance(outputs, tuple)
    assert all(type(array) is np.ndarray and array.dtype == np.float32 for array in outputs)
    assert outputs["loss"].shape == ()
    assert outputs["logits"] is outputs[1]
    assert outputs["first"] is outputs[-1]
    assert outputs[1:] == (outputs[1], outputs[2])


@pytest.mark.parametrize("call", ["execute_forward_backward", "evaluate"])
def test_outputs_are_the_callers_to_keep(module, classifier, call):
    kept = [getattr(module, call)("forward", batch) for batch in classifier.batches]
    module.close()
    for outputs, step in zip(kept, classifier.steps, strict=True):
        assert_outputs(outputs, step.outputs)


def test_writing_to_an_output_disturbs_nothing(module, classifier):
    with unchanged(module):
        for array in module.execute_forward_backward("forward", classifier.batch):
            array[...] = np.nan
    assert_close(module.named_gradients(), classifier.steps[0].gradients)


@pytest.mark.parametrize("call", ["execute_forward_backward", "evaluate"])
def test_an_output_that_is_an_input_a_weight_or_a_constant_is_a_copy(echo, call):
    step = echo.steps[0]
    with echo.load() as module:
        outputs = getattr(module, call)("forward", step.inputs)
        arrays = [*outputs, *step.inputs, *module.named_parameters().values()]
        assert not any(np.shares_memory(*pair) for pair in combinations(arrays, 2))
        outputs["constant"][...] = 0
        assert_outputs(getattr(module, call)("forward", step.inputs), step.outputs)


def test_a_step_on_nan_leaves_no_trace_in_the_next(module, classifier):
    x, label = classifier.batch
    assert np.isnan(module.execute_forward_backward("forward", (x * np.nan, label))["loss"])
    outputs = module.execute_forward_backward("forward", (x, label))
    assert_outputs(outputs, classifier.steps[0].outputs)
    assert_close(module.named_gradients(), classifier.steps[0].gradients)


def test_a_step_leaves_its_inputs_alone(case):
    step = case.steps[0]
    inputs = [array.copy() for array in step.inputs]
    with case.load() as module:
        module.execute_forward_backward(step.method, inputs)
        module.execute_forward_backward(step.method, case.steps[-2].inputs)
    assert_identical(dict(enumerate(inputs)), dict(enumerate(step.inputs)))


def test_an_input_array_can_be_refilled_and_passed_again(module, classifier):
    x, label = (np.empty_like(array) for array in classifier.batch)
    for step in classifier.steps[:3]:
        x[...], label[...] = step.inputs
        assert_outputs(module.execute_forward_backward("forward", (x, label)), step.outputs)


def test_a_step_alone_changes_no_weight(module, classifier):
    with unchanged(module):
        module.execute_forward_backward("forward", classifier.batch)


def test_weights_written_in_place_are_seen_by_every_call(module, classifier):
    weights = module.named_parameters()
    for call in (module.execute_forward_backward, module.evaluate):
        call("forward", classifier.batch)  # a runtime that packs weights has now done so
    module.predict("forward", classifier.batch[:1])
    run = classifier.runs["SGD"]
    for fqn, array in run.parameters["forward"].items():
        weights[fqn][...] = array
    assert_outputs(module.execute_forward_backward("forward", classifier.batch), run.eval_outputs)
    assert_outputs(module.evaluate("forward", classifier.batch), run.eval_outputs)
    logits = module.predict("forward", classifier.batch[:1])["logits"]
    assert_close({"logits": logits}, {"logits": run.eval_outputs["logits"]})


def test_weights_stay_at_one_address(module, classifier):
    before = module.named_parameters()
    train(module, classifier.batches[:2])
    for fqn, array in module.named_parameters().items():
        assert np.shares_memory(array, before[fqn])


def test_no_two_weights_gradients_or_buffers_overlap(case):
    with case.load() as module:
        for step in case.steps[:2]:
            module.execute_forward_backward(step.method, step.inputs)
            tables = (module.named_parameters, module.named_gradients, module.named_buffers)
            arrays = [item for table in tables for item in table(step.method).items()]
            assert all(array.flags.writeable for _, array in arrays)
            for (one, first), (other, second) in combinations(arrays, 2):
                assert not np.shares_memory(first, second), (one, other)


def test_a_write_to_a_gradient_lasts_until_the_next_step(module, classifier):
    module.execute_forward_backward("forward", classifier.batch)
    for gradient in module.named_gradients().values():
        gradient[...] = 7
    assert all((gradient == 7).all() for gradient in module.named_gradients().values())
    module.execute_forward_backward("forward", classifier.batch)
    assert_close(module.named_gradients(), classifier.steps[0].gradients)


def test_a_weight_that_the_loss_does_not_reach_has_a_zero_gradient(module, classifier):
    module.execute_forward_backward("forward", classifier.batch)
    assert module.named_gradients()["unused"].tolist() == [0, 0, 0]


def test_evaluate_and_predict_leave_the_gradients_alone(module, classifier):
    module.execute_forward_backward("forward", classifier.batch)
    held = module.named_gradients()
    expected = copied(held)
    module.evaluate("forward", classifier.batches[1])
    module.predict("forward", classifier.batches[2][:1])
    assert_identical(held, expected)
    assert_identical(module.named_gradients(), expected)


def test_there_are_no_gradients_before_a_step(module, classifier):
    module.evaluate("forward", classifier.batch)
    with refused(StateError, "execute_forward_backward"):
        module.named_gradients()


def test_a_tied_weight_is_one_weight_under_its_first_name(tagger):
    with tagger.load() as module:
        assert "embedding.weight" in module.named_parameters()
        assert "head.weight" not in module.named_parameters()


def test_methods_share_a_weight_of_the_same_name(two_methods):
    with two_methods.load() as module:
        module.named_parameters("classify")["encoder.weight"][...] = 3
        assert (module.named_parameters("reconstruct")["encoder.weight"] == 3).all()


def test_a_method_has_no_gradients_until_its_own_step(two_methods):
    with two_methods.load() as module:
        module.execute_forward_backward("classify", two_methods.batch)
        with refused(StateError, "reconstruct"):
            module.named_gradients("reconstruct")


def test_a_dynamic_dimension_is_none_in_the_signature(tagger):
    with tagger.load() as module:
        signature = module.signature()
    assert [spec.shape for spec in signature.inputs] == [(None, None)] * 3
    assert [spec.shape for spec in signature.outputs] == [(), (None, None, 11), (None, None, 6)]
