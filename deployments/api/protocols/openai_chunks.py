"""What the responses of chat and text completions share: a list of choices, whole or in chunks."""

import time
from abc import abstractmethod
from functools import cached_property
from typing import ClassVar

from warmkv.deployments.api.choice import Choice, Delta, Usage
from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.jobs import Job
from warmkv.deployments.api.protocols.openai_fields import GenerationBody
from warmkv.deployments.api.requests import Json
from warmkv.deployments.api.writer import Writer, encode_json
from warmkv.engine.frontend.answer import ScoredToken
from warmkv.engine.frontend.outputs import by_token
from warmkv.engine.frontend.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_DONE = "data: [DONE]\n\n"


class ChoicesWriter(Writer):
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, job: Job, body: GenerationBody) -> None:
        super().__init__(job, streams=body.stream)
        self._body = body
        self._begun: set[int] = set()  # choices, by index
        self._head = {
            "id": self.id_prefix + job.id,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": job.model,
        }
        self._closing = ',"usage":null}\n\n' if body.stream_options.include_usage else "}\n\n"

    def set_fingerprint(self, system_fingerprint: str) -> None:
        self._head["system_fingerprint"] = system_fingerprint

    @cached_property
    def _opening(self) -> str:
        """Only the choice differs from chunk to chunk."""
        return f"data: {encode_json(self._head)[:-1]},"

    @abstractmethod
    def _content(self, choice: Choice, delta: Delta, *, is_first: bool, is_whole: bool) -> Json:
        """The fields of an entry in `choices` that are the endpoint's own."""

    def _beside_choices(self) -> Json:
        """What the whole response has there, or the first chunk."""
        return {}

    def events(self, choice: Choice, delta: Delta) -> str:
        is_first, has_ids = choice.index not in self._begun, self._body.return_token_ids
        if not (is_first or delta.parts or delta.scored or delta.finish_reason or has_ids):
            return ""
        fields = {} if self._begun else self._beside_choices()
        self._begun.add(choice.index)
        fields["choices"] = [self._entry(choice, delta, is_first=is_first, is_whole=False)]
        return self._opening + self.encode(fields)[1:-1] + self._closing

    def last_events(self, usage: Usage) -> str:
        if not self._body.stream_options.include_usage:
            return _DONE
        return _event(self._head | {"choices": [], "usage": _usage(usage)}) + _DONE

    def error_events(self, error: ApiError) -> str:
        return _event(error.body) + _DONE

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        entries = [
            self._entry(choice, delta, is_first=True, is_whole=True)
            for choice, delta in zip(self.job.choices, deltas, strict=True)
        ]
        fields = {"object": self.whole_object, "choices": entries, "usage": _usage(usage)}
        return self._head | fields | self._beside_choices()

    def _entry(self, choice: Choice, delta: Delta, *, is_first: bool, is_whole: bool) -> Json:
        content = self._content(choice, delta, is_first=is_first, is_whole=is_whole)
        entry = {"index": choice.index, **content, "finish_reason": delta.finish_reason}
        if delta.finish_reason and choice.answer.stop_reason is not None:
            entry["stop_reason"] = choice.answer.stop_reason
        if self._body.return_token_ids:
            entry["token_ids"] = delta.tokens
        return entry

    def _prompt_fields(self, choice: Choice) -> Json:
        """In vLLM's shapes."""
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = choice.request.prompt.tolist()
        if (count := self._body.prompt_logprobs) is not None:
            pairs = zip(
                choice.request.prompt[1:], choice.answer.prompt_logprobs or (), strict=False
            )
            fields["prompt_logprobs"] = [None] + [
                {
                    str(other): vars(it) | {"logprob": max(it.logprob, LOWEST_LOGPROB)}
                    for other, it in by_token(
                        self.job.tokenizer, token, score._replace(top=score.top[:count])
                    ).items()
                }
                for token, score in pairs
            ]
        return fields


def token_logprobs(tokenizer: Tokenizer, scored: list[ScoredToken]) -> list[Json]:
    """As chat completions and responses have them."""

    def entry(token: int, logprob: float) -> Json:
        return {
            "token": tokenizer.label(token),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(tokenizer.token_bytes[token]),
        }

    return [
        entry(token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top]}
        for token, score, _ in scored
    ]


def _event(data: Json) -> str:
    return f"data: {encode_json(data)}\n\n"


def _usage(usage: Usage) -> Json:
    fields: Json = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    if usage.reasoning_tokens:
        fields["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return fields
