"""A model's logits at every position, from the decoder on the CPU kernels."""

import torch

from warmkv.engine.models.config import read_spec
from warmkv.engine.models.decoder import Decoder
from warmkv.engine.models.loader import CheckpointWeights
from warmkv.engine.settings import EngineSettings
from warmkv.kernels.cpu.arithmetic import Arithmetic
from warmkv.kernels.cpu.backend import CpuKernels
from warmkv.kernels.dimensions import Recurrence
from warmkv.kernels.interface import Batch, KVBlocks, StateSlots

BLOCK_SIZE = 16
STEP_TOKENS = 384


def open_weights(model, **settings):
    parsed = EngineSettings(model=str(model), **settings)
    spec = read_spec(parsed)
    return spec, CheckpointWeights(spec, parsed)


def load_decoder(model, threads=1, arithmetic=Arithmetic.FLOAT32, **settings):
    return Decoder(*open_weights(model, **settings), CpuKernels(threads, arithmetic), STEP_TOKENS)


def empty_cache(decoder, blocks, cache_dtype):
    kernels = decoder.kernels

    def of(mixer):
        if isinstance(mixer, Recurrence):
            return StateSlots(*(torch.empty(1, *it) for it in kernels.state_shapes(mixer, 0)))
        if mixer.kv_source is not None:
            return None
        shapes = kernels.block_shapes(mixer.heads, BLOCK_SIZE, cache_dtype)
        return KVBlocks(*(torch.empty(blocks, *it, dtype=cache_dtype) for it in shapes), BLOCK_SIZE)

    return [of(mixer) for mixer in decoder.spec.mixers]


def logits_of(decoder, tokens, cache_dtype=torch.float32):
    blocks = -(-len(tokens) // BLOCK_SIZE)
    cache = empty_cache(decoder, blocks, cache_dtype)
    logits = torch.empty(len(tokens), decoder.spec.vocab_size)
    for positions in torch.arange(len(tokens), dtype=torch.int32).split(STEP_TOKENS):
        first, count = int(positions[0]), len(positions)
        batch = Batch(
            token_ids=tokens[positions].int(),
            positions=positions,
            sequence_ids=torch.zeros_like(positions),
            query_starts=torch.tensor([0, count], dtype=torch.int32),
            block_table=torch.arange(blocks, dtype=torch.int32)[None],
            longest_query=count,
            runs=torch.tensor([[0, 0, 0, count, 0]], dtype=torch.int32),
        )
        decoder.forward(batch, cache)
        decoder.project(logits[first : first + count], decoder.hidden[:count])
    return logits


def perplexity(logits, tokens):
    return torch.nn.functional.cross_entropy(logits[:-1], tokens[1:]).exp().item()
