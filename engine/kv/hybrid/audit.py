"""Recomputes a hybrid pool's attachments, snapshots, loans and slots, and compares."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterable

from warmkv.engine.errors import AuditError
from warmkv.engine.kv.audit import audit_pool
from warmkv.engine.kv.block import Block, Lease
from warmkv.engine.kv.hybrid.lease import Attachment, HybridLease
from warmkv.engine.kv.hybrid.pool import HybridPool


def audit_hybrid_pool(
    pool: HybridPool,
    running: Iterable[Lease],
    transfers: Iterable[Lease],
    slots: range,
    free_slots: list[int],
    window: range | None,
) -> None:
    """With a `window` of block ids, single attachments are checked only if they begin there."""
    leases = [lease for lease in running if isinstance(lease, HybridLease)]
    parts = [*pool.windows.values(), *pool.states.values()]
    private = [it.window_ids[len(it.windows) * pool.layout.window_tables :] for it in leases]
    others = [*private, *pool.loans.values(), *(part.block_ids for part in parts)]
    audit_pool(pool, [*leases, *transfers], window, others)

    if sorted([*free_slots, *(it.slot for it in leases if it.slot is not None)]) != list(slots):
        raise AuditError("a state slot is lost, or has two holders")
    _check_totals(pool, leases, parts)
    holders = Counter(part for lease in leases for part in lease.windows)
    for attached, size in (
        (pool.windows, pool.layout.window_tables),
        (pool.states, pool.layout.state),
    ):
        for block, part in attached.items():
            if window is None or part.id in window:
                _check_attachment(pool, block, part, holders[part], size)
    for end, kept in pool.snapshots.items():
        if window is None or kept[0].id in window:
            _check_snapshot(pool, end, kept)
    for lease in leases:
        _check_window(pool, lease, in_full=window is None)


def _check_totals(pool: HybridPool, leases: list[HybridLease], parts: list[Attachment]) -> None:
    idle = [part for part in parts if not part.holders]
    idle_blocks = sum(len(part.block_ids) for part in idle)
    if len(idle) != pool.ranked + len(pool.spare) or idle_blocks != pool.idle_blocks:
        raise AuditError("the pool miscounts its evictable attachments")
    if pool.loans.keys() - leases:
        raise AuditError("a loan has outlived its lease")
    if sum(map(len, pool.loans.values())) != pool.lent_blocks:
        raise AuditError("the pool miscounts its loans")


def _check_attachment(
    pool: HybridPool, block: Block, part: Attachment, holders: int, size: int
) -> None:
    name = f"the attachment of block {block.id}"
    if not (block.contents and part.contents == (block.contents.hash, b"", block)):
        raise AuditError(f"{name} has outlived it")
    if part.holders != holders:
        raise AuditError(f"{name} counts {part.holders} holders, but has {holders}")
    if len(part.block_ids) != size:
        raise AuditError(f"{name} has {len(part.block_ids)} blocks, not {size}")
    queued = (part in pool.cached, part in pool.spare)
    if queued != (not holders and bool(part.ends), not holders and not part.ends):
        raise AuditError(f"the eviction order is wrong about {name}")
    if not part.ends <= pool.snapshots.keys():
        raise AuditError(f"{name} is kept for a snapshot that has gone")


def _check_snapshot(pool: HybridPool, end: int, kept: list[Attachment]) -> None:
    is_whole = end in pool.index and pool.parts(pool.index[end]) == kept
    if not (is_whole and all(end in part.ends for part in kept)):
        raise AuditError("a snapshot is listed, but lacks a part")


def _check_window(pool: HybridPool, lease: HybridLease, *, in_full: bool) -> None:
    layout, start, stop = pool.layout, lease.window_start, lease.window_stop
    if start != layout.window_start(lease.written):
        raise AuditError("a lease holds blocks behind its window, or lacks some in it")
    is_in_place = lease.written <= stop <= len(lease.block_ids)
    if not is_in_place or len(lease.window_ids) != (stop - start) * layout.window_tables:
        raise AuditError("a lease's window does not match its blocks")
    if in_full and layout.window_tables:
        shared = [pool.windows.get(pool.blocks[it]) for it in lease.block_ids[start : lease.shared]]
        block_ids = array("i", b"".join(part.block_ids for part in lease.windows))
        if shared != list(lease.windows) or block_ids != lease.window_ids[: len(block_ids)]:
            raise AuditError("a lease's window does not hold what it takes it to")
