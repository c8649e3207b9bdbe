"""Lays a step plan out as the tensors that kernels read."""

import numpy as np
import torch

from warmkv.engine.core.sequence import Chunk
from warmkv.kernels.interface import Batch


class StepInputs:
    """Buffers made once, so that a recorded step finds each new plan at the same addresses."""

    def __init__(self, max_tokens: int, max_sequences: int, max_pages: int) -> None:
        self._per_token = np.zeros((3, max_tokens), np.int32)
        self._query_starts = np.zeros(max_sequences + 1, np.int32)
        self._page_table = np.zeros((max_sequences, max_pages), np.int32)

    def load(self, plan: list[Chunk]) -> Batch:
        token_ids: list[int] = []
        positions: list[int] = []
        sequence_ids: list[int] = []
        for row, chunk in enumerate(plan):
            token_ids += chunk.sequence.tokens[chunk.start : chunk.stop]
            positions += range(chunk.start, chunk.stop)
            sequence_ids += [row] * (chunk.stop - chunk.start)
            self._query_starts[row + 1] = len(positions)
            self._page_table[row, : len(chunk.lease.block_ids)] = chunk.lease.block_ids
        per_token = self._per_token[:, : len(positions)]
        per_token[:] = token_ids, positions, sequence_ids
        return Batch(
            token_ids=torch.from_numpy(per_token[0]),
            positions=torch.from_numpy(per_token[1]),
            sequence_ids=torch.from_numpy(per_token[2]),
            query_starts=torch.from_numpy(self._query_starts[: len(plan) + 1]),
            page_table=torch.from_numpy(self._page_table[: len(plan)]),
            longest_query=max(chunk.stop - chunk.start for chunk in plan),
        )
