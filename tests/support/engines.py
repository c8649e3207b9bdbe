"""Short ways to build an engine and to run token requests through it."""

from array import array
from collections import defaultdict
from itertools import count

from warmkv.engine.audit import audit, audit_progress
from warmkv.engine.kv.namespace import cache_namespace
from warmkv.engine.scheduler.request import Request
from warmkv.engine.scheduler.sampling_params import SamplingParams

_ids = count()


def build_engine(model, **settings):
    # Imported here, so that tests of the scheduler alone need no torch.
    from warmkv.engine.models.config import read_spec
    from warmkv.engine.settings import EngineSettings
    from warmkv.engine.startup import load_engine

    defaults = {"device": "cpu", "kv_cache_tokens": 4096}
    parsed = EngineSettings.parse(defaults | {"model": str(model), **settings})
    return load_engine(parsed, read_spec(parsed)).engine


def make_request(
    prompt,
    *,
    seed=0,
    choice=0,
    tenant="",
    namespace="",
    output=(),
    outlook=None,
    priority=0,
    adapter=None,
    stable_tokens=None,
    **params,
):
    """A greedy request that ignores end tokens, unless `params` say otherwise."""
    return Request(
        id=f"request-{next(_ids)}",
        prompt=array("i", prompt),
        params=SamplingParams(**{"temperature": 0, "ignore_eos": True} | params),
        seed=seed,
        choice=choice,
        tenant=tenant,
        namespace=cache_namespace(tenant, namespace, adapter.digest) if adapter else namespace,
        adapter=adapter,
        output=tuple(output),
        outlook=outlook,
        priority=priority,
        stable_tokens=stable_tokens,
    )


class Driver:
    """Steps an engine, audits every step, and keeps each request's updates."""

    def __init__(self, engine):
        self.engine = engine
        self.scheduler = engine.scheduler
        self.kv = engine.kv
        self.pool = engine.kv._pool
        self.updates = defaultdict(list)  # by request id

    def add(self, prompt, **fields):
        request = make_request(prompt, **fields)
        self.scheduler.add(request)
        return request

    def abort(self, request):
        if update := self.scheduler.abort(request.id):
            self.updates[request.id].append(update)
        audit(self.engine)

    def step(self):
        step = self.engine.step()
        audit(self.engine)
        audit_progress(self.engine, step)
        for update in step.updates:
            self.updates[update.request_id].append(update)
        return step

    def step_until(self, condition):
        for _ in range(100_000):
            if condition():
                return
            self.step()
        raise AssertionError("The engine never got there.")

    def drain(self):
        self.step_until(lambda: not self.engine.has_work)

    def run(self, prompt, **fields):
        request = self.add(prompt, **fields)
        self.drain()
        return request

    def is_running(self, request):
        return self.scheduler.sequences.get(request.id) in self.scheduler.running

    def answer(self, request):
        updates = self.updates[request.id]
        return [(update.token, update.logprobs) for update in updates if update.token is not None]

    def tokens(self, request):
        return [token for token, _ in self.answer(request)]

    def cached_tokens(self, request):
        return self.updates[request.id][-1].cached_tokens

    def finish_reason(self, request):
        """None until the request ends. Only its last update may have one."""
        *earlier, last = [None] + [update.finish_reason for update in self.updates[request.id]]
        assert not any(earlier)
        return last


def run_requests(engine, requests):
    """Run requests together to their end, auditing every step. Returns each one's updates."""
    driver = Driver(engine)
    for request in requests:
        engine.scheduler.add(request)
    driver.drain()
    return [driver.updates[request.id] for request in requests]


def assert_clean(engine):
    """No block is in use, free and cached ones make up the pool, and no request state remains."""
    scheduler, pool = engine.scheduler, engine.kv._pool
    audit(engine)
    assert not any([engine.has_work, engine.kv.transfers, scheduler.running])
    assert not any([scheduler.waiting._lines, scheduler._running_by_tenant])
    assert not (scheduler.store and (scheduler.store.loader.loads or scheduler.store._offered))
    attached = getattr(pool, "idle_blocks", 0)  # each counts its attachment as a holder
    assert sum(block.holders for block in pool.blocks) == attached
    assert len(pool.free) + pool.num_cached + attached == len(pool.blocks)
