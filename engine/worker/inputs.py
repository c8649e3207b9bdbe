"""Lays a step plan out as the tensors that kernels read."""

import numpy as np

from warmkv.engine.scheduler.sequence import Chunk
from warmkv.engine.worker.devices import Device
from warmkv.kernels.interface import AttentionPlanner, Batch


class StepInputs:
    """Buffers made once, so that a recorded step finds each new plan at the same addresses."""

    def __init__(
        self,
        device: Device,
        planner: AttentionPlanner | None,
        *,
        max_tokens: int,
        max_sequences: int,
        max_blocks: int,
        spare_block: int,
    ) -> None:
        self._device = device
        self._planner = planner
        self._spare_block = spare_block
        self._arrays = (
            np.zeros((3, max_tokens), np.int32),  # token ids, positions, sequence ids
            np.zeros(max_sequences + 1, np.int32),
            np.zeros((max_sequences, max_blocks), np.int32),
            np.zeros(planner.plan_length(max_tokens) if planner else 0, np.int32),
        )
        self._per_token, self._query_starts, self._block_table, self._attention_plan = map(
            device.upload, self._arrays
        )
        self.token_ids = self._per_token[0]

    def load(self, plan: list[Chunk], padding: int = 0) -> None:
        """Add `padding` sequences of one token, whose KV goes to the spare block.

        A token that is still being sampled is left as 0.
        """
        per_token, query_starts, block_table, attention_plan = self._arrays
        sequences = len(plan) + padding
        token_ids: list[int] = []
        positions: list[int] = []
        sequence_ids: list[int] = []
        blocks = 1
        for row, chunk in enumerate(plan):
            token_ids += chunk.tokens or (0,)
            positions += range(chunk.start, chunk.stop)
            sequence_ids += [row] * (chunk.stop - chunk.start)
            query_starts[row + 1] = len(positions)
            block_ids = chunk.lease.block_ids
            block_table[row, : len(block_ids)] = block_ids
            blocks = max(blocks, len(block_ids))
        for row in range(len(plan), sequences):
            token_ids.append(0)
            positions.append(0)
            sequence_ids.append(row)
            query_starts[row + 1] = len(positions)
            block_table[row, 0] = self._spare_block
        per_token[:, : len(positions)] = token_ids, positions, sequence_ids

        self._device.refresh(self._per_token, per_token, (slice(3), slice(len(positions))))
        self._device.refresh(self._query_starts, query_starts, (slice(sequences + 1),))
        self._device.refresh(self._block_table, block_table, (slice(sequences), slice(blocks)))
        if self._planner:
            layout = per_token[1, : len(positions)], query_starts[: sequences + 1], block_table
            tasks = self._planner.plan(*layout)
            attention_plan[: len(tasks)] = tasks
            self._device.refresh(self._attention_plan, attention_plan, (slice(len(tasks)),))

    def batch(self, tokens: int, sequences: int, longest_query: int) -> Batch:
        """Views of the buffers. They show whatever plan is loaded when a kernel reads them."""
        token_ids, positions, sequence_ids = self._per_token[:, :tokens]
        return Batch(
            token_ids=token_ids,
            positions=positions,
            sequence_ids=sequence_ids,
            query_starts=self._query_starts[: sequences + 1],
            block_table=self._block_table[:sequences],
            longest_query=longest_query,
            attention_plan=self._attention_plan if self._planner else None,
        )
