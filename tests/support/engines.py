"""Short ways to build an engine and to run token requests through it."""

from array import array
from itertools import count

from warmkv.engine.core.audit import audit, audit_progress
from warmkv.engine.core.request import Request
from warmkv.engine.core.sampling_params import SamplingParams

_ids = count()


def build_engine(model, **settings):
    # Imported here, so that tests of the scheduler alone need no torch.
    from warmkv.engine.model.config import read_spec
    from warmkv.engine.settings import EngineSettings
    from warmkv.engine.startup import load_engine

    defaults = {"device": "cpu", "kv_cache_tokens": 4096}
    parsed = EngineSettings.parse(defaults | {"model": str(model), **settings})
    return load_engine(parsed, read_spec(parsed)).engine


def make_request(prompt, *, seed=0, choice=0, tenant="", salt="", output=(), **params):
    """A greedy request that ignores end tokens, unless `params` say otherwise."""
    return Request(
        id=f"request-{next(_ids)}",
        prompt=array("i", prompt),
        params=SamplingParams(**{"temperature": 0, "ignore_eos": True} | params),
        seed=seed,
        choice=choice,
        tenant=tenant,
        salt=salt,
        output=tuple(output),
    )


def run_requests(engine, requests):
    """Run requests together to their end, auditing every step. Returns each one's updates."""
    updates = {request.id: [] for request in requests}
    for request in requests:
        engine.scheduler.add(request)
    while engine.has_work:
        step = engine.step()
        audit(engine)
        audit_progress(engine, step)
        for update in step.updates:
            updates[update.request_id].append(update)
    return list(updates.values())


def assert_clean(engine):
    """No block is in use, free and cached ones make up the pool, and no request state remains."""
    scheduler, pool = engine.scheduler, engine.scheduler.pool
    audit(engine)
    assert not (engine.has_work or engine.transfers or scheduler.running or len(scheduler.waiting))
    assert not scheduler._running_by_tenant
    assert not any(block.holders for block in pool.blocks)
    assert len(pool.free) + len(pool.cached) == len(pool.blocks)
