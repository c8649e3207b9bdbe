"""Lays a step plan out as the tensors that kernels read."""

from collections.abc import Iterator

import numpy as np

from warmkv.engine.kv.hybrid.lease import HybridLease
from warmkv.engine.scheduler.sequence import Chunk
from warmkv.engine.worker.devices import Device
from warmkv.kernels.adapters import NO_SLOT, AdapterBatch, AdapterPool, fill_blocks, most_blocks
from warmkv.kernels.interface import AttentionPlanner, Batch, Indices, Run, Table


class AdapterInputs:
    """Says which of a step's tokens have which adapter."""

    def __init__(self, device: Device, pool: AdapterPool, max_tokens: int) -> None:
        self._device, self._pool = device, pool
        self._block_tokens = device.kernels.adapter_format.block_tokens
        self._arrays = (
            np.full(max_tokens, NO_SLOT, np.int32),
            np.full((self._most_blocks(max_tokens), 1 + self._block_tokens), NO_SLOT, np.int32),
        )
        self._slots, self._blocks = map(device.upload, self._arrays)

    def load(self, plan: list[Chunk], padding: int) -> None:
        held = (chunk.sequence.adapter_slot for chunk in plan)
        own = np.repeat(
            [*(slot.index if slot else NO_SLOT for slot in held), NO_SLOT],
            [*(chunk.stop - chunk.start for chunk in plan), padding],
        )
        (slots, blocks), tokens, count = self._arrays, len(own), self._most_blocks(len(own))
        slots[:tokens] = own
        fill_blocks(blocks[:count], slots[:tokens])
        self._device.refresh(self._slots, slots, (slice(tokens),))
        self._device.refresh(self._blocks, blocks, (slice(count),))

    def batch(self, tokens: int) -> AdapterBatch:
        blocks = self._blocks[: self._most_blocks(tokens)]
        return AdapterBatch(self._pool, self._slots[:tokens], blocks)

    def _most_blocks(self, tokens: int) -> int:
        return most_blocks(tokens, len(self._pool.weights), self._block_tokens)


class RunInputs:
    """Says which of a step's tokens advance which recurrent state."""

    def __init__(self, device: Device, max_runs: int) -> None:
        self._device = device
        self._array = np.zeros((max_runs, len(Run)), np.int32)
        self.runs = device.upload(self._array)

    def load(self, plan: list[Chunk], tokens: int) -> None:
        """A recorded step may read a row for each of its `tokens`."""
        runs: list[list[int]] = []
        first = 0
        for chunk in plan:
            lease, length = chunk.lease, chunk.stop - chunk.start
            assert isinstance(lease, HybridLease)
            assert lease.slot is not None
            if chunk.draft:
                runs[-1][Run.DRAFTS] += 1
            else:
                runs.append([lease.slot, first, lease.replayed, length, 0])
            first += length
        self._array[:tokens] = 0
        self._array[: len(runs)] = runs or 0
        self._device.refresh(self.runs, self._array, (slice(tokens),))


class PlanInputs:
    """Says how a step's attention is divided, on a device that plans it."""

    def __init__(self, device: Device, planner: AttentionPlanner, max_tokens: int) -> None:
        self._device, self._planner = device, planner
        self._array = np.zeros(planner.plan_length(max_tokens), np.int32)
        self.plan = device.upload(self._array)

    def load(self, positions: Indices, query_starts: Indices, block_table: Indices) -> None:
        tasks = self._planner.plan(positions, query_starts, block_table)
        self._array[: len(tasks)] = tasks
        self._device.refresh(self.plan, self._array, (slice(len(tasks)),))


class StepInputs:
    """Buffers made once, so that a recorded step finds each new plan at the same addresses."""

    def __init__(
        self,
        device: Device,
        planners: list[AttentionPlanner | None],
        *,
        max_tokens: int,
        max_sequences: int,
        max_blocks: int,
        spare_blocks: list[int],
        max_runs: int = 0,
        adapters: AdapterPool | None = None,
    ) -> None:
        """`planners` are for the first table and any window tables, which all share one plan."""
        self._device = device
        self._plans = [it and PlanInputs(device, it, max_tokens) for it in planners]
        self._runs = RunInputs(device, max_runs) if max_runs else None
        self._spare_blocks = spare_blocks  # one for each table
        self._adapters = AdapterInputs(device, adapters, max_tokens) if adapters else None
        self._arrays = (
            np.zeros((3, max_tokens), np.int32),  # token ids, positions, sequence ids
            np.zeros(max_sequences + 1, np.int32),
            np.zeros((len(spare_blocks), max_sequences, max_blocks), np.int32),
        )
        self._per_token, self._query_starts, self._block_tables = map(device.upload, self._arrays)
        self.token_ids = self._per_token[0]

    def is_adapted(self, plan: list[Chunk]) -> bool:
        """A draft model has no adapters, and guesses for every sequence as it is."""
        return self._adapters is not None and any(it.sequence.adapter_slot for it in plan)

    def load(self, plan: list[Chunk], padding: int = 0) -> None:
        """Add `padding` sequences of one token, whose KV goes to the spare blocks.

        A token that is still being sampled is left as 0.
        """
        per_token, query_starts, block_tables = self._arrays
        block_table = block_tables[0]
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
            block_tables[:, row, 0] = self._spare_blocks
        if len(block_tables) > 1:
            self._load_windows(plan, sequences)
        per_token[:, : len(positions)] = token_ids, positions, sequence_ids

        self._device.refresh(self._per_token, per_token, (slice(3), slice(len(positions))))
        self._device.refresh(self._query_starts, query_starts, (slice(sequences + 1),))
        used = slice(1), slice(sequences), slice(blocks)
        self._device.refresh(self._block_tables, block_tables, used)
        for number, attention in enumerate(self._plans):
            if attention:
                rows = per_token[1, : len(positions)], query_starts[: sequences + 1]
                attention.load(*rows, block_tables[number])
        if self._runs:
            self._runs.load(plan, len(positions))
        if self._adapters and (not plan or self.is_adapted(plan)):
            self._adapters.load(plan, padding)

    def batch(
        self, tokens: int, sequences: int, longest_query: int, is_adapted: bool = False
    ) -> Batch:
        """Views of the buffers. They show whatever plan is loaded when a kernel reads them."""
        token_ids, positions, sequence_ids = self._per_token[:, :tokens]
        first, *others = self._tables(sequences)
        return Batch(
            token_ids=token_ids,
            positions=positions,
            sequence_ids=sequence_ids,
            query_starts=self._query_starts[: sequences + 1],
            block_table=first.block_table,
            longest_query=longest_query,
            attention_plan=first.attention_plan,
            adapters=self._adapters.batch(tokens) if self._adapters and is_adapted else None,
            other_tables=tuple(others),
            runs=self._runs.runs[:sequences] if self._runs else None,
        )

    def _tables(self, sequences: int) -> Iterator[Table]:
        for number, block_table in enumerate(self._block_tables[:, :sequences]):
            attention = self._plans[min(number, 1)]
            yield Table(block_table, attention.plan if attention else None)

    def _load_windows(self, plan: list[Chunk], sequences: int) -> None:
        """Only a few entries of a long sequence's row are in its window, and only they are sent."""
        tables = self._arrays[2][1:]
        count, _, width = tables.shape
        entries = [np.arange(len(plan), sequences, dtype=np.int64) * width]  # the padding's
        for row, chunk in enumerate(plan):
            lease = chunk.lease
            assert isinstance(lease, HybridLease)
            held = np.array(lease.window_ids).reshape(-1, count)
            tables[:, row, lease.window_start : lease.window_stop] = held.T
            entries.append(np.arange(lease.window_start, lease.window_stop) + row * width)
        tensor, array = self._block_tables[1:].view(count, -1), tables.reshape(count, -1)
        self._device.refresh_columns(tensor, array, np.concatenate(entries))
