"""One choice of a response, as an ordered stream of events that every protocol maps."""

from dataclasses import dataclass, field
from typing import NamedTuple

from warmkv.engine.frontend.answer import Answer, ScoredToken
from warmkv.engine.frontend.arguments import Schema
from warmkv.engine.frontend.reply import Part, Text, extend
from warmkv.engine.frontend.reply_parser import ReplyParser
from warmkv.engine.scheduler.request import Request, Update


@dataclass(slots=True)
class Delta:
    """What a choice has gained. Only its last delta has a finish reason."""

    parts: list[Part] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    scored: list[ScoredToken] = field(default_factory=list)  # if logprobs were asked for
    finish_reason: str | None = None  # "stop", "length" or "tool_calls", unless it has failed

    def add(self, later: "Delta") -> None:
        for part in later.parts:
            extend(self.parts, part)
        self.tokens += later.tokens
        self.scored += later.scored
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

    def advance(self, updates: list[Update]) -> Delta:
        """Token by token, so that no count depends on how updates were batched."""
        delta, answer, parser = Delta(), self.answer, self._parser
        known = len(answer.tokens)
        for update in updates:
            text, scored, reason = answer.advance([update])
            delta.scored += scored
            if parser is None:
                extend(delta.parts, Text(text))
            else:
                was_reasoning = parser.is_reasoning
                for part in parser.feed(text, is_last=reason is not None):
                    extend(delta.parts, part)
                self.reasoning_tokens += was_reasoning or parser.is_reasoning
            if reason:
                has_called = reason == "stop" and parser and parser.calls and not parser.in_call
                self.finish_reason = delta.finish_reason = "tool_calls" if has_called else reason
                break
        delta.tokens = answer.tokens[known:]
        if self._unchecked:
            self._texts += (part.text for part in delta.parts if isinstance(part, Text))
        return delta

    def left_to_check(self) -> tuple[str, Schema] | None:
        """A finished answer and its schema. One that the request itself cut short is let be."""
        if self._unchecked and self.finish_reason == "stop" and self.answer.has_ended_itself:
            return "".join(self._texts), self._unchecked
        return None
