"""A request's state inside an engine, and the pieces of work that it is cut into."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from warmkv.engine.kv.block import Lease
from warmkv.engine.scheduler.adapter_slots import Slot
from warmkv.engine.scheduler.request import Request, TokenLimits, TokenLogprobs, reusable_blocks

_KNOWN_TO_CALLER = TokenLogprobs(0.0, ())  # it only holds a place


class Constraint(Protocol):
    """Restricts which token may come next, as a grammar does."""

    def allowed_tokens(self, output: array[int], draft: tuple[int, ...]) -> bytes:
        """After both: one bit a token, lowest bit first. Between calls, `output` only grows."""


class Sequence:
    """In an engine, only the scheduler writes these fields. The runner asks the `constraint`.

    While a sequence runs, `computed <= planned <= len(tokens)` between steps.
    """

    def __init__(
        self, request: Request, limits: TokenLimits, block_size: int, constraint: Constraint | None
    ) -> None:
        params = request.params
        self.request = request
        self.constraint = constraint
        self.chain = request.chain(block_size)
        self.tokens = self.chain.tokens  # the prompt, then the output
        self.max_length = limits.max_model_len
        if params.max_tokens is not None:
            self.max_length = min(self.max_length, len(request.prompt) + params.max_tokens)
        self.stop_tokens = limits.stop_tokens(params)
        # Whether sampling a token needs the one before it on the host.
        self.reads_history = params.counts_output or constraint is not None

        self.lease: Lease | None = None  # set exactly while the sequence runs
        self.adapter_slot: Slot | None = None  # likewise, if it has an adapter
        # While it waits for room: who was admitted out of turn, and must give way to it.
        self.overtaken_by: set[Lease] = set()
        self.computed = 0  # tokens whose KV is written
        self.planned = 0  # the same, counting steps that are still running
        self.is_loading = False  # it runs, but is in no plan while the store fills its blocks
        self.has_started = False  # whether it has been in a plan; a preemption does not undo that
        self.cached_tokens = 0  # fixed once it has started
        self.stored_tokens = 0  # those of them that came from the store
        # Those gathered so far; None when they are not wanted, or already delivered.
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        if request.scores_prompt:
            self.prompt_logprobs = [_KNOWN_TO_CALLER] * request.known_scores

    @property
    def is_held_up(self) -> bool:
        """It runs, but is in no plan until its blocks or its adapter have loaded."""
        return self.is_loading or not (self.adapter_slot is None or self.adapter_slot.is_ready)

    @property
    def output(self) -> array[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def reusable_blocks(self) -> int:
        scored = None if self.prompt_logprobs is None else len(self.prompt_logprobs)
        return reusable_blocks(len(self.tokens), scored, self.chain.block_size)


@dataclass(slots=True)
class Chunk:
    """One sequence's part of a step: compute positions `start` to `stop`, maybe sample the next.

    Positions past the sequence's known tokens hold its `draft`. Without one, the step was planned
    ahead, and its one input token is the one that the step before is still sampling.
    """

    sequence: Sequence
    lease: Lease
    start: int
    stop: int
    samples: bool
    draft: tuple[int, ...] = ()
    source: str = ""  # of the draft's last token
    speculates: bool = False  # the next plan may have a draft, so it needs this step's result
    starts_sequence: bool = False
    is_accepted: bool = False  # after the step: its draft was what the sequence sampled

    @property
    def tokens(self) -> array[int]:
        """Its inputs, which are unknown and so empty if it was planned ahead."""
        known = self.sequence.tokens
        drafted = self.draft[max(self.start - len(known), 0) : max(self.stop - len(known), 0)]
        return known[self.start : self.stop] + array("i", drafted)

    @property
    def is_decode(self) -> bool:
        is_scored = self.sequence.prompt_logprobs is not None
        return self.stop - self.start == 1 and self.samples and not is_scored


class Speculator(Protocol):
    def extend(self, plan: list[Chunk]) -> list[Chunk]:
        """Put a chunk for each draft token after its sequence's, and lease room for it."""

    def finish(self, sequence: Sequence) -> None:
        """`sequence` has ended."""


class Loaded(NamedTuple):
    sequence: Sequence
    blocks: int  # how many of its leading blocks have their KV by now
    is_done: bool  # the rest must be computed


class BlockStore(Protocol):
    """Keeps KV outside the pool. Only `wait` waits."""

    def exchange(
        self, running: Mapping[Sequence, Lease], waiting: Iterable[Sequence]
    ) -> list[Loaded]:
        """Before each plan: save new blocks, read ahead, and fill each one that `is_loading`."""

    def release(self, sequence: Sequence, *, discard: bool = False) -> None:
        """`sequence` is about to give back its blocks, or to leave the queue for good."""

    def wait(self, timeout_s: float) -> None:
        """Until there may be something to fill."""


class Fault(Enum):
    NUMBERS = auto()  # the logits are unusable, so all of the sequence's KV is suspect
    STEP = auto()  # the chunk's own KV may be unwritten
    GRAMMAR = auto()  # the KV is sound


@dataclass(slots=True)
class ChunkResult:
    token: int | None = None
    logprobs: TokenLogprobs | None = None
    # For a sequence that gathers them: of each prompt token that follows a position of the chunk.
    prompt_logprobs: list[TokenLogprobs] | None = None
    fault: Fault | None = None
    error: str | None = None  # for the user; set with `fault`
