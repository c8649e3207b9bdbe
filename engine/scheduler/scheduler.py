"""Continuous batching: which tokens each step computes, and who holds the pool's blocks.

There are no prefill and decode phases. In each step, sequences catch their computed tokens up with
their known ones, within one budget. Three rules keep the queue moving:

- Admission leases every block that the known tokens need and a slot for any adapter, or nothing.
- A sequence that needs another block takes it from the youngest, so the oldest always advances.
- No sequence may outgrow the pool, so the oldest also finishes.

Other tenants may use the room that a waiting sequence cannot fit into yet, but give it back as soon
as that is enough. Nobody is preempted for a waiting sequence unless it then starts.

Admission and preemption come before a sequence's place in the plan, so no plan is ever undone.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from warmkv.engine.errors import RequestError, WeightsChangedError
from warmkv.engine.kv.block import Lease
from warmkv.engine.kv.manager import KVCacheManager, NextBlock
from warmkv.engine.kv.namespace import weights_of
from warmkv.engine.scheduler.adapter_slots import AdapterSlots
from warmkv.engine.scheduler.request import FinishReason, Request, TokenLimits, Update
from warmkv.engine.scheduler.reuse_tracker import ReuseTracker
from warmkv.engine.scheduler.sequence import (
    BlockStore,
    Chunk,
    ChunkResult,
    Constraint,
    Fault,
    Loaded,
    Sequence,
    Speculator,
)
from warmkv.engine.scheduler.waiting_queue import WaitingQueue

MAX_REFUSALS = 8  # tenants whose first sequence does not fit, before a step stops looking


class Scheduler:
    """Call `schedule`, run the plan, then `commit` it. One more plan may be made in between."""

    def __init__(
        self,
        kv: KVCacheManager,
        limits: TokenLimits,
        *,
        max_sequences: int,
        max_step_tokens: int,
        speculator: Speculator | None = None,
        reuse: ReuseTracker | None = None,
        store: BlockStore | None = None,
        adapters: AdapterSlots | None = None,
    ) -> None:
        if limits.max_model_len > kv.longest_sequence:
            raise ValueError("The pool must hold one sequence of the greatest length.")
        self.kv = kv
        self.limits = limits
        self.speculator = speculator
        self.reuse = reuse
        self.store = store
        self.adapters = adapters
        self.max_step_tokens = max_step_tokens
        # Every running sequence can have at least one token of each step.
        self.max_sequences = min(max_sequences, max_step_tokens)
        self.sequences: dict[str, Sequence] = {}  # the waiting and the running, by request id
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, Lease] = {}  # oldest admission first
        self.preemptions = 0
        self.weights = ""  # as in `Request`
        self._running_by_tenant: Counter[str] = Counter()

    @property
    def is_loading(self) -> bool:
        if self.adapters and self.adapters.is_loading:
            return True
        return any(sequence.is_held_up for sequence in self.running)

    @property
    def headroom(self) -> int:
        """The blocks that the running sequences are about to need."""
        return len(self.running) * self.kv.growth

    def add(self, request: Request, constraint: Constraint | None = None) -> None:
        self.limits.check(request)
        if request.weights != self.weights:
            raise WeightsChangedError
        if request.id in self.sequences:
            raise RequestError(f"Request {request.id!r} is already in the engine.")
        if request.adapter and not self.adapters:
            raise RequestError("This engine has no room for adapters. Set enable_lora.", "model")
        if request.adapter and request.adapter.digest not in request.namespace:
            raise ValueError("A request's namespace must have the digest of its adapter.")
        sequence = Sequence(request, self.limits, self.kv.block_size, constraint)
        self.sequences[request.id] = sequence
        self.waiting.add(sequence)

    def abort(self, request_id: str) -> Update | None:
        """End a request wherever it is. Returns its last update, unless it had already ended."""
        sequence = self.sequences.get(request_id)
        if sequence is None:
            return None
        return self._finish(sequence, Update(request_id, sequence.cached_tokens), "abort")

    def change_weights(self, version: str) -> list[str]:
        """Abort every request, and free the KV of other versions. Returns the requests' ids.

        Blocks that a transfer holds stay, under a namespace that names the old weights.
        """
        aborted = list(self.sequences)
        for request_id in aborted:
            self.abort(request_id)
        self.kv.forget(lambda namespace: weights_of(namespace) != version)
        self.weights = version
        return aborted

    def take_adapters(self) -> list[Update]:
        """Before each plan: notice ended loads. Returns the last updates of those that failed."""
        if not self.adapters:
            return []
        self.adapters.poll()
        updates = []
        for sequence in list(self.running):
            request, slot = sequence.request, sequence.adapter_slot
            if request.adapter and slot and slot.error:
                error = f"Adapter {request.adapter.name!r} cannot be served. {slot.error}"
                update = Update(request.id, sequence.cached_tokens, error=error)
                updates.append(self._finish(sequence, update, "error"))
        return updates

    def schedule(self) -> list[Chunk]:
        """Plan the next step. An empty plan is an ordinary result."""
        awaited = self._admit() if len(self.sequences) > len(self.running) else {}
        for loaded in self.store.exchange(self.running, self.waiting) if self.store else ():
            self._take_loaded(loaded)
        plan, prefilling = self._plan_decodes()

        def tokens_to_an_answer(prefill: Chunk) -> int:
            """Its own, or that of a shorter sequence which waits for its next block."""
            lacking, block = prefill.stop - prefill.start, self.kv.next_to_commit(prefill.lease)
            return min(lacking, awaited.get(block, lacking)) if block else lacking

        budget = self.max_step_tokens - len(plan)
        plan += self._share_budget(prefilling, budget, tokens_to_an_answer)
        self.kv.begin_step(plan)
        for chunk in plan:
            if not chunk.sequence.has_started:
                chunk.sequence.has_started = chunk.starts_sequence = True
        return self.speculator.extend(plan) if self.speculator and plan else plan

    def commit(self, plan: list[Chunk], results: list[ChunkResult]) -> list[Update]:
        """Take in what a step computed."""
        updates = []
        for chunk, result in zip(plan, results, strict=True):
            # A sequence that has ended or been preempted since the plan has lost that lease.
            if chunk.lease is not chunk.sequence.lease or (chunk.draft and not self._verify(chunk)):
                continue
            if update := self._advance(chunk, result):
                updates.append(update)
        return updates

    def _admit(self) -> dict[NextBlock, int]:
        """Start waiting sequences in turn. A tenant's line stops at one that does not fit.

        Returns the blocks that some wait for, each with the fewest tokens that one of those lacks.
        """
        admitted: list[Sequence] = []
        refused: dict[str, Sequence] = {}  # by tenant
        awaited: dict[NextBlock, int] = {}
        underway = set(filter(None, map(self.kv.next_to_commit, self.running.values())))
        victims: list[Sequence] = []
        counts = self._running_by_tenant
        for sequence in self.waiting.in_turn(counts, refused.keys(), self.max_sequences):
            chain, reusable = sequence.chain, sequence.reusable_blocks
            if underway and (block := self.kv.awaited_block(chain, reusable, underway)):
                lacking = len(sequence.tokens) - block[0] * self.kv.block_size
                awaited[block] = min(lacking, awaited.get(block, lacking))
                continue  # soon a cache hit: a burst on one prefix computes it once
            if lease := self._start_running(sequence, refused.values()):
                admitted.append(sequence)
                if block := self.kv.next_to_commit(lease):
                    underway.add(block)
            elif (victims := self._victims_for(sequence)) or len(refused) == MAX_REFUSALS:
                break
            else:
                refused[sequence.request.tenant] = sequence
        # The queue may change only now that nothing iterates over it.
        for started in admitted:
            self.waiting.remove(started, had_turn=True)
        if victims:
            self.waiting.remove(sequence, had_turn=True)
            for victim in victims:
                self._preempt(victim)
            lease = self._start_running(sequence, refused.values())
            assert lease is not None, "the victims were chosen to make room"
        return awaited

    def _victims_for(self, sequence: Sequence) -> list[Sequence]:
        """As many of those that must give way as let `sequence` start; none if all are too few."""
        if not (candidates := self._giving_way_to(sequence)):
            return []
        blocks = self.kv.blocks_needed(len(sequence.tokens))
        leases = [self.running[it] for it in candidates]
        rooms = self.kv.room_after_freeing(sequence.chain, sequence.reusable_blocks, leases)
        for count, room in enumerate(rooms, start=1):
            has_blocks = room >= blocks + (len(self.running) - count) * self.kv.growth
            if has_blocks and self._has_adapter_slot(sequence, candidates[:count]):
                return candidates[:count]
        return []

    def _has_adapter_slot(self, sequence: Sequence, victims: Iterable[Sequence] = ()) -> bool:
        if not (self.adapters and (adapter := sequence.request.adapter)):
            return True
        return self.adapters.can_hold(adapter, (it.adapter_slot for it in victims))

    def _giving_way_to(self, sequence: Sequence) -> list[Sequence]:
        """Those that overtook it, then the busiest tenant's while that would still run more.

        The youngest come first.
        """
        counts, tenant = self._running_by_tenant.copy(), sequence.request.tenant
        if not sequence.overtaken_by and max(counts.values(), default=0) < counts[tenant] + 2:
            return []
        overtakers, others = [], defaultdict(list)
        for other, lease in self.running.items():
            if lease in sequence.overtaken_by:
                overtakers.append(other)
                counts[other.request.tenant] -= 1
            else:
                others[other.request.tenant].append(other)
        sequence.overtaken_by = {self.running[it] for it in overtakers}  # the rest have ended
        candidates = overtakers[::-1]
        limit = counts[tenant] + 1
        while counts[busiest := max(counts, key=counts.__getitem__, default=tenant)] > limit:
            candidates.append(others[busiest].pop())
            counts[busiest] -= 1
        return candidates

    def _take_loaded(self, loaded: Loaded) -> None:
        sequence, tokens = loaded.sequence, loaded.blocks * self.kv.block_size
        self.kv.commit(self.running[sequence], tokens)
        sequence.computed = sequence.planned = tokens
        sequence.is_loading = not loaded.is_done
        if not sequence.has_started:
            cached = min(tokens, len(sequence.request.prompt))
            sequence.stored_tokens += cached - sequence.cached_tokens
            sequence.cached_tokens = cached

    def _plan_decodes(self) -> tuple[list[Chunk], list[Chunk]]:
        """Chunks for the sequences that lack one token, and the pending prefills of the rest."""
        decodes: list[Chunk] = []
        prefills: list[Chunk] = []
        block_size = self.kv.block_size
        for sequence, lease in list(self.running.items()):
            if sequence.lease is None:
                break  # preempted in this loop, like all that are younger
            if sequence.is_held_up:
                continue
            start = sequence.planned
            lacking = len(sequence.tokens) - start
            if lacking == 0 and start + 1 >= sequence.max_length:
                continue  # the running step samples its last token
            if start % block_size == 0 and start == lease.writable * block_size:
                # Nobody is preempted while its step runs: that may end it, or move its window on.
                is_settled = start == sequence.computed
                if not (self._make_room(lease) if is_settled else self.kv.grow(lease)):
                    continue
            if lacking > 1:
                prefills.append(Chunk(sequence, lease, start, start + lacking, False))
                continue
            sequence.planned = stop = start + 1
            decodes.append(Chunk(sequence, lease, start, stop, stop < sequence.max_length))
        return decodes, prefills

    def _share_budget(
        self, prefills: list[Chunk], budget: int, length: Callable[[Chunk], int]
    ) -> list[Chunk]:
        """Cut pending prefills, oldest first in the list, down to `budget` tokens.

        Half is kept for the oldest, so that it finishes. The rest goes to the shortest first, so
        that a short prompt does not wait for a long one.
        """
        if not prefills:
            return []
        oldest = prefills[0]
        reserved = min(oldest.stop - oldest.start, -(-budget // 2))
        budget -= reserved
        chunks = []
        for prefill in sorted(prefills, key=length):
            sequence, lease, start = prefill.sequence, prefill.lease, prefill.start
            if budget := budget + (reserved if prefill is oldest else 0):
                stop = self.kv.reach(lease, start, min(prefill.stop, start + budget), self.headroom)
                sequence.planned, budget = stop, budget - (stop - start)
                samples = stop == prefill.stop and stop < sequence.max_length
                chunks.append(Chunk(sequence, lease, start, stop, samples))
        return chunks

    def _make_room(self, lease: Lease) -> bool:
        """Grow `lease`, preempting from the youngest on. Those are not in the plan yet."""
        while not self.kv.grow(lease):
            victim, victims_lease = next(reversed(self.running.items()))
            self._preempt(victim)
            if victims_lease is lease:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        self.waiting.add(sequence, first=True)
        self.preemptions += 1

    def _start_running(self, sequence: Sequence, overtaken: Iterable[Sequence]) -> Lease | None:
        if len(self.running) == self.max_sequences or not self._has_adapter_slot(sequence):
            return None
        block_size = self.kv.block_size
        lease = self.kv.admit(
            sequence.chain,
            reusable=sequence.reusable_blocks,
            # Without room for the others' next block, it would be preempted at once.
            keep_available=self.headroom,
            likely=sequence.request.likely_prefixes,
        )
        if lease is None:
            return None
        sequence.lease = self.running[sequence] = lease
        if self.adapters and sequence.request.adapter:
            sequence.adapter_slot = self.adapters.hold(sequence.request.adapter)
        sequence.overtaken_by.clear()
        for other in overtaken:
            other.overtaken_by.add(lease)
        sequence.computed = sequence.planned = lease.shared * block_size
        sequence.is_loading = self.store is not None
        if not sequence.has_started:
            sequence.cached_tokens = min(sequence.computed, len(sequence.request.prompt))
            sequence.stored_tokens = 0
        self._running_by_tenant[sequence.request.tenant] += 1
        if self.reuse:
            self.reuse.start(sequence)
        return lease

    def _stop_running(self, sequence: Sequence, *, discard: bool = False) -> None:
        """The one way in which blocks go back: on finish, abort, preemption and failure."""
        if self.store:
            self.store.release(sequence, discard=discard)
        self.kv.trim(self.running.pop(sequence), discard=discard)
        if self.adapters and sequence.adapter_slot:
            self.adapters.release(sequence.adapter_slot)
        sequence.lease, sequence.adapter_slot, sequence.is_loading = None, None, False
        sequence.computed = sequence.planned = 0
        counts, tenant = self._running_by_tenant, sequence.request.tenant
        counts[tenant] -= 1
        if not counts[tenant]:
            del counts[tenant]

    def _verify(self, chunk: Chunk) -> bool:
        """Whether a draft token, like all before it, is the token that was sampled in its place."""
        sequence, at = chunk.sequence, chunk.start
        chunk.is_accepted = sequence.computed == at and sequence.tokens[at] == chunk.draft[-1]
        if chunk.is_accepted:
            sequence.planned = chunk.stop
        else:
            self.kv.trim(chunk.lease, -(-sequence.computed // self.kv.block_size))
        return chunk.is_accepted

    def _advance(self, chunk: Chunk, result: ChunkResult) -> Update | None:
        sequence, token = chunk.sequence, result.token
        update = Update(sequence.request.id, sequence.cached_tokens, error=result.error)
        if result.fault in (Fault.NUMBERS, Fault.STEP):
            return self._finish(sequence, update, "error", discard=result.fault is Fault.NUMBERS)

        sequence.computed = computed = chunk.stop
        if computed // self.kv.block_size > chunk.lease.shared:
            self.kv.commit(chunk.lease, computed)
        if result.fault:
            update.is_requests_fault = True
            return self._finish(sequence, update, "error")
        if result.prompt_logprobs and sequence.prompt_logprobs is not None:
            # After a preemption, a chunk may repeat positions that were already gathered.
            end = chunk.start + len(result.prompt_logprobs)
            sequence.prompt_logprobs[chunk.start : end] = result.prompt_logprobs
        if computed < len(sequence.tokens):
            return None

        if sequence.prompt_logprobs is not None:
            update.prompt_logprobs = sequence.prompt_logprobs[sequence.request.known_scores :]
            sequence.prompt_logprobs = None
        if token is None:
            return self._finish(sequence, update, "length")  # it had no room for an answer
        update.token, update.logprobs = token, result.logprobs
        update.is_first = computed == sequence.request.length
        sequence.chain.append(token)
        if token in sequence.stop_tokens:
            return self._finish(sequence, update, "stop")
        if computed + 1 == sequence.max_length:
            return self._finish(sequence, update, "length")
        return update

    def _finish(
        self, sequence: Sequence, update: Update, reason: FinishReason, *, discard: bool = False
    ) -> Update:
        if self.reuse:
            self.reuse.finish(sequence)
        if sequence.lease is None:
            self.waiting.remove(sequence)
            if self.store:
                self.store.release(sequence)
        else:
            self._stop_running(sequence, discard=discard)
        del self.sequences[sequence.request.id]
        if self.speculator:
            self.speculator.finish(sequence)
        update.finish_reason = reason
        return update
