"""Turns a call's arguments into JSON text while they stream, however the model writes them."""

import contextlib
import json
import re
from typing import Any, NoReturn, Protocol

import regex

from warmkv.engine.frontend.markers import find_first
from warmkv.engine.frontend.object_shapes import Schema, Shapes, resolved
from warmkv.engine.frontend.reply_formats import Quoted, Tagged

MAX_KEY_CHARS = 256
_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_JSON_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them


class ArgumentReader(Protocol):
    closed: bool

    def read(self, text: str, *, is_last: bool) -> tuple[int, str]:
        """How many leading characters of `text` it has consumed, and the JSON that they add."""


def argument_reader(syntax: Tagged | Quoted | None, parameters: Schema | None) -> ArgumentReader:
    if isinstance(syntax, Tagged):
        return _TaggedReader(syntax, parameters or {})
    return _QuotedReader(syntax.quote) if syntax else ObjectScanner()


def loosely(literal: str) -> str:
    """A pattern for `literal`, with any white space before and between its words and tags."""
    return "".join(rf"\s*{re.escape(it)}" for it in re.split(r"\s+|(?<=>)(?=<)", literal) if it)


def cut_arguments(text: str) -> dict[str, Any]:
    """The whole members of a JSON object that was cut, and a last string as far as it goes."""
    members, at, decoder, text = {}, 0, json.JSONDecoder(), text + '"'
    with contextlib.suppress(ValueError, RecursionError):
        while key := _JSON_KEY.match(text, at):
            members[json.loads(key[1])], at = decoder.raw_decode(text, key.end())
    return members


def types_of(schema: Schema, root: Schema, depth: int = 3) -> set[str]:
    """The JSON types that `schema` names. None means any."""
    schema = resolved(schema, root)
    if named := schema.get("type"):
        return set(map(str, named)) if isinstance(named, list) else {str(named)}
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return set().union(*(_JSON_TYPES[type(it)] for it in values))
    if depth and isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
        return set().union(*(types_of(it, root, depth - 1) for it in options))
    return set()


class ObjectScanner:
    """Finds the end of a JSON object that arrives in parts."""

    def __init__(self) -> None:
        self.length = 0  # characters taken so far
        self.closed = False
        self._depth = 0
        self._in_string = self._escaped = False

    def read(self, text: str, *, is_last: bool = False) -> tuple[int, str]:
        before = self.length
        for character in text:
            if self.closed:
                break
            self.length += 1
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                self.closed = self._depth == 0
        return self.length - before, text[: self.length - before]


class _TaggedReader:
    """A string streams. Any other value waits for its end, since only the schema tells its type."""

    def __init__(self, syntax: Tagged, parameters: Schema) -> None:
        self.closed = False
        self._parameters, self._shapes = parameters, Shapes(parameters).of(parameters)
        self._closers = syntax.padding + syntax.value_closer, syntax.value_closer
        key = rf"([^<>]{{1,{MAX_KEY_CHARS}}}?)"
        ending = rf"(?:{syntax.padding}|(?=[^{syntax.padding}]))" if syntax.padding else ""
        self._key = regex.compile(
            loosely(syntax.key_opener) + key + loosely(syntax.key_closer) + ending
        )
        self._before_key = "{"
        self._types: set[str] | None = None  # of the value that is being read
        self._value = ""

    def read(self, text: str, *, is_last: bool) -> tuple[int, str]:
        at, written = 0, ""
        while not self.closed:
            if self._types is None:
                key = self._key.match(text, at, partial=True)
                if key is None:
                    self.closed = True
                    return at, written + ("{}" if self._before_key == "{" else "}")
                if key.partial:
                    break
                name, at = key[1].strip(), key.end()
                self._types = self._types_of(name)
                quote = '"' * (self._types == {"string"})
                written += f"{self._before_key}{_dump(name)}: {quote}"
                self._before_key = ", "
            length, closer = find_first(text[at:], self._closers, is_last=is_last)
            part, at = text[at : at + length], at + length + len(closer)
            if self._types == {"string"}:
                written += _dump(part)[1 : None if closer else -1]
            else:
                self._value += part
                written += _typed(self._value, self._types) if closer else ""
            if not closer:
                break
            self._types, self._value = None, ""
        return at, written

    def _types_of(self, key: str) -> set[str]:
        named = [it.properties[key] for it in self._shapes if key in it.properties]
        schemas = named or [it.others for it in self._shapes]
        return set().union(*(types_of(it, self._parameters) for it in schemas))


class _QuotedReader:
    def __init__(self, quote: str) -> None:
        self.closed = False
        self._quote = quote
        self._token = regex.compile(
            rf"\s*(?:({re.escape(quote)})|([{{}}\[\],:])|([^{{}}\[\],:]+?)\s*(?=([{{}}\[\],:])))"
        )
        self._depth, self._in_string = 0, False

    def read(self, text: str, *, is_last: bool) -> tuple[int, str]:
        at, written = 0, ""
        while not self.closed:
            if self._in_string:
                length, closer = find_first(text[at:], [self._quote], is_last=is_last)
                written += _dump(text[at : at + length])[1 : None if closer else -1]
                at, self._in_string = at + length + len(closer), not closer
                if self._in_string:
                    break
            elif token := self._token.match(text, at):
                quote, mark, word, following = token.groups()
                at, self._in_string = token.end(), bool(quote)
                if word:
                    written += _dump(word) if following == ":" else _typed(word, set())
                else:
                    written += f"{mark} " if mark in (",", ":") else mark or '"'
                self._depth += (mark == "{") - (mark == "}")
                self.closed = self._depth == 0
            else:
                break
        return at, written


def _typed(text: str, types: set[str]) -> str:
    """As JSON: the value that `text` spells, or else the text as a string."""
    spelling = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(spelling, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return _dump(text)
    return spelling if "string" not in types or types & _JSON_TYPES[type(value)] else _dump(text)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def _dump(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
