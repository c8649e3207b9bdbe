"""The tokens of recent prompts, so that a conversation's earlier turns are not tokenized again.

A tokenizer first splits a text at its added tokens, and takes each part through its other stages
alone. So a text that is cut just before such a token has the tokens of its two halves, whatever the
normalizer, pre-tokenizer and model. Cuts go only where that is certain.
"""

from __future__ import annotations

import re
import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from warmkv.engine.frontend.control_tokens import BRACKETED
from warmkv.engine.kv.namespace import tenant_of

MAX_CACHED_BYTES = 128 * 2**20  # about 300 conversations of 50,000 tokens
MIN_PIECE_CHARS = 512  # a shorter one is not worth an entry, and joins the next
_ENTRY_BYTES = 300  # for the key and its place in the dictionary

_BRACKETED = re.compile(BRACKETED)
_INNER_OPENER = re.compile(r"(?<=.)[<\[]", re.DOTALL)

Encode = Callable[[str, bool], list[int]]  # takes a text, and whether to add special tokens


class Scope(NamedTuple):
    namespace: str
    is_escaped: bool  # then another tokenizer is used


Key = tuple[Scope, str]  # the second is a piece of a prompt


class TokenCache:
    """Any thread may use it. A hit shows in the timing, so namespaces share nothing."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._separators = _separators(tokenizer)
        self._separator_ids = np.array(list(self._separators.values()), np.intc)
        self._frame = _frame(tokenizer, min(self._separators)) if self._separators else None
        self._lock = threading.Lock()
        self._pieces = OrderedDict[Key, "array[int]"]()  # least recently used first
        self.size_bytes = 0

    def encode(
        self, text: str, add_special_tokens: bool, encode: Encode, scope: Scope
    ) -> array[int]:
        """What `encode` would return for all of `text`. It is given only the end that is new."""
        if self._frame is None or len(text) <= MIN_PIECE_CHARS:
            return array("i", encode(text, add_special_tokens))
        found = _BRACKETED.finditer(text)
        separators = [it.start() for it in found if it[0] in self._separators]
        cuts = [0, *_spaced(separators)]
        keys = [(scope, text[start:stop]) for start, stop in pairwise(cuts)]
        tokens, known = self._look_up(keys)
        rest = array("i", encode(text[cuts[known] :], False))
        new = [it for it in separators if it >= cuts[known]]
        places = np.flatnonzero(np.isin(rest, self._separator_ids)).tolist()
        # There are more if the model also spells a separator, as it does `<unk>`.
        if len(places) == len(new):
            place_of = dict(zip(new, places, strict=True))
            bounds = pairwise([0, *(place_of[cut] for cut in cuts[known + 1 :])])
            self._keep(keys, known, [rest[start:stop] for start, stop in bounds])
        before, after = self._frame
        return before + tokens + rest + after if add_special_tokens else tokens + rest

    def forget(self, tenant: str) -> None:
        with self._lock:
            scopes = {scope for scope, _ in self._pieces}
            own = {it for it in scopes if tenant_of(it.namespace) == tenant}
            for key in [key for key in self._pieces if key[0] in own]:
                self.size_bytes -= _size_bytes(key, self._pieces.pop(key))

    def _look_up(self, keys: list[Key]) -> tuple[array[int], int]:
        """The tokens of the leading pieces that are here, and how many pieces those are."""
        tokens = array("i")
        with self._lock:
            for index, key in enumerate(keys):
                if (piece := self._pieces.get(key)) is None:
                    return tokens, index
                tokens += piece
        return tokens, len(keys)

    def _keep(self, keys: list[Key], known: int, pieces: list[array[int]]) -> None:
        with self._lock:
            for key, piece in zip(keys[known:], pieces, strict=True):
                if self._pieces.setdefault(key, piece) is piece:
                    self.size_bytes += _size_bytes(key, piece)
            for key in reversed(keys):  # so that a prompt is evicted from its end
                if key in self._pieces:
                    self._pieces.move_to_end(key)
            while self.size_bytes > MAX_CACHED_BYTES:
                self.size_bytes -= _size_bytes(*self._pieces.popitem(last=False))


def _separators(tokenizer: Tokenizer) -> dict[str, int]:
    """The added tokens at which the tokenizer splits wherever a text spells them, with their ids.

    Not one that is looked for only after normalizing, that depends on or swallows what precedes it,
    or that another added token may overlap.
    """
    added = tokenizer.get_added_tokens_decoder()
    overlapped = set()
    for spelling in (it.content for it in added.values()):
        if (start := _BRACKETED.match(spelling)) and start[0] != spelling:
            overlapped.add(start[0])
        for opener in _INNER_OPENER.finditer(spelling):
            if not (inner := _BRACKETED.match(spelling, opener.start())):
                return {}  # it may end in the beginning of any
            overlapped.add(inner[0])
    return {
        it.content: token
        for token, it in added.items()
        if _BRACKETED.fullmatch(it.content)
        and it.content not in overlapped
        and not (it.normalized or it.lstrip or it.single_word)
        and not (it.special and tokenizer.encode_special_tokens)
    }


def _frame(tokenizer: Tokenizer, separator: str) -> tuple[array[int], array[int]] | None:
    """The special tokens that go before and after any text, if adding them does no more."""
    probe = tokenizer.encode(separator, add_special_tokens=True)
    if probe.special_tokens_mask.count(0) != 1:
        return None
    place = probe.special_tokens_mask.index(0)
    return array("i", probe.ids[:place]), array("i", probe.ids[place + 1 :])


def _spaced(places: list[int]) -> Iterator[int]:
    """Chosen from the left, so that a prompt's cuts stay where they are as it grows."""
    last = 0
    for place in places:
        if place - last >= MIN_PIECE_CHARS:
            yield (last := place)


def _size_bytes(key: Key, piece: array[int]) -> int:
    scope, text = key
    return sum(map(sys.getsizeof, (scope.namespace, text, piece))) + _ENTRY_BYTES
