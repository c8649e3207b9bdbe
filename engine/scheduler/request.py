"""What goes into an engine and what comes out: token ids, settings and logprobs, never text."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from warmkv.engine.errors import ContextLengthError, RequestError
from warmkv.engine.kv.namespace import under_weights
from warmkv.engine.kv.reuse import Outlook
from warmkv.engine.kv.token_chain import NEVER_SEEN, TokenChain
from warmkv.engine.scheduler.sampling_params import SamplingParams

FinishReason = Literal["stop", "length", "abort", "error"]


class ThinkingBudget(NamedTuple):
    """An answer that is still reasoning after `tokens` goes on with `closing`."""

    tokens: int
    opener: bytes  # with which a reasoning answer begins; empty if the prompt has it
    closer: bytes
    closing: tuple[int, ...]  # the closer's tokens
    markers: tuple[tuple[int, bytes], ...]  # the control tokens in both, and their text


class TokenRules(NamedTuple):
    """What restricts an answer's tokens, beside a grammar."""

    allowed: bytes | None = None  # one bit a token, lowest bit first
    banned: tuple[tuple[int, ...], ...] = ()  # runs of tokens that are never completed
    thinking: ThinkingBudget | None = None


class Adapter(NamedTuple):
    """One version of a LoRA adapter. An engine computes with this content, or not at all."""

    name: str
    digest: str
    size_bytes: int
    source: str  # a folder, or with `commit` a repository on the hub; never a client's text
    commit: str | None = None
    rank: int = 0  # the greatest of any module


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One choice of one prompt, with all that any engine needs to produce or continue it."""

    id: str
    prompt: array[int]  # of type "i"
    params: SamplingParams
    seed: int = 0  # `params.seed`, or one that the caller drew
    choice: int = 0
    response: str = ""  # the same for all requests that make up one response
    tenant: str = ""  # the scheduler shares its slots fairly between tenants
    namespace: str = ""  # only requests with equal namespaces share blocks
    weights: str = ""  # the one version that may compute it; empty for the one loaded at start
    adapter: Adapter | None = None  # its digest must be in the namespace
    priority: int = 0  # among a tenant's waiting requests, the lowest starts first
    grammar: str | None = None
    rules: TokenRules | None = None
    known_scores: int = 0  # leading prompt logprobs that the caller has, and is not sent again
    stable_tokens: int | None = None  # of the prompt: a chat's next turn may rewrite the rest
    prediction: array[int] | None = None  # text that the answer may repeat
    output: tuple[int, ...] = ()  # tokens that another engine already generated
    outlook: Outlook | None = None  # from an ingress
    arrived_at: float = 0.0  # at the replica, by that process's `time.monotonic`

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    def pinned(self, weights: str) -> Request:
        """All that keeps KV or scores goes by the namespace, so that names the weights too."""
        if not weights:
            return self
        return replace(self, weights=weights, namespace=under_weights(self.namespace, weights))

    def known_tokens(self) -> array[int]:
        return self.prompt + array("i", self.output)

    def chain(self, block_size: int) -> TokenChain:
        classes = self.outlook.classes if self.outlook else NEVER_SEEN
        return TokenChain(self.known_tokens(), block_size, self.namespace, classes)

    @property
    def likely_prefixes(self) -> tuple[int, ...]:
        """The lengths from which later prompts are likely to go on."""
        return len(self.prompt) - 1, self.stable_tokens or 0

    @property
    def scores_prompt(self) -> bool:
        """A resumed request's first engine has done that."""
        is_known = 0 < self.known_scores == len(self.prompt) - 1
        return self.params.prompt_logprobs is not None and not self.output and not is_known

    def reusable_blocks(self, block_size: int) -> int:
        """Before it has run."""
        scored = self.known_scores if self.scores_prompt else None
        return reusable_blocks(self.length, scored, block_size)


def reusable_blocks(tokens: int, scored: int | None, block_size: int) -> int:
    """How many leading blocks may come from the cache, which has KV but no logits.

    Logits are needed of the last token, and in a prompt that is being scored, of all from `scored`.
    """
    return (tokens - 1 if scored is None else scored) // block_size


class TokenLogprobs(NamedTuple):
    """The model's own distribution at one position, before penalties, masks and temperature."""

    logprob: float  # of the token that stands at this position
    top: tuple[tuple[int, float], ...]  # (token, logprob), likeliest first


class Origin(NamedTuple):
    """How an engine came to its first update for a request."""

    weights: str  # the version that computes the answer, also if it was loaded at start
    queued_s: float  # from its arrival to its first step
    prefill_s: float


@dataclass(slots=True)
class Update:
    """One request's progress in one step. Its last update, and no other, has a finish reason."""

    request_id: str
    cached_tokens: int
    token: int | None = None
    logprobs: TokenLogprobs | None = None
    # On the first update only: one entry for each prompt token but the first and the known.
    prompt_logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None
    is_requests_fault: bool = False  # `error` follows from its own grammar or rules
    is_first: bool = False  # whether `token` is the first that this engine sampled for the request
    origin: Origin | None = None  # on the first update of an `AsyncEngine`'s stream only

    def __reduce__(self) -> tuple[Any, ...]:
        """One is pickled for each token of a fleet, and by field name that is much slower."""
        return Update, _values_of_update(self)


_values_of_update = attrgetter(*(it.name for it in fields(Update)))


@dataclass(frozen=True, slots=True)
class TokenLimits:
    """What a model accepts and where it stops."""

    vocab_size: int
    max_model_len: int
    end_tokens: frozenset[int] = frozenset()

    def stop_tokens(self, params: SamplingParams) -> frozenset[int]:
        return frozenset(params.stop_token_ids).union(() if params.ignore_eos else self.end_tokens)

    def check(self, request: Request) -> None:
        """Raise `RequestError` unless an engine with these limits can serve `request`."""
        prompt, params = request.prompt, request.params
        if not prompt:
            raise RequestError("The prompt is empty.", "prompt")
        room_needed = request.length + (params.max_tokens != 0)
        if room_needed > self.max_model_len:
            raise ContextLengthError(
                f"This model's maximum context length is {self.max_model_len} tokens, prompt and "
                f"answer together, but the prompt has {len(prompt)}.",
                "prompt",
            )
        for name, tokens in (
            ("prompt", prompt),
            ("output", request.output),
            ("stop_token_ids", params.stop_token_ids),
            ("logit_bias", params.logit_bias),
            ("allowed_token_ids", params.allowed_token_ids),
        ):
            if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
                raise RequestError(
                    f"Token ids in {name} must be from 0 to {self.vocab_size - 1}.", name
                )
