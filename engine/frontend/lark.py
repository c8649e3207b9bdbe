"""Collects the rules of one grammar, in llguidance's Lark syntax."""

import json
import re

from warmkv.engine.errors import RequestError
from warmkv.engine.frontend.arguments import Schema
from warmkv.engine.frontend.tokenizer import MARKER, Tokenizer

MAX_GRAMMAR_CHARS = 256 * 2**10

# Given free white space, a model can go on with it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Rules:
    """Its methods return an expression that may stand in a rule."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: dict[str, str] = {}
        self._shared: dict[str, str] = {}  # names by body, since equal lexemes would compete
        self._length = 0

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

    def json(self, schema: Schema) -> str:
        """A rule of its own for each schema, so that its `$ref`s keep their root."""
        return self.add("%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE}))

    def literal(self, text: str) -> str:
        """A marker that has a control token must be written as that token."""
        parts, plain = [], ""
        for piece in re.split(f"({MARKER.pattern})", text):
            if (token := self._tokenizer.control_token(piece)) is None:
                plain += piece
            else:
                parts += [json.dumps(plain)] * bool(plain) + [f"<[{token}]>"]
                plain = ""
        return " ".join(parts + [json.dumps(plain)] * bool(plain))

    def text_until(self, closer: str) -> str:
        """Any text, and then `closer`."""
        if closer not in self._shared:
            name, spelled = f"text_{len(self._rules)}", json.dumps(closer)
            if self._tokenizer.control_token(closer) is None:
                self.define(f"{name}[lazy]", f"/(?s:.*)/ {spelled}")
            else:
                # Spelled in ordinary tokens, the closer would end the text for the parser alone.
                self.define(name.upper(), f"/(?s:.*)/ & ~(/(?s:.*)/ {spelled} /(?s:.*)/)")
                self.define(name, f"{name.upper()} {self.literal(closer)}")
            self._shared[closer] = name
        return self._shared[closer]
