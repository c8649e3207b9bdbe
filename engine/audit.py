"""Checks an engine between steps: its sequences, its cache, and that it makes progress."""

from warmkv.engine.engine import Engine, Step
from warmkv.engine.errors import AuditError


def audit(engine: Engine, window: range | None = None) -> None:
    """With a `window` of block ids, single blocks are checked only there."""
    scheduler = engine.scheduler
    queued, running = len(scheduler.waiting), len(scheduler.running)
    if queued + running != len(scheduler.sequences) or running > scheduler.max_sequences:
        raise AuditError(f"of {len(scheduler.sequences)} requests {queued} wait and {running} run")
    block_size = engine.kv.block_size
    for sequence, lease in scheduler.running.items():
        name = sequence.request.id
        if sequence.lease is not lease or scheduler.sequences.get(name) is not sequence:
            raise AuditError(f"request {name} runs on a lease that is not its own")
        if sequence.computed < lease.shared * block_size:
            raise AuditError(f"request {name} would write to a shared block")
        if not sequence.computed <= sequence.planned <= lease.writable * block_size:
            raise AuditError(f"request {name} would write outside its blocks")
        wanted, slot = sequence.request.adapter, sequence.adapter_slot
        held = slot.adapter if slot else None
        if (wanted and wanted.digest) != (held and held.digest):
            raise AuditError(f"request {name} would compute with another adapter than its own")
    if scheduler.adapters:
        scheduler.adapters.audit(it.adapter_slot for it in scheduler.running if it.adapter_slot)
    engine.kv.audit(scheduler.running.values(), window)


def audit_progress(engine: Engine, step: Step) -> None:
    """Check that a step with requests to serve did something.

    The excuses are a load, of KV or of an adapter, and a request that needs a transfer's blocks.
    """
    scheduler, kv = engine.scheduler, engine.kv
    has_worked = step.plan or step.updates or step.ends_earlier
    if has_worked or not scheduler.sequences or scheduler.is_loading:
        return
    lacks_room = any(kv.blocks_needed(len(it.tokens)) > kv.available for it in scheduler.waiting)
    if scheduler.running or not (kv.transfers and lacks_room):
        raise AuditError(f"{len(scheduler.sequences)} requests wait, but none is scheduled")
