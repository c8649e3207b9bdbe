"""What a running sequence of a hybrid model holds, beside its blocks of full attention."""

from __future__ import annotations

from array import array
from collections import deque
from dataclasses import dataclass, field

from warmkv.engine.kv.block import Block, Lease


@dataclass(slots=True, eq=False, kw_only=True)
class Attachment(Block):
    """Blocks that are cached, held and evicted together, and that depend on an indexed block.

    They have the window tables' KV of its tokens, or the recurrent state at its end. It is the
    parent in `contents`, which is None once they have been evicted.
    """

    block_ids: array[int]
    ends: set[int] = field(default_factory=set)  # the snapshots that it is part of, by their hashes
    uses: int = 0  # of the snapshot whose last part it is


@dataclass(slots=True, eq=False, kw_only=True)
class HybridLease(Lease):
    """Its positions and boundaries count blocks."""

    # The window tables' blocks from `window_start` to `window_stop`, position after position.
    window_ids: array[int] = field(default_factory=lambda: array("i"))
    window_start: int = 0
    window_stop: int = 0
    windows: deque[Attachment] = field(default_factory=deque)  # of its shared positions there

    slot: int | None = None  # of its recurrent state
    advanced: int = 0  # the tokens that this state covers, once all planned steps have run
    replayed: int = 0  # accepted draft tokens that its latest chunk first adds to the state
    saved_at: int = 0  # where the state was last saved, or would have been with room for that

    written: int = 0  # the last boundary whose KV is written
    matched: int = 0  # how far the index had its KV at admission, with a snapshot or without
    stored: int = 0  # the same for the store, if that is further
    points: list[int] = field(default_factory=list)  # where it has yet to leave a snapshot, rising
    kept: list[int] = field(default_factory=list)  # where it has left or found one

    @property
    def writable(self) -> int:
        return self.window_stop
