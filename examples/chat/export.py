"""Export a pretrained chat model with LoRA adapters, for tune.py and chat.py. This needs torch."""

import argparse
from pathlib import Path

import methods
from bundle import TOKENIZER, Bundle, at_least, run
from transformers import AutoTokenizer

SUFFIXES = {"executorch": ".pte", "onnxruntime-training": "", "onnxruntime": ".onnx"}
SAMPLE = "A lighthouse stands on the rocks, and its keeper counts the ships that pass by at night."


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path, help="where to write")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--backend", choices=SUFFIXES, default="onnxruntime", help="the runtime on the device")
    add(
        "--quantize",
        choices=["none", "int8", "int8-dynamic", "int4"],
        default="int8",
        help="weights",
    )
    add("--max-memory", type=at_least(0), default=400, help="MB that tuning may take; 0 for any")
    add("--length", type=at_least(8), default=512, help="tokens in a conversation to tune on")
    add("--context", type=at_least(8), default=1024, help="tokens in a chat")
    add("--rank", type=at_least(1), default=8, help="of the adapters")
    return parser.parse_args()


def main() -> None:
    options = parse()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if not tokenizer.chat_template:
        raise ValueError(
            f"{options.model} has no chat template. Choose an instruction-tuned model."
        )
    net = methods.with_adapters(options.model, options.rank)
    stops = net.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])} - {None}
    bundle = Bundle(
        folder=options.folder,
        artifact="model" + SUFFIXES[options.backend],
        chat_template=tokenizer.get_chat_template(),
        special_tokens=tokenizer.special_tokens_map,
        stop_tokens=sorted(stops),
        length=options.length,
        context=options.context,
    )
    bundle.folder.mkdir(parents=True, exist_ok=True)
    methods.export(
        net,
        tokenizer(SAMPLE).input_ids,
        bundle.folder / bundle.artifact,
        length=bundle.length,
        context=bundle.context,
        quantize=None if options.quantize == "none" else options.quantize,
        max_memory=options.max_memory * 10**6 or None,
    )
    tokenizer.backend_tokenizer.save(str(bundle.folder / TOKENIZER))
    net.peft_config["default"].save_pretrained(bundle.folder)
    bundle.write()
    print(f"Wrote {bundle.folder}. Next: tune.py {bundle.folder} CONVERSATIONS.jsonl")


if __name__ == "__main__":
    run(main)
