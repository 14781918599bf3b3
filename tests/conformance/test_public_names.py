"""The public surface, which a release has to keep."""

import inspect

import pytest

import trainmod
from tests.conformance.checks import run_python

ERRORS = ["InputError", "ArtifactError", "ExportError", "BackendUnavailableError", "StateError"]

SIGNATURES = {
    "available_backends": "()",
    "export": "(model, example_inputs, path, *, backend=None, output_names=None, capture=(), "
    "inference_outputs=None, dynamic_shapes=None, quantize=None, inference_methods=(), "
    "max_memory=None, verify=True)",
    "export_standalone": "(model, example_inputs, folder, *, backend='onnxruntime', "
    "optimizer=<class 'trainmod.optim.adam.AdamW'>, max_grad_norm=None, seed=0, output_names=None, "
    "capture=(), inference_outputs=None, dynamic_shapes=None, quantize=None, inference_methods=(), "
    "max_memory=None, verify=True)",
    "state_to_checkpoint": "(folder, state, path)",
    "checkpoint_to_state": "(folder, path)",
    "from_onnx": "(source, *, outputs=None)",
    "load": "(source, *, backend=None, data=None, threads=None, seed=None, providers=None)",
    "save_checkpoint": "(path, module, optimizer=None)",
    "load_checkpoint": "(path, module, optimizer=None, *, strict=True)",
    "Trainer": "(module, optimizer, *, method_name='forward', accumulate=1, max_grad_norm=None)",
    "Trainer.fit": "(self, data, *, epochs=1, batch_size=None, shuffle=True, seed=0, "
    "validation=None, checkpoint=None, resume=False, callback=None, progress=None, metrics=None, "
    "monitor='val_loss', mode='min', patience=None, best=None, checkpoint_every=None, "
    "batch_weight=None)",
    "TrainingModule.execute_forward_backward": "(self, method_name, inputs)",
    "TrainingModule.named_parameters": "(self, method_name='forward')",
    "TrainingModule.named_gradients": "(self, method_name='forward')",
    "TrainingModule.named_buffers": "(self, method_name='forward')",
    "TrainingModule.signature": "(self, method_name='forward')",
    "TrainingModule.evaluate": "(self, method_name, inputs)",
    "TrainingModule.predict": "(self, method_name, inputs, *, outputs=None)",
    "TrainingModule.save": "(self, path, *, optimizer=None)",
    "TrainingModule.export_inference": "(self, path, output_names=None, *, method_name='forward')",
    "TrainingModule.close": "(self)",
    "optim.from_artifact": "(module, lr=0.001)",
    "optim.linear_schedule": "(peak, total_steps, *, warmup_steps=0)",
    "optim.cosine_schedule": "(peak, total_steps, *, warmup_steps=0)",
    "optim.step_schedule": "(initial, every, factor)",
    "optim.clip_grad_norm": "(gradients, max_norm)",
    "optim.clip_grad_value": "(gradients, limit)",
    "optim.GradientAccumulator.add": "(self, gradients, weight=1)",
}


def test_the_names_of_trainmod():
    assert set(trainmod.__all__) == {
        *("export", "load", "available_backends", "save_checkpoint", "load_checkpoint", "optim"),
        *("TrainingModule", "Signature", "TensorSpec", "OrtArtifacts", "Trainer", "from_onnx"),
        *("export_standalone", "state_to_checkpoint", "checkpoint_to_state"),
        *("TrainmodError", *ERRORS),
    }


def test_the_names_of_optim():
    assert set(trainmod.optim.__all__) == {
        *("SGD", "Adam", "AdamW", "from_artifact", "GradientAccumulator"),
        *("linear_schedule", "cosine_schedule", "step_schedule"),
        *("clip_grad_norm", "clip_grad_value"),
    }


def test_a_module_shows_nothing_else(module):
    methods = {name.split(".")[1] for name in SIGNATURES if name.startswith("TrainingModule.")}
    shown = {name for name in dir(module) if not name.startswith("_")}
    assert shown == methods | {"backend", "method_names"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_keep_their_names_kinds_and_defaults(name):
    function = trainmod
    for part in name.split("."):
        function = getattr(function, part)
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == SIGNATURES[name]
    assert inspect.getdoc(function)


@pytest.mark.parametrize("name", ERRORS)
def test_every_error_is_a_trainmod_error(name):
    assert issubclass(getattr(trainmod, name), trainmod.TrainmodError)


def test_importing_trainmod_imports_neither_torch_nor_a_runtime():
    loaded = run_python("-c", "import sys; from trainmod import *; print(*sys.modules)").split()
    assert not {"torch", "executorch", "onnxruntime", "onnx"} & set(loaded)
