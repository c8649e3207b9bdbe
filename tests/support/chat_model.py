"""A tiny random chat model with the tokenizer features that SmolLM2 lacks.

It is built as SentencePiece models are (a start token, "▁" for a space, bytes as a fallback), has
special tokens for reasoning and tool calls, a second end token, and sampling defaults.
"""

import json
import string

from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from tests.support.api import HERMES_TEMPLATE
from tests.support.models import save_tiny_model

START, END, SECOND_END = 1, 2, 3
CONTEXT = 1024
SPECIAL = ["<unk>", "<|im_start|>", "<|im_end|>", "<|end|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = "{# <think> #}" + HERMES_TEMPLATE


def save_chat_model(folder, **config):
    merges = [("▁", "▁"), ("▁", "a"), ("a", "b"), ('"', ":"), ("▁", '"')]
    pieces = [*SPECIAL, *MARKERS, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *string.ascii_letters, *'":', *("".join(pair) for pair in merges)]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL + MARKERS)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{SPECIAL[START]} $A", special_tokens=[(SPECIAL[START], START)]
    )
    # As in many real models, the last rows belong to no token.
    sizes = dict.fromkeys(["vocab_size", *(it for it in config if "vocab" in it)], len(pieces) + 9)
    save_tiny_model(folder, **config | sizes, max_position_embeddings=CONTEXT)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=SPECIAL[START],
        eos_token=SPECIAL[END],
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    generation = {"eos_token_id": [END, SECOND_END], "do_sample": True, "temperature": 0.75}
    generation |= {"top_k": 200, "top_p": 0.999, "min_p": 1e-4, "repetition_penalty": 1.001}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder
