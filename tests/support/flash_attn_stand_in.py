"""The two functions of flash-attn that we call, in plain torch, with its rules as assertions.

Signatures and rules were read in release 2.8.3: `flash_attn/flash_attn_interface.py`, and
`mha_varlen_fwd` and `mha_fwd_kvcache` in `csrc/flash_attn/flash_api.cpp`. Only the parameters
that we pass are accepted, by keyword where the real position differs.
"""

from itertools import pairwise

import torch

__version__ = "2.8.3"


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    *,
    cache_seqlens,
    block_table,
    causal=False,
    window_size=(-1, -1),
    softmax_scale=None,
    softcap=0.0,
):
    batch, _, _, _ = q.shape
    _check(q, k_cache, v_cache, block_table, batch)
    _check_lengths(cache_seqlens, batch)
    rows = zip(q, block_table, cache_seqlens, strict=True)
    return torch.stack(
        [
            _attend(*row, k_cache, v_cache, causal, window_size, softmax_scale, softcap)
            for row in rows
        ]
    )


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    *,
    block_table,
    causal=False,
    window_size=(-1, -1),
    softmax_scale=None,
    softcap=0.0,
):
    total, _, _ = q.shape
    _check(q, k, v, block_table, len(cu_seqlens_q) - 1)
    for offsets, longest in ((cu_seqlens_q, max_seqlen_q), (cu_seqlens_k, max_seqlen_k)):
        _check_lengths(offsets, len(block_table) + 1)
        assert type(longest) is int
        assert offsets[0] == 0
        assert offsets.diff().max() <= longest
    assert cu_seqlens_q[-1] == total
    queries = [q[start:stop] for start, stop in pairwise(cu_seqlens_q.tolist())]
    rows = zip(queries, block_table, cu_seqlens_k.diff(), strict=True)
    return torch.cat(
        [_attend(*row, k, v, causal, window_size, softmax_scale, softcap) for row in rows]
    )


def _check(q, k, v, block_table, batch):
    _, block_size, kv_heads, head_size = k.shape
    assert q.dtype == k.dtype == v.dtype
    assert q.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16"
    assert block_size % 256 == 0, "Paged KV cache block size must be divisible by 256"
    assert k.shape == v.shape
    assert q.shape[-1] == head_size <= 256
    assert head_size % 8 == 0
    assert q.shape[-2] % kv_heads == 0
    assert block_table.dtype == torch.int32
    assert block_table.shape[:-1] == (batch,)
    assert all(tensor.stride(-1) == 1 for tensor in (q, k, v, block_table))
    assert all(tensor.device == q.device for tensor in (k, v, block_table))


def _check_lengths(lengths, count):
    assert lengths.dtype == torch.int32
    assert lengths.shape == (count,)
    assert lengths.is_contiguous()


def _attend(q, blocks, length, k, v, causal, window_size, softmax_scale, softcap):
    """One sequence. It reads no value on the host, so a graph can capture it."""
    keys, values = (
        cache[blocks].flatten(0, 1).float()[:, :, None].expand(-1, -1, q.shape[1] // k.shape[2], -1)
        for cache in (k, v)
    )
    key = torch.arange(len(keys), device=q.device)
    aligned = torch.arange(len(q), device=q.device)[:, None] + length - len(q)  # bottom right
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = (key >= length) | ((key < aligned - left) & (left >= 0))
    hidden = hidden | ((key > aligned + right) & (right >= 0))
    scores = torch.einsum("qhd,khd->hqk", q.float(), keys.flatten(1, 2))
    scores *= softmax_scale or q.shape[-1] ** -0.5
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    # Its tiles of keys begin with the window's, and none crosses a multiple of 256.
    is_skipped = (key // 256 < (aligned[0] - left) // 256) & (left >= 0)
    values = values.flatten(1, 2).masked_fill(((key >= length) | is_skipped)[:, None, None], 0)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, values).to(q.dtype)
