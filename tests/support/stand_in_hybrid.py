"""The stand-in model with a sliding window and a recurrent state.

Its answers are the plain stand-in's exactly if every step finds the right window and state.
"""

from array import array
from typing import NamedTuple

from tests.support.stand_in import GARBAGE, MODULUS, Row, StandInRunner, extend_kv, true_kv
from warmkv.engine.kv.hybrid.chain import SnapshotChain


def window_kv(kv, table):
    return array("Q", [(it + 1 + table) % MODULUS for it in kv])


def spread(state, length):
    """A state that fills `length` numbers, no two of which may change places."""
    return array("Q", [(state + 7 * index) % MODULUS for index in range(length)])


def true_blocks(chain, layout):
    """What the whole blocks of `chain` hold, with its snapshot if it has one."""
    size = chain.block_size
    boundary = chain.boundary if isinstance(chain, SnapshotChain) else len(chain.hashes)
    blocks = kv = true_kv(chain.tokens[: boundary * size], chain.namespace)
    if isinstance(chain, SnapshotChain):
        for start in range(layout.window_start(boundary) * size, len(kv), size):
            for table in range(layout.window_tables):
                blocks = blocks + window_kv(kv[start : start + size], table)
        blocks = blocks + spread(kv[-1], layout.state * size)
    return blocks


class Held(NamedTuple):
    tables: list  # of the windows, with None where a lease has no block
    slot: int | None
    replayed: int


class StandInHybridRunner(StandInRunner):
    """It is also its cache's `StateCopier`."""

    def __init__(self, blocks, block_size, vocab_size, overlaps, layout, slots):
        super().__init__(blocks, block_size, vocab_size, overlaps)
        self.layout, self.count = layout, slots
        self._length = layout.state * block_size
        self._states = [array("Q", [GARBAGE] * self._length) for _ in range(slots)]
        self._logs = [[] for _ in range(slots)]  # the latest draft's tokens

    def save(self, slot, block_ids):
        self.run_launched()
        self.write(block_ids, self._states[slot], 0)

    def restore(self, slot, block_ids):
        self.run_launched()
        self._states[slot] = self.read(block_ids)

    def _read(self, chunk):
        lease, count = chunk.lease, self.layout.window_tables
        tables = [
            [None] * lease.window_start + [*lease.window_ids[it::count]] for it in range(count)
        ]
        return super()._read(chunk)._replace(held=Held(tables, lease.slot, lease.replayed))

    def _carried(self, row: Row, kv, tokens):
        state = super()._carried(row, kv, tokens)
        if self.layout.state:
            state = self._recur(row, state, tokens)
        size = self.block_size
        # The longest window that takes so many blocks.
        start = max(row.start - self.layout.window * size, 0)
        for number, table in enumerate(row.held.tables):
            seen = self.read(table[start // size : -(-row.start // size)])
            state += seen[start % size :][: row.start - start] != window_kv(kv[start:], number)
        return state

    def _recur(self, row, first_state, tokens):
        """The state before the row. Only certain tokens advance the slot's."""
        slot, log = row.held.slot, self._logs[row.held.slot]
        state = self._states[slot][0]
        state += self._states[slot] != spread(state, self._length)
        if row.is_draft:
            state = extend_kv([state], state, log)[-1]
            log += tokens
            return state
        state = state if row.start else first_state
        assert row.held.replayed <= len(log), "it replays tokens that were never drafted"
        state = extend_kv([state], state, log[: row.held.replayed])[-1]
        self._states[slot] = spread(extend_kv([], state, tokens)[-1], self._length)
        log.clear()
        return state

    def _store(self, row, kv):
        super()._store(row, kv)
        for number, table in enumerate(row.held.tables):
            self.write(table, kv[: row.start] + window_kv(kv[row.start :], number), row.start)

    def _spoil(self, row, kv):
        super()._spoil(row, kv)
        if self.layout.state and not row.is_draft:
            self._states[row.held.slot] = array("Q", [GARBAGE] * self._length)
