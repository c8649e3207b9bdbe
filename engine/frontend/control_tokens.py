"""Keeps text that spells a control token from becoming one.

`escape` breaks each such spelling with a secret mark, so that it passes through a chat template as
text. `encode` then gives the template's own control tokens secret names, takes the marks out, and
tokenizes with a twin of the tokenizer that knows those tokens by their secret names only.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

# Looking each match up is quicker than a pattern of a thousand tokens.
BRACKETED = r"<[^<>\[\]]{1,64}>|\[[^<>\[\]]{1,64}\]"


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, spellings: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._mark = secrets.token_hex(12)
        secret = secrets.token_hex(12)
        self._names = {it: f"<{secret}{n}>" for n, it in enumerate(spellings) if len(it) > 1}
        others = [it for it in self._names if not re.fullmatch(BRACKETED, it)]
        patterns = map(re.escape, sorted(others, key=len, reverse=True))
        self._candidates = re.compile("|".join([*patterns, BRACKETED]))

    def escape(self, text: str) -> str:
        return self._candidates.sub(
            lambda it: it[0][0] + self._mark + it[0][1:] if it[0] in self._names else it[0], text
        )

    def escape_all(self, data: Any) -> Any:
        """A copy of JSON data, with its keys and strings escaped."""
        if isinstance(data, Mapping):
            return {self.escape_all(key): self.escape_all(it) for key, it in data.items()}
        if isinstance(data, list):
            return list(map(self.escape_all, data))
        return self.escape(data) if isinstance(data, str) else data

    def unescape(self, text: str) -> str:
        return text.replace(self._mark, "")

    def is_escaped(self, text: str) -> bool:
        return self._mark in text

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        renamed = self._candidates.sub(lambda it: self._names.get(it[0], it[0]), text)
        twin, true_ids = self._twin
        [encoding] = twin.encode_batch_fast(
            [self.unescape(renamed)], add_special_tokens=add_special_tokens
        )
        # The tokens that a post-processor adds have their true ids already.
        pairs = zip(encoding.ids, encoding.special_tokens_mask, strict=True)
        return [token if is_added else true_ids.get(token, token) for token, is_added in pairs]

    @cached_property
    def _twin(self) -> tuple[Tokenizer, dict[int, int]]:
        """It shares the vocabulary's memory. Its added tokens have other ids."""
        original = self._tokenizer
        twin, added = Tokenizer(original.model), {}
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(twin, stage, getattr(original, stage))
        for token, it in original.get_added_tokens_decoder().items():
            added[token] = AddedToken(
                self._names.get(it.content, it.content),
                single_word=it.single_word,
                lstrip=it.lstrip,
                rstrip=it.rstrip,
                normalized=it.normalized,
            )
        twin.add_tokens(list(added.values()))
        ids = {it.content: token for token, it in twin.get_added_tokens_decoder().items()}
        return twin, {ids[it.content]: token for token, it in added.items()}
