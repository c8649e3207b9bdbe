"""Grammars as token masks, by llguidance. Replicas run this, so it imports no transformers."""

from __future__ import annotations

import json
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from warmkv.engine.errors import RequestError, StartupError
from warmkv.engine.models.checkpoint import read_json
from warmkv.engine.models.spec import ModelSpec

CACHED_GRAMMARS = 32
KEPT_MASKS = 32  # a draft's masks are needed again when its rows are sampled
_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the answer so far
# llguidance recurses along a schema's `$ref`s, and an overflow would end the whole process.
_STACK_BYTES = 2**29  # only what is used takes memory
_STACK_SIZE_LOCK = threading.Lock()


class GrammarConstraint:
    """Follows one answer through a grammar, from any token on, and back out of a draft."""

    def __init__(self, start: LLMatcher, spec: ModelSpec) -> None:
        self._start, self._end_tokens = start, spec.end_tokens
        self._restart()

    def allowed_tokens(self, output: array[int]) -> bytes:
        common = min(len(output), len(self._output))
        while output[:common] != self._output[:common]:
            common -= 1
        if common == len(output) and common in self._masks:
            return self._masks[common]
        self._roll_back(common)
        matcher = self._matcher
        for token in output[len(self._output) :]:
            # Under `ignore_eos` many end tokens follow a complete answer. A matcher takes one.
            self._consumed.append(not (token in self._end_tokens and matcher.is_stopped()))
            self._output.append(token)
            if self._consumed[-1]:
                matcher.consume_token(token)
        mask = self._masks[len(output)] = matcher.compute_bitmask()
        if matcher.is_error():
            self._restart()  # a matcher never recovers, but the cause may be a draft
            raise ValueError(f"The answer could not be held to its schema: {matcher.get_error()}")
        return mask

    def _restart(self) -> None:
        self._matcher = self._start.deep_copy()
        self._output = array("i")
        self._consumed: list[bool] = []  # for each token of `_output`
        self._masks: dict[int, bytes] = {}  # after the latest few of them, by their number

    def _roll_back(self, length: int) -> None:
        tokens = sum(self._consumed[length:])
        del self._output[length:], self._consumed[length:]
        self._masks = {at: it for at, it in self._masks.items() if 0 <= length - at < KEPT_MASKS}
        if tokens and not self._matcher.rollback(tokens):
            self._restart()


class GrammarCompiler:
    """Turns `Request.grammar` into a constraint."""

    def __init__(self, spec: ModelSpec) -> None:
        """Holds the GIL while it reads the tokenizer, so make it before there are streams."""
        folder, name = spec.checkpoint.folder(), spec.checkpoint.name
        if not (folder / "tokenizer.json").exists():
            raise StartupError(f"Model {name!r} has no tokenizer.json.")
        # llguidance would pad or cut the text that a grammar forces.
        plain = {"padding": None, "truncation": None}
        source = json.dumps(read_json(folder / "tokenizer.json") | plain)
        try:
            self.vocabulary = LLTokenizer(source, eos_token=sorted(spec.end_tokens) or None)
        except ValueError as error:
            raise StartupError(f"The tokenizer of {name!r} cannot be used: {error}") from error
        self._spec = spec
        self._compile_once = lru_cache(CACHED_GRAMMARS)(self._compile)

    def __call__(self, grammar: str, tenant: str = "") -> GrammarConstraint:
        """May take long, so call it on a thread. Raises `RequestError` for a bad grammar.

        Tenants share nothing here, or a quick answer would betray another's schema.
        """
        return GrammarConstraint(self._compile_once(grammar, tenant), self._spec)

    def _compile(self, grammar: str, _tenant: str) -> LLMatcher:
        def build() -> LLMatcher:
            matcher = LLMatcher(self.vocabulary, grammar, log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()  # the first can take seconds, so the step loop is spared it
            return matcher

        matcher = _on_large_stack(build)
        if matcher.is_error():
            # The lines after the first quote the grammar, which the user did not write.
            cause = matcher.get_error().partition("\n")[0]
            raise RequestError(f"The schema cannot be enforced: {cause}")
        return matcher


def _on_large_stack(build: Callable[[], LLMatcher]) -> LLMatcher:
    with ThreadPoolExecutor(1) as thread:
        with _STACK_SIZE_LOCK:  # the size is one setting for the whole process
            usual = threading.stack_size(_STACK_BYTES)
            try:
                matcher = thread.submit(build)
            finally:
                threading.stack_size(usual)
        return matcher.result()
