"""Paged attention by flash-attn 2, which splits keys by the batch's shape and so is never exact."""

import torch
from torch import Tensor
from torch.nn import functional

from warmkv.kernels.interface import PLAIN_SCORING, Batch, Heads, KVBlocks, Scoring


class FlashAttention:
    name = "flash-attn"

    def __init__(self) -> None:
        """`flash_probe.find_fault` says beforehand whether the library will do."""
        import flash_attn

        self._library = flash_attn

    def __call__(
        self,
        out: Tensor,
        qkv: Tensor,
        heads: Heads,
        kv: KVBlocks,
        batch: Batch,
        window: int | None,
        scoring: Scoring = PLAIN_SCORING,
    ) -> None:
        assert scoring.sinks is None
        queries = qkv.unflatten(1, (-1, heads.size))[:, : heads.query]
        # The mask is aligned at the bottom right: a sequence's last query sees all of its keys.
        shared = {
            "block_table": batch.block_table,
            "causal": True,
            "softmax_scale": scoring.scale,
            "softcap": scoring.soft_cap or 0.0,
            "window_size": (window - 1, 0) if window else (-1, -1),
        }
        if batch.longest_query == 1:
            attended = self._library.flash_attn_with_kvcache(
                *(queries[:, None], kv.keys, kv.values),
                cache_seqlens=batch.positions + 1,
                **shared,
            )
        else:
            lengths = batch.positions.index_select(0, batch.query_starts[1:] - 1) + 1
            attended = self._library.flash_attn_varlen_func(
                *(queries, kv.keys, kv.values),
                cu_seqlens_q=batch.query_starts,
                cu_seqlens_k=functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)),
                max_seqlen_q=batch.longest_query,
                max_seqlen_k=batch.block_table.shape[1] * kv.block_size,  # only a bound
                **shared,
            )
        out.view(attended.shape).copy_(attended)
