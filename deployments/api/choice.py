"""One choice of a response, as an ordered stream of events that every protocol maps."""

from dataclasses import dataclass, field
from typing import NamedTuple

from warmkv.engine.frontend.answer import Answer, ScoredToken
from warmkv.engine.frontend.object_shapes import Schema
from warmkv.engine.frontend.reply import Part, Text, extend
from warmkv.engine.frontend.reply_parser import ReplyParser
from warmkv.engine.scheduler.request import Request, Update


@dataclass(slots=True)
class Delta:
    """What a choice has gained. Only its last delta has a finish reason."""

    parts: list[Part] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    scored: list[ScoredToken] = field(default_factory=list)  # if logprobs were asked for
    # Those of them that wrote `Text`. Each has the offset of its part, in all the choice's `Text`.
    text_scored: list[ScoredToken] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "length" or "tool_calls", unless it has failed

    def add(self, later: "Delta") -> None:
        for part in later.parts:
            extend(self.parts, part)
        self.tokens += later.tokens
        self.scored += later.scored
        self.text_scored += later.text_scored
        self.finish_reason = later.finish_reason


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # of the prompt's
    completion_tokens: int
    reasoning_tokens: int  # of the completion's


class Choice:
    def __init__(
        self,
        index: int,
        request: Request,
        answer: Answer,
        parser: ReplyParser | None,  # without one, all is text
        unchecked: Schema | None,  # the text's whole schema, where the grammar has only a part
    ) -> None:
        self.index, self.request, self.answer = index, request, answer
        self.finish_reason: str | None = None
        self.reasoning_tokens = 0
        self._parser, self._unchecked = parser, unchecked
        self._texts: list[str] = []  # kept only to be checked
        self._text_length = 0
        self._held: list[ScoredToken] = []  # tokens of which no part has come yet

    @property
    def is_in_call(self) -> bool:
        """Whether the arguments of the last call are incomplete."""
        return self._parser is not None and self._parser.in_call

    def advance(self, updates: list[Update]) -> Delta:
        """Token by token wherever a count could depend on how updates were batched."""
        delta, answer, parser = Delta(), self.answer, self._parser
        known = len(answer.tokens)
        is_plain = (parser is None or parser.is_plain) and updates[0].logprobs is None
        for step in [updates] if is_plain else [[update] for update in updates]:
            # Clients run a call whatever the finish reason, so a stop string must not cut it.
            text, scored, reason = answer.advance(step, heeds_stops=not self.is_in_call)
            delta.scored += scored
            parts: list[Part] = [Text(text)] if text else []
            is_reasoning = False
            if parser:
                is_reasoning = parser.is_reasoning
                parts = parser.feed(text, is_last=reason is not None)
                is_reasoning |= parser.is_reasoning
            self.reasoning_tokens += is_reasoning
            if scored:
                self._held += scored if text or not reason else []  # an end token writes nothing
                delta.text_scored += self._behind_text(parts, is_reasoning)
            for part in parts:
                extend(delta.parts, part)
            if reason:
                has_called = reason == "stop" and parser and parser.calls and not parser.in_call
                self.finish_reason = delta.finish_reason = "tool_calls" if has_called else reason
                break
        delta.tokens = answer.tokens[known:]
        if self._unchecked:
            self._texts += (part.text for part in delta.parts if isinstance(part, Text))
        return delta

    def _behind_text(self, parts: list[Part], is_reasoning: bool) -> list[ScoredToken]:
        """The held tokens, if they have become text and not reasoning or a call."""
        held, start = self._held, self._text_length
        if parts or is_reasoning:
            self._held = []
        self._text_length += sum(len(part.text) for part in parts if isinstance(part, Text))
        return [it._replace(offset=start) for it in held] if self._text_length > start else []

    def left_to_check(self) -> tuple[str, Schema] | None:
        """A finished answer and its schema. One that the request itself cut short is let be."""
        if self._unchecked and self.finish_reason == "stop" and self.answer.has_ended_itself:
            return "".join(self._texts), self._unchecked
        return None
