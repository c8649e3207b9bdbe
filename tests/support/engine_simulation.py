"""Drives the real engine, scheduler and pool with random traffic, and checks every step.

    python -m tests.support.engine_simulation --steps 10000000

One seed gives one engine of a random shape, a few hundred steps of traffic, and a drain.
"""

import argparse
import math
import random
import time
from array import array
from collections import Counter, deque
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import count, pairwise
from typing import NamedTuple
from unittest import mock

import numpy as np
from xxhash import xxh3_64_intdigest

from tests.support.drafts import FREE_ROWS, FREE_STEPS, Oracle, speculate
from tests.support.engines import assert_clean
from tests.support.stand_in import (
    GARBAGE,
    StandInRunner,
    expected_answer,
    expected_prompt_logprobs,
    stand_in_engine,
    true_kv,
)
from tests.support.stand_in_adapters import StandInAdapters, stand_in_adapter
from tests.support.stand_in_store import NO_BUDGET, StandInStore
from warmkv.engine import engine as engine_module
from warmkv.engine.audit import audit, audit_progress
from warmkv.engine.errors import AdapterError
from warmkv.engine.kv import token_chain
from warmkv.engine.kv.eviction import LeastRecentlyUsed, eviction_policy
from warmkv.engine.kv.reuse import AGES, CLASSES, Outlook
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler import adapter_slots
from warmkv.engine.scheduler.request import Request
from warmkv.engine.scheduler.reuse_tracker import ReuseTracker
from warmkv.engine.scheduler.sampling_params import SamplingParams
from warmkv.engine.speculation.budget import StepCosts
from warmkv.engine.speculation.lookup import LookupSource
from warmkv.engine.speculation.model import ModelSource

TRAFFIC_TICKS = 400
MOST_REQUESTS = 12  # in the engine at once
MOST_TRANSFER_TICKS = 8
MOST_LOAD_TICKS = 6
VOCABULARY = range(4)  # so small that unrelated requests generate equal blocks


class SimulationError(Exception):
    pass


def weak_hashes(bits):
    """Make block hashes collide. With no bits they are all equal."""

    def weak(data, seed=0):
        return xxh3_64_intdigest(data, seed) % 2**bits

    return mock.patch.object(token_chain, "xxh3_64_intdigest", weak)


@cache
def _params(max_tokens, ignore_eos, scores_prompt, penalized):
    return SamplingParams(
        max_tokens=max_tokens,
        ignore_eos=ignore_eos,
        prompt_logprobs=0 if scores_prompt else None,
        presence_penalty=float(penalized),
    )


class DeepestFirst(LeastRecentlyUsed):
    """Another eviction policy, to show that nothing relies on the default."""

    def __iter__(self):
        return iter(sorted(super().__iter__(), key=lambda block: -len(list(block.lineage()))))

    def evict(self):
        self.remove(block := next(iter(self)))
        return block


class Standing(NamedTuple):
    """What the checks of fairness need to know of the moment before a step."""

    leases: list  # of the running requests, oldest first
    overtaking: set  # those that are lent room which a waiting request has a claim to
    available: int
    preemptions: int
    somebody_fits: bool  # some tenant's first request, which waits for no prefix

    @classmethod
    def of(cls, scheduler):
        kv, leases = scheduler.kv, list(scheduler.running.values())
        underway = set(map(kv.next_to_commit, leases))
        firsts = {it.request.tenant: it for it in reversed(list(scheduler.waiting))}.values()

        def fits(sequence):
            blocks = kv.blocks_needed(len(sequence.tokens))
            is_ready = underway.isdisjoint(enumerate(sequence.chain.hashes))
            if adapter := sequence.request.adapter:
                is_ready &= scheduler.adapters.can_hold(adapter)
            return is_ready and blocks + scheduler.headroom <= kv.available

        somebody_fits = len(leases) < scheduler.max_sequences and any(map(fits, firsts))
        overtaking = {lease for it in scheduler.waiting for lease in it.overtaken_by}
        return cls(leases, overtaking, kv.available, scheduler.preemptions, somebody_fits)


class Episode:
    command = "python -m tests.support.engine_simulation"

    def __init__(self, rng, seen):
        self.rng = rng
        self.seen = seen  # counts what has happened, to show that each path was taken
        blocks = rng.randint(2, rng.choice([6, 9, 16]))
        block_size = rng.choice([1, 2, 2, 3, 4, 4, 16])
        self.tick = 0
        learned = eviction_policy("learned", lambda: self.tick)
        self.engine = self.make_engine(
            blocks,
            block_size,
            max_sequences=rng.randint(1, 8),
            max_step_tokens=rng.randint(1, rng.choice([3, 8]) * block_size),
            max_model_len=rng.choice([None, rng.randint(2, blocks * block_size)]),
            vocab_size=len(VOCABULARY),
            end_tokens=frozenset([0]),
            caching=rng.random() < 0.9,
            overlaps=rng.random() < 0.5,
            eviction=rng.choice([LeastRecentlyUsed, learned, learned, DeepestFirst]),
        )
        self.scheduler, self.runner = self.engine.scheduler, self.engine.runner
        longest = self.scheduler.limits.max_model_len - 1
        self.longest_prompt = max(1, longest // rng.randint(1, 3))
        self.tenants = "abc"[: rng.randint(1, 3)]
        self.namespaces = rng.choice([[""], ["", "namespace"]])
        moves = [self.export, self.import_, self.refresh, self.forget]
        self.events = rng.choices(
            [None, self.arrive, self.burst, self.abort, self.spoil, *moves],
            [1, rng.choice([0.1, 0.2, 0.5]), *rng.choices([0, 0.01, 0.05], k=7)],
            k=TRAFFIC_TICKS,
        )
        self.histories = deque([[1]], maxlen=4)  # recent prompts with their answers
        self.open = {}  # by id: (request, rest of its answer, finish reason, prompt's scores)
        self.transfers = []  # (the tick at which it ends, lease, whether its KV is whole)
        self.idle_steps = {}  # by tenant: for how long it has had requests, and none that runs
        self.answered = set()
        self.ids = count()
        self.outputs = {}  # by id: all the tokens that it will produce
        if rng.random() < 0.4:
            self.add_speculation()
        self.scheduler.reuse = ReuseTracker(self.engine.kv, lambda: self.tick)
        self.store = None
        if self.engine.kv.caching and rng.random() < 0.4:
            budget = rng.choice([NO_BUDGET, NO_BUDGET, 400])
            self.store = StandInStore(self.engine, rng.choice([4, 40, 400]), blocks_per_day=budget)
            self.store.while_copying = self.step_now_and_then
        self.loading_steps = 0
        self.is_in_keeper = False
        self.slots, self.adapters = None, {}  # the latter by namespace
        self.unloadable = set()
        if rng.random() < 0.25:
            self.slots = StandInAdapters(self.engine, rng.randint(1, 2))
            self.adapters = {it.digest: it for it in map(stand_in_adapter, "xyz")}
            self.namespaces = [*self.namespaces, *self.adapters]

    def make_engine(self, blocks, block_size, **options):
        return stand_in_engine(blocks, block_size, **options)

    def draw_fields(self, prompt):
        return {}

    def draw_import(self):
        """A chain, and the first of its blocks that arrives."""
        return self.draw_chain(), 0

    def true_blocks(self, chain):
        return true_kv(chain.tokens[: len(chain.hashes) * chain.block_size], chain.namespace)

    def advance_adapters(self):
        """Loads end in any order, or fail."""
        rng, pending = self.rng, self.slots.pending
        while pending and (rng.random() < 0.4 or self.tick % MOST_LOAD_TICKS == 0):
            error = AdapterError("It is damaged.") if rng.random() < 0.05 else None
            adapter = self.slots.finish_load(rng.randrange(len(pending)), error)
            self.unloadable |= {adapter} if error else set()
        assert not self.slots.misreads, "a request has computed with another adapter"

    def step_now_and_then(self):
        if self.rng.random() < 0.3:
            self.step()

    def advance_store(self):
        """Reads end in any order, or fail, or hang. The keeper lags, and runs beside the steps."""
        rng, store = self.rng, self.store
        while store.reads and rng.random() < 0.5:
            store.finish_read(rng.randrange(len(store.reads)), fails=rng.random() < 0.05)
        self.loading_steps = self.loading_steps + 1 if self.scheduler.is_loading else 0
        store.block_s = math.inf if self.loading_steps >= MOST_LOAD_TICKS else 0
        if not self.is_in_keeper:
            self.is_in_keeper = True
            while store.jobs and rng.random() < 0.6:
                store.jobs.popleft()()
            self.is_in_keeper = False

    def check_store(self):
        keeper, files = self.store.keeper, self.store.folder.files
        assert sum(run.size_bytes for run, _ in files.values()) <= keeper.limits.quota_bytes
        self.seen["blocks loaded"] += self.store.loader.loaded_blocks
        self.seen["blocks evicted before they were stored"] += keeper.skipped_blocks["evicted"]

    def draw_outlook(self):
        """Any that a history could give."""
        rng = self.rng
        classes = sorted(rng.choices(range(CLASSES), k=rng.randint(1, 4)), reverse=True)
        steps = np.frombuffer(rng.randbytes(CLASSES * AGES), np.uint8).reshape(CLASSES, AGES) > 200
        densities = steps[:, ::-1].cumsum(axis=1)[:, ::-1].cumsum(axis=0)
        return Outlook(bytes(classes), densities.astype(np.uint8).tobytes())

    def add_speculation(self):
        rng, kv, scheduler = self.rng, self.engine.kv, self.scheduler
        wrong_share = rng.choice([0, 0.2, 1])
        # End tokens, other tokens, no token at all, and ids that the model does not have.
        wrong = [*VOCABULARY, None, -1, len(VOCABULARY)]

        def spoil(token, index):
            return rng.choice(wrong) if rng.random() < wrong_share else token

        # The target's twin, so its guesses are right exactly when its own KV is.
        twin = StandInRunner(kv.num_blocks, kv.block_size, len(VOCABULARY), overlaps=False)
        sources = [
            Oracle(self.outputs, spoil),
            LookupSource(keeps_history=kv.caching),
            ModelSource(kv, twin, scheduler.limits, FREE_STEPS, scheduler.max_step_tokens),
        ]
        costs = rng.choice([FREE_ROWS, StepCosts(weights_s=1, row_s=0.2, context_s=0.002)])
        speculate(self.engine, *rng.sample(sources, rng.choice([1, 1, 3])), costs=costs)

    @property
    def token_ticks(self):
        # A slot may first have to finish a load that nobody waits for any more.
        return 2 + (MOST_LOAD_TICKS + 1) * (bool(self.store) + 2 * bool(self.slots))

    def run(self):
        for event in self.events:
            if event:
                event()
            self.step()
        # The oldest request gains a token in at least every other step, unless it is loading.
        deadline = self.tick + MOST_TRANSFER_TICKS + 2
        deadline += self.token_ticks * len(self.open) * self.scheduler.limits.max_model_len
        while self.engine.has_work or self.transfers:
            assert self.tick < deadline, "the queue does not drain"
            self.step()
        assert not self.open, "a request has vanished without a last update"
        assert_clean(self.engine)
        if self.store:
            self.check_store()
        if self.slots:
            self.advance_adapters()
            self.seen["adapters evicted"] += self.slots.evictions
            self.seen["adapters that failed to load"] += self.slots.failed_loads
        self.seen["preemptions"] += self.scheduler.preemptions
        self.seen["evictions"] += self.engine.kv.stats().evicted

    def step(self):
        if self.store:
            self.advance_store()
        if self.slots:
            self.advance_adapters()
        self.tick += 1
        if self.transfers:
            self.end_transfers()
        engine, scheduler = self.engine, self.scheduler
        if not engine.has_work:
            return
        oldest, earlier = next(iter(scheduler.running), None), engine.in_flight
        before = Standing.of(scheduler)
        step = engine.step()
        self.check_fairness(before, step)
        audit(engine)
        audit_progress(engine, step)
        assert sum([chunk.stop - chunk.start for chunk in step.plan]) <= scheduler.max_step_tokens
        is_excused = not oldest or oldest.is_held_up or engine.kv.transfers
        if oldest and oldest.request.adapter in self.unloadable:
            is_excused = is_excused or oldest.request.id not in scheduler.sequences
        if not is_excused and before.leases[0] not in before.overtaking:
            chunks = step.plan + earlier.plan if earlier else step.plan
            assert oldest in [chunk.sequence for chunk in chunks], "the oldest stands still"
        for update in step.updates:
            self.check(update)
        self.seen["steps"] += 1
        if earlier and step.plan:
            self.seen["steps planned ahead"] += 1
        self.check_drafts(step.plan)

    def check_drafts(self, plan):
        for before, chunk in pairwise(plan):
            if chunk.draft:
                self.seen["accepted drafts" if chunk.is_accepted else "rejected drafts"] += 1
                sequence, at = chunk.sequence, chunk.start
                was_judged = (before.is_accepted or not before.draft) and at < len(sequence.tokens)
                if was_judged and chunk.source == "model":
                    assert sequence.tokens[at] == chunk.draft[-1], "a draft model read stale KV"
                    self.seen["drafts of a model"] += 1
        size = self.engine.kv.block_size
        for sequence, lease in self.scheduler.running.items():
            needed = -(-max(len(sequence.tokens), sequence.planned) // size)
            assert len(lease.block_ids) <= needed, "a rejected draft has kept its block"

    def check_fairness(self, before, step):
        scheduler = self.scheduler
        leases = {*scheduler.running.values(), *(chunk.lease for chunk in step.plan)}
        if leases.issubset(before.leases):
            assert not before.somebody_fits, "a tenant waits although there is room for it"
            is_for_a_block = before.available < len(before.leases) * scheduler.kv.growth
            has_preempted = scheduler.preemptions > before.preemptions
            assert is_for_a_block or not has_preempted, "a preemption has admitted nobody"
        # A tenant that runs nothing waits for those that do, and then for one turn of each other.
        turn = self.token_ticks * scheduler.limits.max_model_len * scheduler.max_sequences
        turn += MOST_TRANSFER_TICKS
        idle = {it.request.tenant for it in scheduler.waiting}
        idle -= {it.request.tenant for it in (*scheduler.running, *(c.sequence for c in step.plan))}
        self.idle_steps = {tenant: self.idle_steps.get(tenant, 0) + 1 for tenant in idle}
        if self.engine.kv.transfers:
            self.idle_steps.clear()
        assert max(self.idle_steps.values(), default=0) <= len(self.tenants) * turn, (
            "a tenant starves"
        )
        self.seen["steps with a request that overtook"] += bool(before.overtaking & leases)

    def check(self, update):
        request, answer, reason, prompt_logprobs = self.open[update.request_id]
        if update.finish_reason == "error":
            is_unloadable = request.adapter in self.unloadable and "damaged" in update.error
            assert is_unloadable or request.id in self.runner.doomed, (
                "another request's failure has spread"
            )
        elif update.finish_reason != "abort":
            assert update.prompt_logprobs == (prompt_logprobs.pop() if prompt_logprobs else None)
            expected = answer.popleft() if answer else (None, None)
            assert (update.token, update.logprobs) == expected, "the answer has changed"
            assert update.finish_reason == (None if answer else reason)
            assert update.is_first == (update.token is not None and request.id not in self.answered)
            self.answered.add(request.id)
        if update.finish_reason:
            del self.open[request.id]
            self.seen[f"finishes: {update.finish_reason}"] += 1
            if update.cached_tokens:
                assert self.engine.kv.caching
                assert update.cached_tokens <= len(request.prompt)
                self.seen["cache hits"] += 1

    def draw_tokens(self):
        """Some or all of an earlier conversation, and often something new."""
        rng, most = self.rng, self.longest_prompt
        history = rng.choice(self.histories)
        tokens = history[: rng.randint(0, 2 * len(history))]
        tokens += rng.choices(VOCABULARY, k=int(rng.random() ** 3 * most))
        return tokens[: rng.randint(1, most)] or [1]

    def arrive(self, prompt=None):
        if len(self.open) == MOST_REQUESTS:
            return
        rng, limits = self.rng, self.scheduler.limits
        prompt = prompt or self.draw_tokens()
        max_tokens = rng.choice([0, 1, 3, 9, 20, 20, None, None])
        self.seen["requests"] += 1
        fields = {
            "id": str(next(self.ids)),
            "prompt": array("i", prompt),
            "params": _params(max_tokens, *[rng.random() < share for share in (0.7, 0.1, 0.05)]),
            "seed": rng.getrandbits(1),
            "tenant": rng.choice(self.tenants),
            "namespace": rng.choice(self.namespaces),
            "outlook": self.draw_outlook(),
            "priority": rng.choice([0, 0, 0, -1, 1]),
            **self.draw_fields(prompt),
        }
        fields["adapter"] = self.adapters.get(fields["namespace"])
        request = Request(**fields)
        answer, reason = expected_answer(request, limits)
        tokens = [token for token, _ in answer]
        self.histories.append(prompt + tokens)
        self.outputs[request.id] = tokens
        scores = []
        if len(answer) > 1 and rng.random() < 0.1:
            done = rng.randrange(1, len(answer))
            request, answer = Request(**fields, output=tuple(tokens[:done])), answer[done:]
            self.seen["resumed requests"] += 1
        elif request.params.prompt_logprobs is not None:
            known = rng.choice([0, rng.randrange(max(len(prompt) - 1, 1))])
            scores.append(expected_prompt_logprobs(request)[known:])
            request = Request(**fields, known_scores=known)
            self.seen["scored prompts"] += 1
        self.open[request.id] = request, deque(answer), reason, scores
        self.scheduler.add(request)

    def burst(self):
        prompt = self.draw_tokens()
        for _ in range(self.rng.randint(2, 5)):
            self.arrive(prompt)

    def abort(self):
        if self.open:
            request_id = self.rng.choice(list(self.open))
            self.check(self.scheduler.abort(request_id))
            assert self.scheduler.abort(request_id) is None
            audit(self.engine)

    def spoil(self):
        self.runner.next_failure = self.rng.choice(["launch", "wait", "row"])

    def forget(self):
        kv, namespace = self.engine.kv, self.rng.choice(self.namespaces)
        chains = [
            TokenChain(it, kv.block_size, name) for it in self.histories for name in self.namespaces
        ]
        before, is_whole = list(map(kv.match, chains)), kv.forget(namespace.__eq__)
        for chain, blocks in zip(chains, before, strict=True):
            if chain.namespace != namespace:
                assert kv.match(chain) == blocks, "another namespace has lost blocks"
            elif is_whole:
                assert kv.match(chain) == 0, "a forgotten prefix is still there"
                self.seen["forgotten prefixes"] += blocks > 0
        audit(self.engine)

    def draw_chain(self):
        return TokenChain(
            self.draw_tokens(), self.runner.block_size, self.rng.choice(self.namespaces)
        )

    def export(self):
        self.hold(self.engine.kv.begin_export(self.draw_chain()), True, "exports")

    def import_(self):
        chain, start = self.draw_import()
        if lease := self.engine.begin_import(chain, start):
            size, succeeds = chain.block_size, self.rng.random() < 0.7
            kv = self.true_blocks(chain)
            if not succeeds:
                kv = array("Q", [GARBAGE] * len(kv))
            self.runner.write(lease.block_ids, kv, lease.shared * size)
            self.hold(lease, succeeds, "imports")

    def refresh(self):
        self.engine.kv.refresh([self.draw_chain() for _ in range(3)])
        self.seen["refreshes"] += 1
        audit(self.engine)

    def hold(self, lease, is_whole, kind):
        ends_at = self.tick + self.rng.randint(1, MOST_TRANSFER_TICKS)
        self.transfers.append((ends_at, lease, is_whole))
        self.seen[kind] += bool(lease.block_ids)
        audit(self.engine)

    def end_transfers(self):
        for transfer in [transfer for transfer in self.transfers if transfer[0] <= self.tick]:
            self.transfers.remove(transfer)
            _, lease, is_whole = transfer
            if is_whole:
                kv = self.runner.read(lease.block_ids)
                expected = self.true_blocks(lease.chain)[: len(kv)]
                assert kv == expected, "a transfer's blocks have changed"
            self.engine.kv.end_transfer(lease, written=is_whole)
            audit(self.engine)


@contextmanager
def _without_failure_logs():
    with (
        mock.patch.object(engine_module.logger, "disabled", True),
        mock.patch.object(adapter_slots.logger, "disabled", True),
    ):
        yield


def simulate(first_seed, steps, episode=Episode):
    """Run consecutive seeds until they have made `steps` steps. Returns counts of what happened."""
    seen = Counter()
    with _without_failure_logs():
        while seen["steps"] < steps:
            seed = first_seed + seen["seeds"]
            rng = random.Random(seed)
            collides = rng.random() < 0.15
            try:
                with weak_hashes(rng.choice([0, 2, 4])) if collides else nullcontext():
                    episode(rng, seen).run()
            except Exception as error:
                raise SimulationError(
                    f"{error!r}. Replay it with: {episode.command} --first-seed {seed} --steps 1"
                ) from error
            seen["seeds"] += 1
            seen["seeds with colliding hashes"] += collides
    return seen


def main(episode=Episode):
    parser = argparse.ArgumentParser(prog=episode.command, description=__doc__.splitlines()[0])
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=10_000_000, help="at least this many")
    arguments = parser.parse_args()
    started = time.process_time()
    seen = simulate(arguments.first_seed, arguments.steps, episode)
    for name, times in sorted(seen.items()):
        print(f"{times:>12,}  {name}")
    print(
        f"No failure in {time.process_time() - started:.0f} s of CPU time. "
        f"Continue with --first-seed {arguments.first_seed + seen['seeds']}"
    )


if __name__ == "__main__":
    main()
