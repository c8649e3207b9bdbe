"""Collects the rules of one grammar, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Sequence

from warmkv.engine.errors import RequestError
from warmkv.engine.frontend.object_shapes import Schema
from warmkv.engine.frontend.tokenizer import MARKER, Tokenizer

MAX_GRAMMAR_CHARS = 256 * 2**10

# Given free white space, a model can go on with it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY = "/(?s:.*)/"


class Rules:
    """Its methods return an expression that may stand in a rule."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: dict[str, str] = {}
        self._shared: dict[str, str] = {}  # names by body, since equal lexemes would compete
        self._length = 0
        self.unenforced: set[str] = set()  # the schemas' keywords that no rule expresses

    def grammar(self, start: str) -> str:
        return "".join(
            f"{name}: {body}\n" for name, body in ({"start": start} | self._rules).items()
        )

    def reserve(self) -> str:
        """A name for a rule that refers to itself."""
        self._rules[name := f"rule_{len(self._rules)}"] = ""
        return name

    def define(self, name: str, body: str) -> str:
        self._length += len(body)
        if self._length > MAX_GRAMMAR_CHARS:
            raise RequestError(f"Schemas may have {MAX_GRAMMAR_CHARS} characters in all.")
        self._rules[name] = body.strip() or '""'
        return name

    def add(self, body: str) -> str:
        if body not in self._shared:
            self._shared[body] = self.define(self.reserve(), body)
        return self._shared[body]

    def terminal(self, body: str) -> str:
        if body not in self._shared:
            self._shared[body] = self.define(f"TEXT_{len(self._rules)}", body)
        return self._shared[body]

    def shortest(self, body: str) -> str:
        """A terminal that ends as soon as it matches, even if another could go on."""
        if body not in self._shared:
            name = self._shared[body] = f"text_{len(self._rules)}"
            self.define(f"{name}[lazy]", self.define(name.upper(), body))
        return self._shared[body]

    def json(self, schema: Schema, whitespace_pattern: str | None = None) -> str:
        """A rule of its own for each schema, so that its `$ref`s keep their root."""
        style = {"whitespace_pattern": whitespace_pattern} if whitespace_pattern else _JSON_STYLE
        return self.add("%json " + json.dumps({**schema, "x-guidance": style}))

    def literal(self, text: str) -> str:
        """A marker that has a control token must be written as that token."""
        parts, plain = [], ""
        for piece in _pieces(text):
            if (token := self._tokenizer.control_token(piece)) is None:
                plain += piece
            else:
                parts += [json.dumps(plain)] * bool(plain) + [f"<[{token}]>"]
                plain = ""
        return " ".join(parts + [json.dumps(plain)] * bool(plain))

    def text_until(self, closer: str, not_starting: Sequence[str] = ()) -> str:
        """Any text, and then `closer`. `not_starting` are literals or patterns, in Lark."""
        if self._tokenizer.control_token(next(filter(None, _pieces(closer)))) is not None:
            # Spelled in ordinary tokens, the closer would end the text for the parser alone.
            return self.add(f"{self.text_without([closer], not_starting)} {self.literal(closer)}")
        return self.shortest(f"({_ANY} {json.dumps(closer)}){_unless_starting(not_starting)}")

    def text_without(self, markers: Sequence[str], not_starting: Sequence[str] = ()) -> str:
        without = "".join(f" & ~({_ANY} {json.dumps(it)} {_ANY})" for it in markers)
        return self.terminal(_ANY + without + _unless_starting(not_starting))


def _pieces(text: str) -> list[str]:
    return re.split(f"({MARKER.pattern})", text)


def _unless_starting(beginnings: Sequence[str]) -> str:
    """The lexer takes the longest match, so free text would swallow any of these."""
    return "".join(f" & ~({it} {_ANY})" for it in beginnings)
