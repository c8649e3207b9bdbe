"""A pool whose indexed blocks have attachments, of which snapshots are made."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import islice

from warmkv.engine.kv.block import Block, Contents, Lease
from warmkv.engine.kv.block_pool import BlockPool
from warmkv.engine.kv.eviction import EvictionPolicy
from warmkv.engine.kv.hybrid.layout import HybridLayout
from warmkv.engine.kv.hybrid.lease import Attachment
from warmkv.engine.kv.prefixes import HOT_USES

Attached = dict[Block, Attachment]  # by the indexed block


class HybridPool(BlockPool):
    """A snapshot is the window's attachments before a boundary, and the state's there.

    Blocks are taken in this order: the free, attachments that are part of no snapshot, whatever
    the eviction policy chooses among indexed blocks and other attachments, and at last loans.
    An attachment also goes when its block does. Each of its blocks counts it as the one holder.
    """

    def __init__(self, num_blocks: int, eviction: EvictionPolicy, layout: HybridLayout) -> None:
        super().__init__(num_blocks, eviction)
        self.layout = layout
        self.windows: Attached = {}
        self.states: Attached = {}
        # By the hash of their last block, the least recently used first. All are whole.
        self.snapshots: dict[int, list[Attachment]] = {}
        self.spare = OrderedDict[Attachment, None]()
        self.loans: dict[Lease, array[int]] = {}  # blocks that a lease can do without
        self.ranked = 0  # attachments in `cached`
        self.idle_blocks = 0  # in those and in the spare ones
        self.lent_blocks = 0

    @property
    def num_cached(self) -> int:
        return len(self.cached) - self.ranked

    @property
    def available(self) -> int:
        return len(self.free) + self.num_cached + self.idle_blocks + self.lent_blocks

    def cached_blocks(self) -> Iterator[Block]:
        return (block for block in self.cached if not isinstance(block, Attachment))

    def resumable(self, matched: list[Block]) -> int:
        """The last boundary in `matched` that has all the parts of a snapshot."""
        layout, end = self.layout, len(matched)
        while end:
            if layout.state and matched[end - 1] not in self.states:
                end -= 1
                continue
            window = reversed(range(layout.window_start(end), end))
            if (
                gap := next((at for at in window if matched[at] not in self.windows), None)
            ) is None:
                break
            end = gap
        return end

    def parts(self, end: Block) -> list[Attachment] | None:
        """Of the snapshot after `end`, in the order in which their blocks travel."""
        found = [self.windows.get(it) for it in islice(end.lineage(), self.layout.window)][::-1]
        if self.layout.state:
            found.append(self.states.get(end))
        parts = [part for part in found if part]
        return parts if len(parts) == len(found) else None

    def keep(self, end: Block, reuse_class: int) -> bool:
        """Count the snapshot after `end` as just used, if all its parts are here."""
        if (parts := self.parts(end)) is None:
            return False
        assert end.contents
        self.snapshots.pop(end.contents.hash, None)
        self.snapshots[end.contents.hash] = parts
        for part in parts:
            self.pin(part)
            part.ends.add(end.contents.hash)
            part.reuse_class = max(part.reuse_class, reuse_class)
            self.unpin(part)
        return True

    def count_uses(self, end: int, uses: int) -> None:
        if parts := self.snapshots.get(end):
            parts[-1].uses += uses

    def demote(self, hashes: Iterable[int]) -> None:
        """Make spare the snapshots in a prefix, but for the shared ones and those at intervals."""
        for boundary, end in enumerate(hashes, start=1):
            parts = self.snapshots.get(end)
            if parts and parts[-1].uses < HOT_USES and boundary % self.layout.interval:
                for part in self.snapshots.pop(end):
                    self._leave(part, end)

    def attach(self, attached: Attached, block: Block, block_ids: array[int]) -> Attachment:
        """Trade written blocks for a hold on an attachment. Of two equal ones, the first stays."""
        assert block.contents
        if part := attached.get(block):
            self.give_back(block_ids)
            self.pin(part)
        else:
            contents = Contents(block.contents.hash, b"", block)
            part = attached[block] = Attachment(block_ids[0], 1, 0, contents, block_ids=block_ids)
        return part

    def detach(self, part: Attachment) -> None:
        """Free an attachment that nobody holds. The snapshots that it was part of end."""
        self.pin(part)
        self._free(part)

    def pin(self, part: Attachment) -> None:
        if part.holders == 0:
            self.idle_blocks -= len(part.block_ids)
            if part.ends:
                self.cached.remove(part)
                self.ranked -= 1
            else:
                del self.spare[part]
        part.holders += 1

    def unpin(self, part: Attachment) -> None:
        part.holders -= 1
        if part.holders == 0:
            self.idle_blocks += len(part.block_ids)
            if part.ends:
                self.cached.add(part)
                self.ranked += 1
            else:
                self.spare[part] = None

    def lend(self, lease: Lease, block_ids: array[int]) -> array[int]:
        """Let `lease` use blocks that were just taken, until the pool has no others."""
        self.loans[lease] = block_ids
        self.lent_blocks += len(block_ids)
        return block_ids

    def end_loan(self, lease: Lease) -> array[int]:
        """Its blocks, which are now the caller's. None are left of one that was recalled."""
        loan = self.loans.pop(lease, array("i"))
        self.lent_blocks -= len(loan)
        return loan

    def take_ids(self, blocks: int) -> array[int]:
        return array("i", [self.take().id for _ in range(blocks)])

    def give_back(self, block_ids: Iterable[int]) -> None:
        for block_id in block_ids:
            self.drop(self.blocks[block_id])

    def take(self) -> Block:
        if not self.free:
            if self.spare or self.cached:
                self._evict()
                self.evictions += len(self.free)
            else:
                self.give_back(self.end_loan(next(reversed(self.loans))))
        return super().take()

    def forget(self, block: Block) -> None:
        for attached in (self.windows, self.states):
            if part := attached.get(block):
                self.detach(part)
        super().forget(block)

    def _evict(self) -> None:
        if self.spare:
            self.detach(next(iter(self.spare)))
        elif isinstance(victim := self.cached.evict(), Attachment):
            self.ranked -= 1
            self.idle_blocks -= len(victim.block_ids)
            self._free(victim)
        else:
            self.forget(victim)
            self.free.append(victim)

    def _free(self, part: Attachment) -> None:
        assert part.contents
        block = part.contents.parent
        assert isinstance(block, Block)
        del (self.windows if self.windows.get(block) is part else self.states)[block]
        part.contents = None
        self.give_back(part.block_ids)
        for end in part.ends:
            for other in self.snapshots.pop(end):
                if other is not part:
                    self._leave(other, end)

    def _leave(self, part: Attachment, end: int) -> None:
        """What is left of a snapshot goes first, unless another needs it."""
        if len(part.ends) > 1:
            part.ends.remove(end)
        else:
            self.pin(part)
            part.ends.clear()
            self.unpin(part)
