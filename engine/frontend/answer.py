"""Turns one choice's tokens into text as they arrive, and ends it at a stop string."""

import codecs
from collections.abc import Iterable
from typing import NamedTuple

from warmkv.engine.frontend.markers import unfinished_length
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.scheduler.request import FinishReason, TokenLogprobs, Update
from warmkv.engine.scheduler.sampling_params import SamplingParams

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class ScoredToken(NamedTuple):
    token: int
    logprobs: TokenLogprobs
    offset: int  # characters of the answer before it


class Piece(NamedTuple):
    """What an answer has gained. Only its last piece has a finish reason."""

    text: str
    scored: list[ScoredToken]  # empty unless logprobs were asked for
    finish_reason: FinishReason | None

    @classmethod
    def join(cls, pieces: list["Piece"]) -> "Piece":
        scored = [entry for piece in pieces for entry in piece.scored]
        return cls("".join(piece.text for piece in pieces), scored, pieces[-1].finish_reason)


class Answer:
    """Works token by token, so that no result depends on how updates were batched."""

    def __init__(
        self, tokenizer: Tokenizer, params: SamplingParams, markers: frozenset[int] = frozenset()
    ) -> None:
        """`markers` are special tokens that stay in the text, for a parser."""
        self.tokens: list[int] = []
        self.cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None  # the stop string, or one of `stop_token_ids`
        self.error: str | None = None
        self._params = params
        self._stops = params.stop_strings
        hides = params.skip_special_tokens
        self._spellings = tokenizer.visible_bytes if hides else tokenizer.token_bytes
        self._markers = {token: tokenizer.token_bytes[token] for token in markers}
        self._decoder = Utf8Decoder("replace")  # holds the bytes of an unfinished character
        self._held = ""  # text that may be the beginning of a stop string
        self._length = 0  # characters decoded

    @property
    def has_ended_itself(self) -> bool:
        """With the model's end token, and not by a limit or a stop condition of the request."""
        return self.finish_reason == "stop" and self.stop_reason is None

    def advance(self, updates: Iterable[Update], *, heeds_stops: bool = True) -> Piece:
        """Once the piece has a finish reason, the caller ends the request and calls no more."""
        text, scored = "", []
        for update in updates:
            if not self.tokens:
                self.cached_tokens = update.cached_tokens
                self.prompt_logprobs = update.prompt_logprobs
            self.finish_reason, self.error = update.finish_reason, update.error
            if update.token is not None and update.logprobs is not None:
                scored.append(ScoredToken(update.token, update.logprobs, self._length))
            decoded = self._decode(update.token)
            text += self._release(decoded, heeds_stops) if self._stops else decoded
            if self.finish_reason:
                break
        return Piece(text, scored, self.finish_reason)

    def _decode(self, token: int | None) -> str:
        spelling = b""
        if token is not None:
            self.tokens.append(token)
            if self.finish_reason != "stop" or self._params.include_stop_str_in_output:
                spelling = self._markers.get(token) or self._spellings[token]
            if self.finish_reason == "stop" and token in self._params.stop_token_ids:
                self.stop_reason = token
        text = self._decoder.decode(spelling, final=self.finish_reason is not None)
        self._length += len(text)
        return text

    def _release(self, decoded: str, heeds_stops: bool) -> str:
        text = self._held + decoded
        found = [(text.find(stop), len(stop), stop) for stop in self._stops if stop in text]
        if found and heeds_stops and len(self.tokens) > self._params.min_tokens:
            start, length, self.stop_reason = min(found)
            self.finish_reason = "stop"
            return text[: start + length if self._params.include_stop_str_in_output else start]
        if self.finish_reason:
            return text
        end = len(text) - max(unfinished_length(text, stop) for stop in self._stops)
        self._held = text[end:]
        return text[:end]
