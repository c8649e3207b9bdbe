"""One sequence's draft while it grows, and the interface of its sources."""

from collections import deque
from collections.abc import Iterable
from typing import Protocol

from warmkv.engine.kv.manager import KVCacheManager
from warmkv.engine.scheduler.sequence import Chunk, Sequence
from warmkv.engine.speculation.acceptance import Acceptance, Guess
from warmkv.engine.speculation.budget import Budget

MAX_DRAFT_TOKENS = 23  # with the row before them, two of the CPU's tallest tiles
SOURCES = ("grammar", "lookup", "model")


class Draft:
    def __init__(
        self, chunk: Chunk, acceptance: Acceptance, kv: KVCacheManager, vocab_size: int
    ) -> None:
        self.chunk, self.sequence = chunk, chunk.sequence
        self.acceptance = acceptance
        self.start = len(self.sequence.tokens)
        self.taken: list[Guess] = []  # each gets a row
        self.tokens: tuple[int, ...] = ()  # theirs
        self.chance = 1.0  # that they are all right
        self.offer: deque[Guess] = deque()  # the likeliest continuation that a source has found
        self._kv, self._vocab_size = kv, vocab_size
        self._limit = min(self.sequence.max_length, kv.next_pause(chunk.lease, chunk.stop))

    @property
    def stop(self) -> int:
        """The position of the next guess."""
        return self.start + len(self.taken)

    @property
    def offer_chance(self) -> float:
        """That the next guess is right, and all before it."""
        return self.chance * self.acceptance.chance(self.offer[0].kind) if self.offer else 0

    @property
    def may_grow(self) -> bool:
        """A row for the answer's last token would sample nothing, and none may end at a pause."""
        return len(self.taken) < MAX_DRAFT_TOKENS and self.stop + 1 < self._limit

    def allowed_tokens(self) -> int:
        """A bit for each token that may come next."""
        if self.sequence.constraint is None:
            return -1
        try:
            mask = self.sequence.constraint.allowed_tokens(self.sequence.output, self.tokens)
        except ValueError:
            return 0  # the request fails only if it really gets here
        return int.from_bytes(mask, "little")

    def consider(self, guesses: Iterable[Guess]) -> None:
        """Make `guesses` the offer, if they begin better."""
        offer, chance = deque(guesses), self.acceptance.chance
        is_likelier = offer and self.chance * chance(offer[0].kind) > self.offer_chance
        if is_likelier and self._allows(offer[0]):
            self.offer = offer

    def take(self, budget: Budget) -> bool:
        """Give the next guess a row, if that pays."""
        chance = self.offer_chance
        if chance < budget.price(self.stop) or self.offer[0].token in self.sequence.stop_tokens:
            return False
        lease = self.chunk.lease
        if self.stop == lease.writable * self._kv.block_size and not self._kv.grow(lease):
            return False  # nobody is preempted for a draft
        budget.add_row(self.stop, chance)
        self.taken.append(guess := self.offer.popleft())
        self.tokens, self.chance = (*self.tokens, guess.token), chance
        if self.offer and not self._allows(self.offer[0]):
            self.offer.clear()
        return True

    def rows(self) -> list[Chunk]:
        sequence, lease = self.sequence, self.chunk.lease
        return [
            Chunk(sequence, lease, at, at + 1, True, self.tokens[: index + 1], guess.kind.source)
            for index, (at, guess) in enumerate(enumerate(self.taken, self.start))
        ]

    def _allows(self, guess: Guess) -> bool:
        return 0 <= guess.token < self._vocab_size and bool(
            self.allowed_tokens() >> guess.token & 1
        )


class DraftSource(Protocol):
    def propose(self, drafts: list[Draft], budget: Budget) -> None:
        """Have any of `drafts` consider what may follow it. Each could still use a good guess."""

    def finish(self, sequence: Sequence) -> None:
        """`sequence` has ended."""
