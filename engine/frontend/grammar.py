"""Grammars as token masks, by llguidance. Replicas run this, so it imports no transformers."""

from __future__ import annotations

import json
import re
import threading
from array import array
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from warmkv.engine.errors import RequestError, StartupError
from warmkv.engine.models.checkpoint import read_json
from warmkv.engine.models.spec import ModelSpec

CACHED_GRAMMARS = 32
_LIMITS = LLParserLimits(
    verbose_errors=False,  # a verbose error quotes the answer so far
    max_items_in_row=5000,  # an optional property takes four
)
# llguidance recurses along a schema's `$ref`s, and an overflow would end the whole process.
_STACK_BYTES = 2**29  # only what is used takes memory
_STACK_SIZE_LOCK = threading.Lock()


class GrammarConstraint:
    """Follows one answer through a grammar, from its first token or from any later one.

    A draft gets a copy of the matcher. After `rollback`, llguidance 1.9 can return a stale mask.
    """

    def __init__(self, matcher: LLMatcher, spec: ModelSpec) -> None:
        self._matcher = matcher
        self._end_tokens = spec.end_tokens
        self._consumed = 0
        # Both are by draft, and hold until the output grows.
        self._masks: dict[tuple[int, ...], bytes] = {}  # needed to draft, and again to sample
        self._copies: dict[tuple[int, ...], LLMatcher] = {}

    def allowed_tokens(self, output: array[int], draft: tuple[int, ...] = ()) -> bytes:
        if len(output) > self._consumed:
            self._consume(self._matcher, output[self._consumed :])
            self._consumed, self._masks, self._copies = len(output), {}, {}
        if draft not in self._masks:
            matcher = self._after(draft) if draft else self._matcher
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                cause = matcher.get_error()
                raise ValueError(f"The answer could not be held to its schema: {cause}")
            self._masks[draft] = mask
        return self._masks[draft]

    def _after(self, draft: tuple[int, ...]) -> LLMatcher:
        shorter = self._copies.pop(draft[:-1], None)
        matcher = self._copies[draft] = shorter or self._matcher.deep_copy()
        self._consume(matcher, draft[-1:] if shorter else draft)
        return matcher

    def _consume(self, matcher: LLMatcher, tokens: Iterable[int]) -> None:
        for token in tokens:
            # Under `ignore_eos` many end tokens follow a complete answer. A matcher takes one.
            if not (token in self._end_tokens and matcher.is_stopped()):
                matcher.consume_token(token)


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
        matcher = self._compile_once(grammar, tenant).deep_copy()
        matcher.compute_bitmask()
        if matcher.is_error():  # copies share a lexer, and earlier answers have used up its states
            self._compile_once.cache_clear()
            matcher = self._compile_once(grammar, tenant).deep_copy()
        return GrammarConstraint(matcher, self._spec)

    def _compile(self, grammar: str, _tenant: str) -> LLMatcher:
        def build() -> LLMatcher:
            matcher = LLMatcher(self.vocabulary, grammar, log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()  # the first can take seconds, so the step loop is spared it
            return matcher

        matcher = _on_large_stack(build)
        if matcher.is_error():
            cause = failure_cause(matcher.get_error())
            raise RequestError(f"The schema cannot be enforced: {cause}")
        return matcher


def failure_cause(error: str) -> str:
    """Without the place in the grammar and the lines of it, which the user did not write."""
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error)
    lines = re.split(r"\n *\d+ \| ", cause, maxsplit=1)[0].splitlines()
    return " ".join(line.strip() for line in lines if line.strip(" ^"))


def _on_large_stack(build: Callable[[], LLMatcher]) -> LLMatcher:
    with ThreadPoolExecutor(1) as thread:
        with _STACK_SIZE_LOCK:  # the size is one setting for the whole process
            usual = threading.stack_size(_STACK_BYTES)
            try:
                matcher = thread.submit(build)
            finally:
                threading.stack_size(usual)
        return matcher.result()
