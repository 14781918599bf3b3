"""Train a LoRA adapter for a pretrained language model on a text file, and generate with PEFT."""

import sys
from pathlib import Path

import torch
from common import parser_with_backend, positive, temporary_artifact
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import trainmod


class NextTokenLoss(nn.Module):
    """Returns the loss alone: the logits would be a large copy at every step."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(input_ids=tokens, labels=tokens, use_cache=False).loss


def into_blocks(tokens: Tensor, length: int) -> Tensor:
    """Rows of one length that cover the text. The last may overlap the one before."""
    length = min(length, len(tokens))
    starts = [*range(0, len(tokens) - length, length), len(tokens) - length]
    return torch.stack([tokens[start : start + length] for start in starts])


def train_adapter(net: PeftModel, blocks: Tensor, backend: str, epochs: int, lr: float) -> None:
    with temporary_artifact(backend) as path:
        trainmod.export(NextTokenLoss(net), (blocks[:1],), path)
        with trainmod.load(path) as module:
            weights = module.named_parameters()
            schedule = trainmod.optim.cosine_schedule(lr, epochs * len(blocks))
            optimizer = trainmod.optim.AdamW(weights, schedule)
            trainmod.Trainer(module, optimizer, max_grad_norm=1.0).fit(
                (blocks,),
                epochs=epochs,
                batch_size=1,
                callback=lambda logs: print(f"epoch {logs['epoch']}: loss {logs['loss']:.3f}"),
            )
            for name, weight in weights.items():
                net.get_parameter(name.removeprefix("net.")).data.copy_(torch.tensor(weight))


def main() -> None:
    parser = parser_with_backend(__doc__)
    parser.add_argument("text", type=Path, help="a plain text file in UTF-8")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=Path("adapter"))
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--length", type=positive, default=128, help="tokens in a step")
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--prompt", help="what to continue (default: the text's first words)")
    options = parser.parse_args()
    try:
        text = options.text.read_text(encoding="utf-8-sig")
        options.output.mkdir(parents=True, exist_ok=True)
    except UnicodeDecodeError:
        sys.exit(f"{options.text} is not in UTF-8. Save it in that encoding.")
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}.")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if min(len(tokens), options.length) < 2:
        sys.exit("A step needs at least two tokens: give a longer text, or a larger --length.")

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    net = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16))
    blocks = into_blocks(tokens, options.length)
    train_adapter(net, blocks, options.backend, options.epochs, options.lr)
    net.save_pretrained(options.output)
    print(f"Saved the adapter in {options.output}")

    # From here on there is no trainmod: PEFT loads the saved adapter onto the bare model.
    tuned = PeftModel.from_pretrained(net.unload(), options.output)
    prompt = tokenizer(options.prompt or tokenizer.decode(tokens[:8]), return_tensors="pt")
    generated = tuned.generate(**prompt, max_new_tokens=40, do_sample=False)
    print(tokenizer.decode(generated[0], skip_special_tokens=True))


if __name__ == "__main__":
    main()
