"""What `LLM` returns. Names and meanings follow vLLM's classes of the same names."""

from dataclasses import dataclass

from warmkv.engine.frontend.answer import Answer, Piece
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.scheduler.request import FinishReason, TokenLogprobs


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a token outside the alternatives that were asked for
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string or token, or what the error was


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # None for a prompt of token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
    system_fingerprint: str = ""  # names the weights that computed it


def completion_output(
    tokenizer: Tokenizer, index: int, answer: Answer, whole: Piece
) -> CompletionOutput:
    scored = whole.scored
    return CompletionOutput(
        index=index,
        text=whole.text,
        token_ids=answer.tokens,
        cumulative_logprob=sum(entry.logprobs.logprob for entry in scored) if scored else None,
        logprobs=[by_token(tokenizer, entry.token, entry.logprobs) for entry in scored] or None,
        finish_reason=answer.finish_reason,
        stop_reason=answer.error or answer.stop_reason,
    )


def by_token(tokenizer: Tokenizer, token: int, logprobs: TokenLogprobs) -> dict[int, Logprob]:
    """The token at a position first, then its alternatives."""
    entries = {token: Logprob(logprobs.logprob, None, tokenizer.label(token))}
    for rank, (other, logprob) in enumerate(logprobs.top, 1):
        entries[other] = Logprob(logprob, rank, tokenizer.label(other))
    return entries
