"""Drafts what followed the longest earlier occurrence of a sequence's last tokens.

There is no index: one vectorized pass finds the last token, and each token before it narrows the
candidates down. So a prompt costs nothing until a step has room for drafts.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmkv.engine.kv.namespace import is_anonymous
from warmkv.engine.scheduler.sequence import Sequence
from warmkv.engine.speculation.acceptance import Guess, Kind
from warmkv.engine.speculation.budget import Budget
from warmkv.engine.speculation.draft import MAX_DRAFT_TOKENS, Draft

MAX_MATCH = 32  # tokens; a longer match is no likelier to go on
MAX_CANDIDATES = 4096  # the latest occurrences of the last token
HISTORY_TOKENS = 2**16  # of each namespace
HISTORY_NAMESPACES = 64
_END = -1  # of a text in a history

# By the bits of the match's length: 1, 2 or 3, 4 to 7, and so on.
KINDS = [Kind("lookup", prior) for prior in (0.2, 0.45, 0.65, 0.8, 0.9, 0.95)]

Tokens = NDArray[np.intc]


class Match(NamedTuple):
    length: int
    following: list[int]


class LookupSource:
    """Looks in a request's `prediction`, in its own tokens, and in its namespace's history.

    A history's text would show in the timing of answers, so an anonymous namespace has none.
    """

    def __init__(self, *, keeps_history: bool) -> None:
        self._keeps_history = keeps_history
        self._histories: OrderedDict[str, array[int]] = OrderedDict()  # the latest last

    def propose(self, drafts: list[Draft], budget: Budget) -> None:
        for draft in drafts:
            if not draft.offer:
                own = draft.sequence.tokens + array("i", draft.tokens)
                suffix = _view(own[-MAX_MATCH:])
                matches = (longest_match(_view(text), suffix) for text in self._texts(draft, own))
                length, following = max(matches, key=lambda match: match.length)
                draft.consider(
                    Guess(token, KINDS[min(length + offset, MAX_MATCH).bit_length() - 1])
                    for offset, token in enumerate(following)
                )

    def finish(self, sequence: Sequence) -> None:
        namespace = sequence.request.namespace
        if is_anonymous(namespace) or not (self._keeps_history and sequence.has_started):
            return
        history = self._histories[namespace] = self._histories.pop(namespace, array("i"))
        # A cached prefix came with an earlier request, and would push other text out.
        history += sequence.tokens[max(0, sequence.cached_tokens - MAX_MATCH) :]
        history.append(_END)
        del history[:-HISTORY_TOKENS]
        if len(self._histories) > HISTORY_NAMESPACES:
            self._histories.popitem(last=False)

    def _texts(self, draft: Draft, own: array[int]) -> Iterator[array[int]]:
        """The first wins a tie."""
        request = draft.sequence.request
        if request.prediction:
            yield request.prompt[-MAX_MATCH:] + request.prediction
        yield own
        if history := self._histories.get(request.namespace):
            yield history


def longest_match(text: Tokens, suffix: Tokens) -> Match:
    """Of equally long matches, the last. Its length is 0 if there is none."""
    ends = np.flatnonzero(text[:-1] == suffix[-1])[-MAX_CANDIDATES:]
    ends = ends[text[ends + 1] != _END]
    if not len(ends):
        return Match(0, [])
    length = 1
    while length < len(suffix):
        longer = ends[ends >= length]
        longer = longer[text[longer - length] == suffix[-1 - length]]
        if not len(longer):
            break
        ends, length = longer, length + 1
    following = [*text[ends[-1] + 1 :][: MAX_DRAFT_TOKENS + 1].tolist(), _END]
    return Match(length, following[: following.index(_END)])


def _view(tokens: array[int]) -> Tokens:
    """`tokens` cannot grow while this lives."""
    return np.frombuffer(tokens, np.intc)
