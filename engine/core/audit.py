"""Recomputes what the pool should look like from its live holders, and compares."""

from collections import Counter
from itertools import chain

from warmkv.engine.core.block_pool import Block, BlockPool, Lease
from warmkv.engine.core.engine import Engine, Step
from warmkv.engine.core.scheduler import Scheduler


class AuditError(Exception):
    """The engine has broken one of its own invariants, and cannot be trusted any more."""


def audit(engine: Engine, window: range | None = None) -> None:
    """Check an engine between steps.

    With a `window` of block ids, the totals are checked in full but single blocks only there. That
    keeps the pause short in a large pool.
    """
    scheduler, pool = engine.scheduler, engine.scheduler.pool
    leases = [*scheduler.running.values(), *engine.transfers]
    holders = Counter(chain.from_iterable(lease.block_ids for lease in leases))
    free = {block.id for block in pool.free}
    if window is None:
        window = range(len(pool.blocks))
        _check_tree(pool)
    _check_sequences(scheduler)
    _check_totals(pool, leases, holders, free)
    for block in pool.blocks[window.start : window.stop]:
        _check_block(pool, block, holders.get(block.id, 0), block.id in free)
    for lease in leases:
        _check_lease(pool, lease, window)


def audit_progress(engine: Engine, step: Step) -> None:
    """Check that a step with requests to serve did something.

    The one excuse is a request that needs blocks which a transfer holds.
    """
    scheduler, pool = engine.scheduler, engine.scheduler.pool
    if step.plan or step.updates or not scheduler.sequences:
        return
    room = pool.available * pool.block_size
    lacks_room = any(len(sequence.tokens) > room for sequence in scheduler.waiting)
    if scheduler.running or not (engine.transfers and lacks_room):
        raise AuditError(f"{len(scheduler.sequences)} requests wait, but none is scheduled")


def _check_sequences(scheduler: Scheduler) -> None:
    queued, running = len(scheduler.waiting), len(scheduler.running)
    if queued + running != len(scheduler.sequences) or running > scheduler.max_sequences:
        raise AuditError(f"of {len(scheduler.sequences)} requests {queued} wait and {running} run")
    block_size = scheduler.pool.block_size
    for sequence, lease in scheduler.running.items():
        name = sequence.request.id
        if sequence.lease is not lease or scheduler.sequences.get(name) is not sequence:
            raise AuditError(f"request {name} runs on a lease that is not its own")
        if sequence.computed < lease.shared * block_size:
            raise AuditError(f"request {name} would write to a shared block")
        if not sequence.computed <= sequence.planned <= len(lease.block_ids) * block_size:
            raise AuditError(f"request {name} would write outside its blocks")


def _check_totals(
    pool: BlockPool, leases: list[Lease], holders: Counter[int], free: set[int]
) -> None:
    cached, in_use = len(pool.cached), len(holders)
    if len(free) != len(pool.free) or len(free) + cached + in_use != len(pool.blocks):
        raise AuditError(
            f"{len(pool.free)} free, {cached} cached and {in_use} held blocks "
            f"do not make a pool of {len(pool.blocks)}"
        )
    shared = set(chain.from_iterable(lease.block_ids[: lease.shared] for lease in leases))
    if len(pool.index) != cached + len(shared):
        raise AuditError(f"the index has {len(pool.index)} blocks, not {cached + len(shared)}")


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


def _check_lease(pool: BlockPool, lease: Lease, window: range) -> None:
    tokens, block_ids = lease.chain, lease.block_ids
    first, stop = window.start, window.stop
    for position, block_id in enumerate(block_ids):
        if not first <= block_id < stop:
            continue
        expected = None
        if position < lease.shared:
            parent = pool.blocks[block_ids[position - 1]] if position else tokens.salt
            expected = (tokens.hashes[position], tokens.block_bytes(position), parent)
        if pool.blocks[block_id].contents != expected:
            raise AuditError(f"block {block_id} does not hold what its holder takes it to")


def _check_tree(pool: BlockPool) -> None:
    children = [0] * len(pool.blocks)
    for block in pool.index.values():
        if block.contents and isinstance(parent := block.contents.parent, Block):
            children[parent.id] += 1
    if children != [block.children for block in pool.blocks]:
        raise AuditError("a block miscounts its children")
    for block in pool.cached:
        if children[block.id]:
            raise AuditError(f"block {block.id} would be evicted before its children")
        if block.contents and isinstance(parent := block.contents.parent, Block):
            children[parent.id] -= 1
