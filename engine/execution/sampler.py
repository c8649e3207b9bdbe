"""From logits to tokens and logprobs. A row's result never depends on the other rows."""

import math
import struct

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from warmkv.engine.core.request import TokenLogprobs
from warmkv.engine.core.sampling_params import MAX_LOGPROBS
from warmkv.engine.core.sequence import Chunk, ChunkResult
from warmkv.engine.execution.logit_rules import apply_rules
from warmkv.kernels.interface import Kernels

NOT_FINITE = "The model produced no usable logits for this request."
GREEDY_BELOW_TEMPERATURE = 1e-5


def uniform(seed: int, choice: int, position: int) -> float:
    """The random number for one token. There is no generator, and so no state to lose."""
    bits = xxh3_64_intdigest(struct.pack("<QQQ", seed % 2**64, choice, position))
    return (bits >> 40) / 2**24  # 24 bits are exact in float32, and so stay under 1


def sample(kernels: Kernels, logits: Tensor, chunks: list[Chunk]) -> list[ChunkResult]:
    """Draw each chunk's next token from its row of `logits`, which this overwrites."""
    wanted = [chunk.sequence.request.params.logprobs for chunk in chunks]
    reported = [row for row, alternatives in enumerate(wanted) if alternatives is not None]
    raw_logits = logits[reported] if reported else logits
    results = [ChunkResult() for _ in chunks]
    for row, chunk in enumerate(chunks):
        try:
            apply_rules(logits, row, chunk)
        except ValueError as error:
            results[row].error = str(error)

    tokens = torch.empty(len(chunks), dtype=torch.int32, device=logits.device)
    controls = torch.tensor([_controls(chunk) for chunk in chunks], dtype=torch.float32)
    kernels.sample(tokens, logits, controls.to(logits.device))
    for result, token in zip(results, tokens.tolist(), strict=True):
        if token < logits.shape[1]:
            result.token = token
        else:
            result.error = result.error or NOT_FINITE
    if reported:
        chosen = tokens[reported].clamp(max=logits.shape[1] - 1)
        counts = [wanted[row] or 0 for row in reported]
        for row, entry in zip(reported, score(kernels, raw_logits, chosen, counts), strict=True):
            results[row].logprobs = entry
            if not math.isfinite(entry.logprob):
                results[row].error = NOT_FINITE
    return results


def score(
    kernels: Kernels, logits: Tensor, tokens: Tensor, alternatives: list[int]
) -> list[TokenLogprobs]:
    """The logprob of each row's token, and of as many of its likeliest as the row asks for."""
    normalizers = logits.new_empty(len(logits), 1)
    kernels.log_sum_exp(normalizers.view(-1), logits)
    own = (logits.gather(1, tokens.long()[:, None]) - normalizers).view(-1)
    # Always the same k, because the order in which `topk` lists ties may depend on it.
    top = logits.topk(min(MAX_LOGPROBS, logits.shape[1]) if any(alternatives) else 0)
    rows = zip(
        own.tolist(),
        top.indices.tolist(),
        (top.values - normalizers).tolist(),
        alternatives,
        strict=True,
    )
    return [
        TokenLogprobs(logprob, tuple(zip(ids[:count], values, strict=False)))
        for logprob, ids, values, count in rows
    ]


def _controls(chunk: Chunk) -> tuple[float, ...]:
    """In the order of `Control`."""
    request = chunk.sequence.request
    params = request.params
    if params.temperature < GREEDY_BELOW_TEMPERATURE:
        return 0, 0, 1, 0, 0
    draw = uniform(request.seed, request.choice, chunk.stop)
    return params.temperature, max(params.top_k, 0), params.top_p, params.min_p, draw
