"""Recomputes what the pool should look like from its live holders, and compares."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from warmkv.engine.errors import AuditError
from warmkv.engine.kv.block import Block, Lease
from warmkv.engine.kv.block_pool import BlockPool


def audit_pool(
    pool: BlockPool, leases: list[Lease], window: range | None, others: Iterable[array[int]] = ()
) -> None:
    """With a `window` of block ids, the totals are checked in full but single blocks only there,
    and each against one of its holders. That keeps the pause short in a large pool.

    `others` are blocks that are held once, but by no lease.
    """
    held = _joined([*(lease.block_ids for lease in leases), *others])
    holders = np.bincount(held, minlength=len(pool.blocks))
    free = set(pool.free)
    _check_totals(pool, leases, int(np.count_nonzero(holders)), len(free))
    part = slice(None) if window is None else slice(window.start, window.stop)
    for block, count in zip(pool.blocks[part], holders[part].tolist(), strict=True):
        _check_block(pool, block, count, block in free)
    if window is None:
        for lease in leases:
            for position in range(len(lease.block_ids)):
                _check_hold(pool, lease, position)
        _check_tree(pool)
    else:
        for lease, position in _one_hold_each(pool, leases, part):
            _check_hold(pool, lease, position)


def _joined(block_ids: Iterable[array[int]]) -> NDArray[np.intc]:
    return np.frombuffer(b"".join(block_ids), np.intc)


def _one_hold_each(
    pool: BlockPool, leases: list[Lease], part: slice
) -> Iterator[tuple[Lease, int]]:
    """For each held block in `part` of the pool, a lease on it and its position there."""
    held = _joined(lease.block_ids for lease in leases)
    places = np.full(len(pool.blocks), -1)  # by block, a place in `held`
    places[held] = np.arange(len(held))
    starts = list(accumulate((len(lease.block_ids) for lease in leases), initial=0))
    for place in places[part].tolist():
        if place >= 0:
            index = bisect_right(starts, place) - 1
            yield leases[index], place - starts[index]


def _check_totals(pool: BlockPool, leases: list[Lease], in_use: int, free: int) -> None:
    cached = pool.num_cached
    if free != len(pool.free) or free + cached + in_use != len(pool.blocks):
        raise AuditError(
            f"{len(pool.free)} free, {cached} cached and {in_use} held blocks "
            f"do not make a pool of {len(pool.blocks)}"
        )
    shared = _joined(lease.block_ids[: lease.shared] for lease in leases)
    indexed = cached + np.count_nonzero(np.bincount(shared))
    if len(pool.index) != indexed:
        raise AuditError(f"the index has {len(pool.index)} blocks, not {indexed}")


def _check_block(pool: BlockPool, block: Block, holders: int, is_free: bool) -> None:
    contents = block.contents
    if block.holders != holders:
        raise AuditError(f"block {block.id} counts {block.holders} holders, but has {holders}")
    if is_free != (not holders and contents is None):
        raise AuditError(f"the free list is wrong about block {block.id}")
    if (block in pool.cached) != (not holders and contents is not None):
        raise AuditError(f"the eviction order is wrong about block {block.id}")
    if contents is None:
        if holders > 1:
            raise AuditError(f"block {block.id} is writable, but has {holders} holders")
    elif pool.index.get(contents.hash) is not block:
        raise AuditError(f"block {block.id} is missing from the index")
    elif isinstance(contents.parent, Block) and contents.parent.contents is None:
        raise AuditError(f"block {block.id} has outlived its parent")


def _check_hold(pool: BlockPool, lease: Lease, position: int) -> None:
    chain, block_ids, expected = lease.chain, lease.block_ids, None
    if position < lease.shared:
        parent = pool.blocks[block_ids[position - 1]] if position else chain.namespace
        expected = (chain.hashes[position], chain.block_bytes(position), parent)
    if pool.blocks[block_ids[position]].contents != expected:
        raise AuditError(f"block {block_ids[position]} does not hold what its holder takes it to")


def _check_tree(pool: BlockPool) -> None:
    children = [0] * len(pool.blocks)
    for block in pool.index.values():
        if block.contents and isinstance(parent := block.contents.parent, Block):
            children[parent.id] += 1
    if children != [block.children for block in pool.blocks]:
        raise AuditError("a block miscounts its children")
    for block in pool.cached_blocks():
        if children[block.id]:
            raise AuditError(f"block {block.id} would be evicted before its children")
        if block.contents and isinstance(parent := block.contents.parent, Block):
            children[parent.id] -= 1
