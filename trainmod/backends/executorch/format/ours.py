"""What a `.pte` of ours holds beyond ExecuTorch's conventions, and the models cut from it."""

from __future__ import annotations

import bisect
import json
from collections.abc import Mapping, Sequence
from typing import Any

from trainmod.backends.executorch.format import schema
from trainmod.backends.executorch.format.container import OVERREAD, Pte
from trainmod.io.checksum import Buffer
from trainmod.io.flatbuffer import Table
from trainmod.module.manifest import MethodManifest

# Every method has these arenas. Weights and buffers are at the same offsets in all of them.
SCRATCH, STATE, GRADIENTS = 1, 2, 3

# Keys of named data. DATA_SEAL is the seal of the program's .ptd, if it has one.
MANIFEST = "__trainmod_manifest"
DATA_SEAL = "__trainmod_data_seal"
# JSON: for each method, for each instruction of its eval plan, a bit for each output it serves.
SERVES = "__trainmod_serves"
# The byte VERSION, in a program that `save` sealed for another tool or merged with its .ptd.
SAVED = "__trainmod_saved"
VERSION = 1
# Its presence says that the program is meant to stay in its file, and is padded for that.
MAPPABLE = "__trainmod_mappable"
METADATA = (MANIFEST, DATA_SEAL, SERVES, SAVED, MAPPABLE)

# A delegate's compile spec with this key names the packed weights that its payload refers to.
WEIGHT_KEY = "weight"

JUMP, DESTINATION = "JumpFalseCall", "destination_instruction"

_NULL: Table = {"val": ("Null", {})}


def eval_name(method: str) -> str:
    return f"__trainmod_eval_{method}"


def predict_name(method: str) -> str:
    return f"__trainmod_predict_{method}"


def input_name(name: str) -> str:
    return f"__trainmod_input_{name}"


def make_plan(
    name: str,
    values: list[Table],
    inputs: Sequence[int],
    outputs: Sequence[int],
    instructions: Sequence[Table] = (),
    operators: Sequence[Table] = (),
    delegates: Sequence[Table] = (),
) -> Table:
    """A plan with arenas just large enough for its tensors."""
    plan = {
        "name": name,
        "container_meta_type": {"encoded_inp_str": "", "encoded_out_str": ""},
        "values": values,
        "inputs": inputs,
        "outputs": outputs,
        "chains": [{"inputs": inputs, "outputs": outputs, "instructions": instructions}],
        "operators": operators,
        "delegates": delegates,
    }
    sizes = [0]
    for tensor in schema.tensors(plan):
        if (place := schema.place_of(tensor)) is not None:
            arena, offset = place
            sizes += [OVERREAD] * (arena + 1 - len(sizes))
            sizes[arena] = max(sizes[arena], offset + schema.nbytes(tensor) + OVERREAD)
    return plan | {"non_const_buffer_sizes": sizes}


def prune(
    pte: Pte, method: str, manifest: MethodManifest, outputs: Sequence[str], name: str
) -> Table:
    """The part of a method's eval plan that gives `outputs`, from only the inputs they need."""
    plan: Any = pte.plan(eval_name(method))
    positions = [[port.name for port in manifest.eval_outputs].index(key) for key in outputs]
    wanted = sum(1 << position for position in positions)
    results = [plan["outputs"][position] for position in positions]
    needed = manifest.inputs_for(outputs)
    ports = zip(manifest.inputs, plan["inputs"], strict=True)
    inputs = [index for port, index in ports if port.name in needed]
    dropped = set(plan["inputs"]) - set(inputs)

    code = plan["chains"][0]["instructions"]
    serves = json.loads(bytes(pte.named[SERVES]))[method]
    # Each size is read from every input that has it, so the inputs that remain supply it.
    staying = [
        position
        for position, (instruction, bits) in enumerate(zip(code, serves, strict=True))
        if bits & wanted and dropped.isdisjoint(_operands(instruction))
    ]
    instructions = []
    kept: dict[str, dict[int, int]] = {"KernelCall": {}, "DelegateCall": {}}
    for position in staying:
        kind, call = code[position]["instr_args"]
        if kind == JUMP:
            renumbered = {DESTINATION: bisect.bisect_left(staying, call[DESTINATION])}
        else:
            renumbered = {"index": kept[kind].setdefault(call["index"], len(kept[kind]))}
        instructions.append({"instr_args": (kind, call | renumbered)})
    used = _arguments(plan["values"], instructions) | {*inputs, *results}
    # A view of a weight has no name or first values: those are the whole weight's.
    read = [_state_span(plan["values"][index]) for index in used]
    starts = sorted(span.start for span in read if span)
    for index, value in enumerate(plan["values"]):
        span = _state_span(value)
        whole = span if span and schema.name_of(value["val"][1]) else range(0)
        if bisect.bisect_left(starts, whole.start) < bisect.bisect_left(starts, whole.stop):
            used.add(index)
    values = [
        {"val": (value["val"][0], value["val"][1].copy())} if index in used else _NULL
        for index, value in enumerate(plan["values"][: max(used) + 1])
    ]
    operators = [plan["operators"][index] for index in kept["KernelCall"]]
    delegates = [plan["delegates"][index] for index in kept["DelegateCall"]]
    return make_plan(name, values, inputs, results, instructions, operators, delegates)


def _state_span(value: Table) -> range | None:
    kind, tensor = value["val"]
    place = schema.place_of(tensor) if kind == "Tensor" else None
    if place is None or place[0] != STATE:
        return None
    return range(place[1], place[1] + max(schema.nbytes(tensor), 1))


def stand_alone(pte: Pte, plan: Table, state: Mapping[str, Buffer] | None) -> Pte:
    """A program of one pruned plan, which it takes over, with only the data that it uses.

    Its weights and buffers become constants with the bytes in `state`. With None they stay in
    their arena, unfilled.
    """
    alone = Pte()
    indices: dict[object, int] = {}

    def constant(key: object, block: Buffer) -> int:
        if indices.setdefault(key, len(alone.constants)) == len(alone.constants):
            alone.constants.append(block)
        return indices[key]

    spans = [(span, value["val"][1]) for value in plan["values"] if (span := _state_span(value))]
    weights = sorted((span.start, fqn) for span, t in spans if (fqn := schema.name_of(t)))
    starts = [start for start, _ in weights]
    for tensor in schema.tensors(plan):
        if tensor.get("data_buffer_idx") and schema.place_of(tensor) is None:
            index = tensor["data_buffer_idx"]
            tensor["data_buffer_idx"] = constant(index, pte.constants[index])
    code = plan["chains"][0]["instructions"]
    arguments = _arguments(plan["values"], code)
    for index, value in enumerate(plan["values"]):
        if (span := _state_span(value)) is None:
            continue
        tensor = value["val"][1]
        if state is None:
            tensor["data_buffer_idx"] = 0
        elif index not in arguments:
            plan["values"][index] = _NULL
        else:
            start, fqn = weights[bisect.bisect_right(starts, span.start) - 1]
            block = state[fqn][span.start - start : span.stop - start]
            tensor |= {"data_buffer_idx": constant(span, block), "allocation_info": None}
    delegates = []
    for delegate in plan["delegates"]:
        reference = {"location": schema.IN_SEGMENT, "index": len(alone.payloads)}
        alone.payloads.append(pte.payloads[delegate["processed"]["index"]])
        delegates.append(delegate | {"processed": reference})
        for spec in delegate["compile_specs"]:
            key = str(spec["value"], "utf-8")
            alone.named[key] = pte.named[key]
    parts = {key: plan[key] for key in ("name", "values", "inputs", "outputs", "operators")}
    alone.plans.append(make_plan(**parts, instructions=code, delegates=delegates))
    return alone


def _operands(instruction: Table) -> Sequence[int]:
    kind, call = instruction["instr_args"]
    operands: Sequence[int] = [call["cond_value_index"]] if kind == JUMP else call["args"]
    return operands


def _arguments(values: Sequence[Table], instructions: Sequence[Table]) -> set[int]:
    """The values that these instructions refer to."""
    used = {index for entry in instructions for index in _operands(entry)}
    for index in list(used):
        kind, value = values[index]["val"]
        if kind in ("IntList", "TensorList"):
            used.update(value["items"])
    return used
