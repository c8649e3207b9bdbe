"""The logprobs of recently scored prompts, so that a context that several share is scored once.

The pool has a prefix's KV but no logits. Whoever has its logprobs too tells the engine so, in
`Request.known_scores`, and the prefix is then an ordinary hit.
"""

from __future__ import annotations

from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from warmkv.engine.errors import WeightsChangedError
from warmkv.engine.kv.namespace import tenant_of
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.request import Request, TokenLogprobs, Update

MAX_CACHED_LOGPROBS = 2**19  # of about 100 bytes each
MAX_UNFINISHED = 1024  # further prompts are scored whole, and wait for no other
_STRIDE = 16  # tokens between the places at which prompts are compared

Key = tuple[int, int]  # how many alternatives, and the hash of a prefix


class Scoring:
    """One request's prompt. Once `source` has ended, send `remainder` to an engine."""

    def __init__(self, request: Request, keys: list[Key], source: Scoring | None) -> None:
        self.prompt, self.namespace, self.keys = request.prompt, request.namespace, keys
        self.source = source
        self.size = len(request.prompt) * (1 + (request.params.prompt_logprobs or 0))
        self.scores: list[TokenLogprobs] = []
        self.weights = ""  # the version that gave them, if an engine has said so
        self.ended = Future[None]()
        self.ended.set_running_or_notify_cancel()  # so that no waiter can cancel it

    def remainder(self, request: Request) -> Request:
        source, self.source = self.source, None
        if source and source.namespace == self.namespace:  # the hash finds it; this proves it
            length = min(len(self.prompt), len(source.prompt))
            differs = np.not_equal(self.prompt[:length], source.prompt[:length])
            shared = int(differs.argmax()) if differs.any() else length
            self.scores, self.weights = source.scores[: max(shared - 1, 0)], source.weights
        return replace(request, known_scores=len(self.scores))


class ScoreCache:
    """A prompt waits only for an earlier one, so no two wait for each other."""

    def __init__(self) -> None:
        self._by_prefix: dict[Key, Scoring] = {}
        self._unfinished: set[Scoring] = set()
        self._finished = OrderedDict[Scoring, None]()  # oldest first
        self._size = 0

    def begin(self, request: Request) -> Scoring:
        """Follow this with `end`, whatever becomes of the request."""
        if len(self._unfinished) >= MAX_UNFINISHED:
            return Scoring(request, [], None)
        prompt, alternatives = request.prompt, request.params.prompt_logprobs or 0
        chains = (TokenChain(prompt, it, request.namespace) for it in (_STRIDE, len(prompt) or 1))
        keys = [(alternatives, it) for chain in chains for it in chain.hashes]
        source = next(filter(None, map(self._by_prefix.get, reversed(keys))), None)
        self._unfinished.add(scoring := Scoring(request, keys, source))
        for key in keys:
            self._by_prefix.setdefault(key, scoring)
        return scoring

    def end(self, scoring: Scoring, first: Update | None) -> None:
        """Completes the prompt logprobs in the request's `first` update. It acts only once."""
        if scoring.ended.done():
            return
        if first and first.origin:
            # Replicas differ if their folder was overwritten between their starts.
            if scoring.scores and scoring.weights != first.origin.weights:
                for stale in [it for it in self._finished if it.weights == scoring.weights]:
                    self._drop(stale)
                raise WeightsChangedError
            scoring.weights = first.origin.weights
        self._unfinished.discard(scoring)
        scoring.source = None
        scores = scoring.scores + (first.prompt_logprobs or [] if first else [])
        if first and len(scores) == len(scoring.prompt) - 1:
            first.prompt_logprobs = scoring.scores = scores
            self._keep(scoring)
        else:
            self._unlist(scoring)
        scoring.ended.set_result(None)

    def forget(self, tenant: str) -> bool:
        """Drop the tenant's prompts. False if some are being scored, and therefore stay."""
        namespaces = {it.namespace for it in (*self._finished, *self._unfinished)}
        own = {it for it in namespaces if tenant_of(it) == tenant}
        for scoring in [it for it in self._finished if it.namespace in own]:
            self._drop(scoring)
        return all(it.namespace not in own for it in self._unfinished)

    def _keep(self, scoring: Scoring) -> None:
        self._by_prefix.update(dict.fromkeys(scoring.keys, scoring))
        self._finished[scoring] = None
        self._size += scoring.size
        while self._size > MAX_CACHED_LOGPROBS:
            self._drop(next(iter(self._finished)))

    def _drop(self, scoring: Scoring) -> None:
        del self._finished[scoring]
        self._size -= scoring.size
        self._unlist(scoring)

    def _unlist(self, scoring: Scoring) -> None:
        for key in scoring.keys:
            if self._by_prefix.get(key) is scoring:
                del self._by_prefix[key]
