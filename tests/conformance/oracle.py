"""Export a model of `models.py`, and work out PyTorch's answers for it in float64."""

import copy
import functools
import inspect
from itertools import cycle, islice

import torch
from torch.utils._pytree import tree_leaves

import trainmod
from tests.conformance import models
from tests.conformance.recordings import OPTIMIZERS, STEPS, Answers, Run, Step


def export(name, path):
    methods = models.build(name)
    arguments = {}
    for method_name, method in methods.items():
        given = {"model": method.model, "example_inputs": method.batch(0), **method.options}
        for key, value in (given | {"output_names": method.output_names}).items():
            arguments.setdefault(key, {})[method_name] = value
    if list(methods) == ["forward"]:
        arguments = {key: by_method["forward"] for key, by_method in arguments.items()}
    trainmod.export(path=path, **arguments)


def export_standalone(name, folder, backend, optimizer):
    (method,) = models.build(name).values()
    trainmod.export_standalone(
        method.model,
        method.batch(0),
        folder,
        backend=backend,
        optimizer=functools.partial(getattr(trainmod.optim, optimizer), **OPTIMIZERS[optimizer]),
        output_names=method.output_names,
        verify=False,  # the tests are the judge
        **method.options,
    )


def answers(name):
    methods = models.build(name)
    turns = enumerate(islice(cycle(methods), STEPS))
    batches = [(method, methods[method].batch(step)) for step, method in turns]
    runs = {optimizer: train(methods, batches, optimizer) for optimizer in OPTIMIZERS}
    return Answers(
        input_names={
            key: tuple(inspect.signature(method.model.forward).parameters)
            for key, method in methods.items()
        },
        feedback={key: method.feedback for key, method in methods.items()},
        parameters={key: to_numpy(trained(method.model)) for key, method in methods.items()},
        buffers=to_numpy(updated_buffers(methods)),
        steps=[first_step(methods[key], key, batch) for key, batch in batches],
        runs=runs,
    )


def first_step(method, method_name, batch):
    wide = widen({method_name: method})[method_name]
    eval_outputs = evaluate(wide, batch)
    outputs = step(wide, batch)
    gradients = {fqn: weight.grad for fqn, weight in trained(wide.model).items()}
    inputs = tuple(tensor.numpy() for tensor in batch)
    return Step(method_name, inputs, to_numpy(outputs), to_numpy(gradients), eval_outputs)


def train(methods, batches, optimizer_name):
    methods = widen(methods)
    kind = getattr(torch.optim, optimizer_name)
    optimizers = {
        key: kind(trained(method.model).values(), **OPTIMIZERS[optimizer_name])
        for key, method in methods.items()
    }
    losses, outputs = [], {}
    for key, batch in batches:
        fed = {at: outputs[name].detach() for at, name in methods[key].feedback.items() if outputs}
        outputs = step(methods[key], [fed.get(at, given) for at, given in enumerate(batch)])
        optimizers[key].step()
        losses.append(outputs["loss"].item())
    key, batch = batches[0]
    return Run(
        losses=losses,
        parameters={key: to_numpy(trained(method.model)) for key, method in methods.items()},
        buffers=to_numpy(updated_buffers(methods)),
        eval_outputs=evaluate(methods[key], batch),
    )


def step(method, batch):
    for weight in trained(method.model).values():
        weight.grad = torch.zeros_like(weight)
    outputs = call(method, batch)
    outputs["loss"].backward()
    return outputs


def evaluate(method, batch):
    method = copy.deepcopy(method)
    method.model.eval()
    return to_numpy(call(method, batch))


def call(method, batch):
    captured = {}
    hooks = [
        method.model.get_submodule(fqn).register_forward_hook(
            lambda _module, _inputs, output, fqn=fqn: captured.update({fqn: output})
        )
        for fqn in method.options.get("capture", ())
    ]
    result = method.model(*(x.double() if x.is_floating_point() else x for x in batch))
    for hook in hooks:
        hook.remove()
    return dict(zip(method.output_names, tree_leaves(result), strict=True)) | captured


def widen(methods):
    methods = copy.deepcopy(methods)  # in one piece, so that shared weights stay shared
    for method in methods.values():
        method.model.double()
    return methods


def trained(model):
    return {fqn: weight for fqn, weight in model.named_parameters() if weight.requires_grad}


def updated_buffers(methods):
    return {
        fqn: buffer
        for method in methods.values()
        for prefix, layer in method.model.named_modules()
        if layer.training
        for fqn, buffer in layer.named_buffers(prefix, recurse=False)
    }


def to_numpy(tensors):
    return {name: tensor.detach().numpy().copy() for name, tensor in tensors.items()}
