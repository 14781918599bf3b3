"""Training mode against eval mode: BatchNorm, dropout, `evaluate` and `predict`."""

import numpy as np
import pytest

from tests.conformance.checks import (
    assert_close,
    assert_identical,
    assert_outputs,
    refused,
    replay,
    unchanged,
)
from trainmod import InputError, TrainmodError


def masks(module, batch, steps=3):
    runs = [module.execute_forward_backward("forward", batch) for _ in range(steps)]
    return np.stack([outputs["after"] != 0 for outputs in runs])


def test_evaluate_gives_pytorchs_eval_outputs_and_changes_nothing(case):
    with case.load() as module, unchanged(module):
        for step in case.steps[:7]:
            assert_outputs(module.evaluate(step.method, step.inputs), step.eval_outputs)


def test_evaluate_uses_the_trained_weights_and_statistics(case):
    with case.load() as module:
        replay(case, module, "SGD")
        outputs = module.evaluate(case.steps[0].method, case.batch)
    expected = case.runs["SGD"].eval_outputs
    assert_close(dict(zip(expected, outputs, strict=True)), expected, tolerance=1e-3)


def test_batchnorm_statistics_move_as_pytorchs_do(batchnorm):
    with batchnorm.load() as module:
        held = module.named_buffers()
        assert sorted(held) == sorted(batchnorm.buffers)
        assert_close({fqn: held[fqn] for fqn in batchnorm.buffers}, batchnorm.buffers)
        replay(batchnorm, module, "SGD")
        assert_close({fqn: held[fqn] for fqn in batchnorm.buffers}, batchnorm.runs["SGD"].buffers)


def test_buffers_written_in_place_are_seen_by_the_next_call(batchnorm):
    run = batchnorm.runs["SGD"]
    with batchnorm.load() as module:
        module.evaluate("forward", batchnorm.batch)
        live = {**module.named_parameters(), **module.named_buffers()}
        for fqn, array in (run.parameters["forward"] | run.buffers).items():
            live[fqn][...] = array
        assert_outputs(module.evaluate("forward", batchnorm.batch), run.eval_outputs)


def test_hidden_state_is_not_among_the_inputs_outputs_or_buffers(dropout, module):
    assert not module.named_buffers()
    with dropout.load() as dropping:
        assert sorted(dropping.named_buffers()) == sorted(dropout.buffers)
        assert len(dropping.signature().inputs) == 2
        assert len(dropping.execute_forward_backward("forward", dropout.batch)) == 4


def test_dropout_zeroes_its_share_and_scales_the_rest(dropout):
    with dropout.load(seed=0) as module:
        outputs = module.execute_forward_backward("forward", dropout.batch)
        kept = outputs["after"] != 0
        np.testing.assert_allclose(
            outputs["after"][kept], outputs["before"][kept] / 0.75, rtol=1e-5
        )
        assert masks(module, dropout.batch, 100).mean() == pytest.approx(0.75, abs=0.01)


def test_dropout_draws_independently_across_steps_rows_and_columns(dropout):
    with dropout.load(seed=0) as module:
        drawn = masks(module, dropout.batch, 100)
    for axis in range(3):
        agreement = (drawn == np.roll(drawn, 1, axis)).mean()
        assert agreement == pytest.approx(0.75**2 + 0.25**2, abs=0.015), axis


def test_the_backward_pass_uses_the_forward_passs_mask(dropout):
    with dropout.load(seed=0) as module:
        for x, target in dropout.batches[:2]:
            outputs = module.execute_forward_backward("forward", (x, target))
            slope = 2 * (outputs["prediction"] - target) / target.size
            through = slope @ module.named_parameters()["head.weight"] * (outputs["after"] != 0)
            expected = {"norm.bias": through.sum(0) / 0.75}
            assert_close({"norm.bias": module.named_gradients()["norm.bias"]}, expected)


def test_a_seed_repeats_the_masks_and_another_does_not(dropout):
    def drawn(seed):
        with dropout.load(seed=seed) as module:
            return masks(module, dropout.batch)

    assert (drawn(1) == drawn(1)).all()
    for other in (0, 2, 1 + 2**24, 1 + 2**32):
        assert (drawn(1) == drawn(other)).mean() < 0.7, other
    assert (drawn(1)[1] == drawn(2)[0]).mean() < 0.75, "the next seed is only the next step"


def test_only_a_step_moves_dropout_on(dropout):
    x, target = dropout.batch
    with dropout.load(seed=5) as module, dropout.load(seed=5) as undisturbed:
        module.evaluate("forward", (x, target))
        module.predict("forward", (x,))
        with refused(InputError):
            module.execute_forward_backward("forward", (x, target[:3]))
        assert (masks(module, dropout.batch) == masks(undisturbed, dropout.batch)).all()


def test_eval_mode_drops_nothing(dropout):
    step = dropout.steps[0]
    with dropout.load() as module, unchanged(module):
        assert_outputs(module.evaluate("forward", step.inputs), step.eval_outputs)
        assert_outputs(module.predict("forward", step.inputs[:1]), without_loss(step.eval_outputs))


def without_loss(outputs):
    return {name: array for name, array in outputs.items() if name != "loss"}


def test_predict_takes_no_labels_and_gives_captured_outputs(tagger):
    with tagger.load() as module, unchanged(module):
        for step in tagger.steps[:7]:
            tokens, mask, _ = step.inputs
            outputs = module.predict("forward", (tokens, mask))
            assert_outputs(outputs, without_loss(step.eval_outputs))
            by_name = module.predict("forward", {"mask": mask, "tokens": tokens})
            assert_identical({"encoder": by_name["encoder"]}, {"encoder": outputs[-1]})


def test_predict_takes_recurrent_state_but_no_target(recurrent):
    x, _, h, c = recurrent.batch
    with recurrent.load() as module:
        outputs = module.predict("forward", (x, h, c))
    assert_outputs(outputs, without_loss(recurrent.steps[0].eval_outputs))


def test_predict_gives_the_outputs_asked_for_in_that_order(module, classifier):
    expected = classifier.steps[0].eval_outputs
    for names in (("first",), ("first", "logits")):
        outputs = module.predict("forward", classifier.batch[:1], outputs=names)
        assert_outputs(outputs, {name: expected[name] for name in names})


def test_predict_gives_the_exported_inference_outputs_by_default(echo):
    expected = echo.steps[0].eval_outputs
    with echo.load() as module:
        outputs = module.predict("forward", echo.batch[:1])
    assert_outputs(outputs, {name: expected[name] for name in ("choice", "bias")})


def test_predict_refuses_an_unknown_output(module, classifier):
    with refused(InputError, "nonsense", "logits"):
        module.predict("forward", classifier.batch[:1], outputs=("nonsense",))


def test_predict_says_when_the_model_gives_only_a_loss(regressor):
    with regressor.load() as module, refused(TrainmodError, "loss"):
        module.predict("forward", regressor.batch[:1])
