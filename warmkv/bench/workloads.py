"""The load: conversations of random token ids, so that every server does equal work."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

# Inside the vocabulary of every common model, and clear of the special tokens at either end.
TOKEN_IDS = range(1000, 30000)

Body = dict[str, Any]  # of a request to /v1/completions, or with `messages` to the chat route


class Load(Protocol):
    @property
    def sizes(self) -> "Workload":
        """As a saved run states them. Runs can be compared if these are equal."""

    @property
    def requests(self) -> int: ...

    def conversations(self) -> list[Iterator[Body]]:
        """Each user's requests, none of which a server has cached from an earlier call."""


@dataclass(frozen=True)
class Workload:
    users: int  # conversations that run at once
    turns: int  # requests that each user sends, one after another
    system_tokens: int  # a prefix that all users share
    turn_tokens: int  # new prompt tokens in each request
    output_tokens: int
    keeps_history: bool = False  # each prompt begins with the user's last one
    prompts: str | None = None  # only in the sizes of a text workload: a digest of its requests

    @property
    def sizes(self) -> "Workload":
        return self

    @property
    def requests(self) -> int:
        return self.users * self.turns

    def conversations(self) -> list[Iterator[Body]]:
        system = _random_tokens(self.system_tokens)
        return [self._requests(system) for _ in range(self.users)]

    def _requests(self, history: list[int]) -> Iterator[Body]:
        fields = {"max_tokens": self.output_tokens, "temperature": 0, "ignore_eos": True}
        for _ in range(self.turns):
            prompt = history + _random_tokens(self.turn_tokens)
            yield {"prompt": prompt, **fields}
            if self.keeps_history:
                history = prompt


def _random_tokens(count: int) -> list[int]:
    return random.choices(TOKEN_IDS, k=count)


WORKLOADS = {
    "single": Workload(users=1, turns=3, system_tokens=0, turn_tokens=64, output_tokens=128),
    "batch": Workload(users=32, turns=1, system_tokens=0, turn_tokens=64, output_tokens=128),
    "prefill": Workload(users=1, turns=3, system_tokens=0, turn_tokens=2048, output_tokens=1),
    "chat": Workload(
        users=16, turns=3, system_tokens=1024, turn_tokens=64, output_tokens=48, keeps_history=True
    ),
}
WARM_UP = Workload(users=1, turns=1, system_tokens=0, turn_tokens=64, output_tokens=8)
