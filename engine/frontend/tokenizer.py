"""Text to token ids, and token ids to the bytes that they stand for."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable
from functools import partial

from transformers import AutoTokenizer

from warmkv.engine.errors import ContextLengthError, RequestError, StartupError
from warmkv.engine.frontend.control_tokens import ControlTokens
from warmkv.engine.frontend.grammar import GrammarCompiler
from warmkv.engine.frontend.reply_formats import VISIBLE_MARKERS
from warmkv.engine.frontend.token_cache import Scope, TokenCache
from warmkv.engine.models.checkpoint import read_json
from warmkv.engine.models.spec import ModelSpec

MARKER = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")  # what a control token looks like

_CHARS_PER_TOKEN = 8  # more than ordinary text has, which is therefore tokenized only once
_CUT_SLACK_TOKENS = 64  # a cut through a word can add a few tokens


class Tokenizer:
    """Any thread may use it, and `encode` lets the others run."""

    def __init__(self, spec: ModelSpec) -> None:
        folder, name = spec.checkpoint.folder(), spec.checkpoint.name
        self.grammars = GrammarCompiler(spec)
        try:  # transformers applies the fix only to those of Mistral's tokenizers that need it
            self.pretrained = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, mistral_format=False, fix_mistral_regex=True
            )
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise StartupError(f"The tokenizer of {name!r} cannot be used: {error}") from error
        if not self.pretrained.chat_template and (path := folder / "chat_template.json").exists():
            # Some multimodal checkpoints have it only there, for their processor.
            self.pretrained.chat_template = read_json(path).get("chat_template")
        self._encoder = self.pretrained.backend_tokenizer
        self._encoder.no_truncation()
        self._encoder.no_padding()
        self.cache = TokenCache(self._encoder)

        # Both tables are indexed by token. Rows that only pad a model's vocabulary spell nothing.
        vocabulary, added = self.grammars.vocabulary, self.pretrained.added_tokens_decoder
        self.token_bytes = [vocabulary.decode_bytes([t]) for t in range(vocabulary.vocab_size)]
        size = max(spec.vocab_size, max(added, default=0) + 1)
        self.token_bytes += [b""] * (size - len(self.token_bytes))
        self.visible_bytes = self.token_bytes.copy()
        for token, entry in added.items():
            self.token_bytes[token] = self.token_bytes[token] or entry.content.encode()
            hidden = entry.special and entry.content not in VISIBLE_MARKERS
            self.visible_bytes[token] = b"" if hidden else self.token_bytes[token]

    def control_spellings(self, template: str) -> ControlTokens:
        """The special tokens, and the other added markers that `template` writes or reads."""
        spellings = [
            it.content
            for it in self.pretrained.added_tokens_decoder.values()
            if it.special or (MARKER.fullmatch(it.content) and it.content in template)
        ]
        return ControlTokens(self._encoder, spellings)

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool,
        limit: int,
        escaped_by: ControlTokens | None = None,
        namespace: str | None = None,
    ) -> array[int]:
        """Refuses a text of far more than `limit` tokens from its beginning alone.

        With a `namespace`, a beginning that was seen there lately is not tokenized again.
        """
        if escaped_by and not escaped_by.is_escaped(text):
            escaped_by = None
        length = (limit + _CUT_SLACK_TOKENS) * _CHARS_PER_TOKEN
        while length < len(text):
            if len(self._encode(text[:length], False, escaped_by)) > limit + _CUT_SLACK_TOKENS:
                raise ContextLengthError(
                    f"This model's maximum context length is {limit} tokens, but the prompt "
                    f"exceeds that in its first {length} characters.",
                    "prompt",
                )
            length *= 2
        encode = partial(self._encode, escaped_by=escaped_by)
        if namespace is None:
            return array("i", encode(text, add_special_tokens))
        scope = Scope(namespace, is_escaped=escaped_by is not None)
        return self.cache.encode(text, add_special_tokens, encode, scope)

    def beginning(self, text: str, limit: int) -> array[int]:
        """At most `limit` tokens of a text that may be cut short."""
        return array("i", self._encode(text[: limit * _CHARS_PER_TOKEN], False)[:limit])

    def decode(self, tokens: Iterable[int]) -> str:
        text: str = self._encoder.decode(list(tokens), skip_special_tokens=False)
        return text

    def label(self, token: int) -> str:
        """A token's text, or OpenAI's notation for one that is only part of a character."""
        spelling = self.token_bytes[token]
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def control_token(self, text: str) -> int | None:
        """The token for `text`, if it has one that a grammar can only name and not spell."""
        token: int | None = self._encoder.token_to_id(text)
        vocabulary = self.grammars.vocabulary
        known = token is not None and token < vocabulary.vocab_size
        return token if known and vocabulary.is_special_token(token or 0) else None

    def continuation(self, text: str) -> list[int]:
        """The tokens of `text` in mid-answer, where no tokenizer puts a space before it."""
        tokens: list[int] = []
        for piece in filter(None, re.split(f"({MARKER.pattern})", text)):
            token = self.control_token(piece)
            tokens += self.grammars.vocabulary.tokenize_str(piece) if token is None else [token]
        return tokens

    def control_tokens(self, text: str) -> frozenset[int]:
        """Those of the markers in `text`."""
        tokens = map(self.control_token, MARKER.findall(text))
        return frozenset(token for token in tokens if token is not None)

    def _encode(
        self, text: str, add_special_tokens: bool, escaped_by: ControlTokens | None = None
    ) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError("The prompt has half of a surrogate pair.", "prompt") from error
        if escaped_by:
            return escaped_by.encode(text, add_special_tokens)
        # Unlike `encode`, the batch methods release the GIL.
        [encoding] = self._encoder.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        tokens: list[int] = encoding.ids
        return tokens
