"""Moves the sliding window of a lease, which holds one block of each table for each position."""

from warmkv.engine.kv.hybrid.lease import HybridLease
from warmkv.engine.kv.hybrid.pool import HybridPool


def share(pool: HybridPool, lease: HybridLease) -> None:
    """Attach the positions that have been committed to their indexed blocks."""
    tables = pool.layout.window_tables
    while tables and (position := lease.window_start + len(lease.windows)) < lease.shared:
        own = slice(len(lease.windows) * tables, (len(lease.windows) + 1) * tables)
        block = pool.blocks[lease.block_ids[position]]
        lease.windows.append(part := pool.attach(pool.windows, block, lease.window_ids[own]))
        lease.window_ids[own] = part.block_ids


def extend(pool: HybridPool, lease: HybridLease, stop: int, keep_available: int = 0) -> None:
    """As far towards `stop` as there is room."""
    if not (tables := pool.layout.window_tables):
        lease.window_stop = len(lease.block_ids)
        return
    wanted = min(stop, len(lease.block_ids)) - lease.window_stop
    if (more := min(wanted, (pool.available - keep_available) // tables)) > 0:
        lease.window_ids += pool.take_ids(more * tables)
        lease.window_stop += more


def slide(pool: HybridPool, lease: HybridLease, start: int) -> None:
    """Let go of the positions before `start`."""
    tables, passed = pool.layout.window_tables, start - lease.window_start
    shared = min(passed, len(lease.windows))
    for _ in range(shared):
        pool.unpin(lease.windows.popleft())
    pool.give_back(lease.window_ids[shared * tables : passed * tables])
    del lease.window_ids[: passed * tables]
    lease.window_start = start


def cut(pool: HybridPool, lease: HybridLease, stop: int) -> None:
    """Let go of the positions from `stop` on, which are unwritten."""
    lease.window_stop = min(lease.window_stop, stop)
    kept = (lease.window_stop - lease.window_start) * pool.layout.window_tables
    pool.give_back(lease.window_ids[kept:])
    del lease.window_ids[kept:]
