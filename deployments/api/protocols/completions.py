"""OpenAI's text completions."""

from typing import Annotated, TypeVar, cast

from pydantic import Field

from warmkv.deployments.api.choice import Choice, Delta
from warmkv.deployments.api.jobs import Job, ServedModel
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.protocols.openai_chunks import LOWEST_LOGPROB, ChoicesWriter
from warmkv.deployments.api.protocols.openai_fields import Alternatives, GenerationBody
from warmkv.deployments.api.requests import Json
from warmkv.deployments.api.schemas import Tokens
from warmkv.deployments.api.settings import MAX_STREAMS_PER_REQUEST
from warmkv.engine.frontend.answer import Utf8Decoder
from warmkv.engine.frontend.reply import Text
from warmkv.engine.scheduler.request import TokenLogprobs
from warmkv.engine.scheduler.sampling_params import SamplingParams

T = TypeVar("T")

Prompts = Annotated[list[T], Field(max_length=MAX_STREAMS_PER_REQUEST, fail_fast=True)]
Position = tuple[int, TokenLogprobs | None, int]  # token, its logprobs, its offset in the text


class CompletionBody(GenerationBody):
    prompt: Annotated[
        str | Tokens | Prompts[str] | Prompts[Tokens], Field(union_mode="left_to_right")
    ]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True


def prepare(model: ServedModel, body: CompletionBody, outcome: Outcome) -> "CompletionWriter":
    is_one = isinstance(body.prompt, str) or not body.prompt or type(body.prompt[0]) is int
    given = cast("list[str | list[int]]", [body.prompt] if is_one else body.prompt)
    default_length = max(SamplingParams.max_tokens or 0, body.min_tokens)
    alternatives = body.prompt_logprobs, body.logprobs if body.echo else None
    options = body.options(
        max_tokens=default_length if body.max_tokens is None else body.max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=max((it for it in alternatives if it is not None), default=None),
    )
    job, echoes = model.completion(given, options, outcome), [""] * len(given)
    if body.echo:
        echoes = [
            text
            if isinstance(text, str) and not options.truncation
            else model.tokenizer.decode(choice.request.prompt)
            for text, choice in zip(given, job.choices[:: body.n], strict=True)
        ]
    return CompletionWriter(job, body, echoes)


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    chunk_object = whole_object = "text_completion"

    def __init__(self, job: Job, body: CompletionBody, echoes: list[str]) -> None:
        super().__init__(job, body)
        self._echoes = echoes  # by prompt

    def _content(self, choice: Choice, delta: Delta, *, is_first: bool, is_whole: bool) -> Json:
        echo, logprobs = self._echoes[choice.index // self.job.params.n], None
        text = "".join(part.text for part in delta.parts if isinstance(part, Text))
        if self.job.params.logprobs is not None:
            positions = self._prompt_positions(choice, echo) if is_first and self._body.echo else []
            positions += [(token, score, len(echo) + at) for token, score, at in delta.scored]
            logprobs = self._logprobs(positions)
        if not is_first:
            return {"text": text, "logprobs": logprobs}
        return {"text": echo + text, "logprobs": logprobs, **self._prompt_fields(choice)}

    def _logprobs(self, positions: list[Position]) -> Json:
        return {
            "tokens": [self.job.tokenizer.label(token) for token, _, _ in positions],
            "token_logprobs": [score and score.logprob for _, score, _ in positions],
            "top_logprobs": [score and self._top(token, score) for token, score, _ in positions],
            "text_offset": [offset for _, _, offset in positions],
        }

    def _prompt_positions(self, choice: Choice, echo: str) -> list[Position]:
        positions: list[Position] = []
        decoder, offset, tokenizer = Utf8Decoder("replace"), 0, self.job.tokenizer
        scores = [None, *(choice.answer.prompt_logprobs or ())]
        for token, score in zip(choice.request.prompt, scores, strict=True):
            positions.append((token, score, offset))
            text = decoder.decode(tokenizer.token_bytes[token])
            # The tokenizer may have put a start token or a space before the text that is echoed.
            if echo.startswith(text, offset):
                offset += len(text)
            elif echo.startswith(text.removeprefix(" "), offset):
                offset += len(text) - 1
        return positions

    def _top(self, token: int, score: TokenLogprobs) -> dict[str, float]:
        """The alternatives, and the token itself even if it is none of them."""
        top: dict[str, float] = {}
        for other, logprob in (*score.top[: self.job.params.logprobs], (token, score.logprob)):
            top.setdefault(self.job.tokenizer.label(other), max(logprob, LOWEST_LOGPROB))
        return top
