"""Compares each arithmetic's logprobs on real text with those of transformers in float32.

Usage: python -m tests.support.accuracy MODEL [--tokens N] [--text FILE] [--outliers] [--only ...]
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.emulation import int8_dot_products
from tests.support.logits import load_decoder, logits_of, perplexity
from tests.support.models import MODEL_DATA
from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.kernels.cpu.arithmetic import Arithmetic
from warmkv.kernels.cpu.integer.blocks import INT8_PAIRS, INT16_PAIRS


class Errors(NamedTuple):
    logprob: float  # the mean, over the text's own tokens
    kl: float


def errors(logits, expected, tokens):
    logprobs, expected = (it.float().log_softmax(dim=1) for it in (logits, expected))
    losses = logprobs.neg_().add_(expected)
    own = losses[:-1].gather(1, tokens[1:, None])
    return Errors(own.abs().mean().item(), expected.exp_().mul_(losses).sum(dim=1).mean().item())


def round_as_q8_0(numbers):
    """llama.cpp's format: groups of 32 with a float16 scale, for weights and activations alike."""
    groups = numbers.unflatten(-1, (-1, 32))
    scales = groups.abs().amax(dim=-1, keepdim=True) / 127
    return ((groups / scales).nan_to_num().round() * scales.half()).flatten(-2)


@torch.no_grad()
def transformers_logits(folder, tokens, dtype="float32", *, q8_0=False):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    for module in model.modules():
        if q8_0 and isinstance(module, torch.nn.Linear):
            module.weight.copy_(round_as_q8_0(module.weight))
            module.register_forward_pre_hook(lambda _, inputs: round_as_q8_0(inputs[0]))
    return model(tokens[None]).logits[0]


def our_logits(folder, tokens, arithmetic, cache=None, **settings):
    cache = cache or (torch.float16 if arithmetic is Arithmetic.FLOAT32 else INT16_PAIRS)
    with int8_dot_products():
        return logits_of(load_decoder(folder, 2, arithmetic, **settings), tokens, cache)


@torch.no_grad()
def save_with_outliers(folder, target):
    """The same function, in which three inputs of qkv, gate, up and down are 1,024 times larger."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    channels = [5, 140, 533]
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for source in (layer.input_layernorm, layer.post_attention_layernorm, mlp.up_proj):
            source.weight[channels] *= 1024
        for reader in (attention.q_proj, attention.k_proj, attention.v_proj, *mlp.children()):
            if isinstance(reader, torch.nn.Linear):
                reader.weight[:, channels] /= 1024
    model.save_pretrained(target)
    return target


RUNS = {
    "float32": lambda *text: our_logits(*text, Arithmetic.FLOAT32),
    "int16": lambda *text: our_logits(*text, Arithmetic.INT16),
    "int8-kv": lambda *text: our_logits(*text, Arithmetic.INT16, INT8_PAIRS),
    "int8": lambda *text: our_logits(*text, Arithmetic.INT16, quantization="int8"),
    "w8a8": lambda *text: our_logits(*text, Arithmetic.INT8, quantization="w8a8"),
    "w8a8-without-vnni": lambda *text: our_logits(*text, Arithmetic.INT16, quantization="w8a8"),
    "transformers-bfloat16": lambda *text: transformers_logits(*text, "bfloat16"),
    "q8_0": lambda *text: transformers_logits(*text, q8_0=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--text", type=Path, default=MODEL_DATA / "alice.txt")
    parser.add_argument("--outliers", action="store_true", help=save_with_outliers.__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    arguments = parser.parse_args()
    folder = Checkpoint.find(arguments.model).folder(with_weights=True)
    ids = AutoTokenizer.from_pretrained(folder).encode(arguments.text.read_text())
    tokens = torch.tensor(ids[: arguments.tokens])
    with tempfile.TemporaryDirectory() as scratch:
        folder = save_with_outliers(folder, scratch) if arguments.outliers else folder
        expected = transformers_logits(folder, tokens)
        print(f"transformers, {len(tokens)} tokens: perplexity {perplexity(expected, tokens):.3f}")
        for name in arguments.only:
            logits = RUNS[name](folder, tokens)
            found, logit_error = errors(logits, expected, tokens), (logits - expected).abs_().mean()
            print(
                f"{name}: logit {logit_error:.2g}, logprob {found.logprob:.2g}, KL {found.kl:.2g}, "
                f"perplexity {perplexity(logits.float(), tokens):.3f}"
            )


if __name__ == "__main__":
    main()
