"""Takes from a JSON schema what llguidance cannot enforce, and says what that was."""

import json
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import regex
from llguidance import LLMatcher

from warmkv.engine.errors import RequestError
from warmkv.engine.frontend.grammar import failure_cause
from warmkv.engine.frontend.object_shapes import Schema, Shape, Shapes, resolved

MAX_OPTIONAL_PROPERTIES = 1000  # of one object; the time to compile grows with their square

_NEVER_ENFORCED = """
    contains dependencies dependentRequired dependentSchemas else if maxContains minContains not
    propertyNames then unevaluatedItems unevaluatedProperties uniqueItems
""".split()  # noqa: SIM905
_SOMETIMES_ENFORCED = {  # each with the type that it applies to
    "format": "string",
    "pattern": "string",
    "multipleOf": "number",
    "minProperties": "object",
    "maxProperties": "object",
    "patternProperties": "object",
}
_HOLDS_SCHEMAS = "additionalItems additionalProperties allOf anyOf items oneOf prefixItems".split()  # noqa: SIM905
_NAMES_SCHEMAS = ("$defs", "definitions", "patternProperties", "properties")
# Skips escapes and classes, and matches a look-ahead with all the groups inside it.
_LOOK_AHEAD = regex.compile(
    r"(?<atom>\\.|\[(?:\\.|[^\]\\])*+\])(*SKIP)(*FAIL)"
    r"|\(\?[=!](?<inside>(?:(?&atom)|[^()\[\\]|\((?&inside)\))*+)\)",
    regex.DOTALL,
)
_MAX_REWRITTEN_PATTERN_CHARS = 1024
_ESCAPE_OR_CLASS = regex.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?", regex.DOTALL)
_MAX_SPELLED_CHARS = 2**16  # for one schema; nested dictionaries multiply


def subschemas(schema: Any, place: str = "#") -> Iterator[tuple[dict[str, Any], str]]:
    """Each one with its JSON pointer, and before those inside it."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from subschemas(item, f"{place}/{index}")
    elif isinstance(schema, dict):
        yield schema, place
        for keyword in _HOLDS_SCHEMAS:
            yield from subschemas(schema.get(keyword), f"{place}/{keyword}")
        for keyword in _NAMES_SCHEMAS:
            if isinstance(named := schema.get(keyword), dict):
                for name, item in named.items():
                    yield from subschemas(item, f"{place}/{keyword}/{name}")


def check_width(schema: Schema) -> None:
    shapes = Shapes(schema)
    for part, place in subschemas(schema):
        if (optional := _width(shapes.of(part))) > MAX_OPTIONAL_PROPERTIES:
            raise RequestError(
                f"The object at {place} has {optional} optional properties; "
                f"the limit is {MAX_OPTIONAL_PROPERTIES}."
            )


def _width(shapes: list[Shape]) -> int:
    """The most optional properties of one shape, or that may come next in any of them.

    The parser follows shapes side by side until a required property tells them apart.
    """
    totals, runs = [], Counter[int]()  # by a hash of the required properties before them
    for shape in shapes:
        totals.append(len(shape.properties.keys() - shape.required))
        passed = 0
        for key, inner in shape.properties.items():
            if key in shape.required:
                passed = hash((passed, key, str(inner.get("const", inner.get("enum")))))
            else:
                runs[passed] += 1
    return max([*totals, *runs.values()])


def portable(pattern: str) -> str:
    """Only JavaScript, whose patterns schemas have, reads `[^]` as any character."""
    return _ESCAPE_OR_CLASS.sub(lambda it: r"[\s\S]" if it[0] == "[^]" else it[0], pattern)


def relax(schema: Schema, unenforced: set[str], *, keeps_one_of: bool) -> Schema:
    """A schema that allows all that `schema` does. Adds what it leaves out to `unenforced`."""
    relaxed, room = deepcopy(dict(schema)), _MAX_SPELLED_CHARS
    for part, place in reversed(list(subschemas(relaxed))):  # so that inner ones have their size
        room -= _spell_out_keys(part, schema, room)
        if isinstance(part.get("pattern"), str):
            part["pattern"] = portable(part["pattern"])
        for keyword in _NEVER_ENFORCED:
            if keyword in part and (part.pop(keyword) is not False or keyword != "uniqueItems"):
                unenforced.add(keyword)
        if "oneOf" in part and not keeps_one_of:
            part.setdefault("anyOf", part.pop("oneOf"))
            unenforced.add("oneOf")
        for keyword in _SOMETIMES_ENFORCED:
            if keyword in part and (cause := _obstacle(part, keyword)):
                _leave_out(part, keyword, cause, place)
                unenforced.add(keyword)
    return relaxed


def _spell_out_keys(part: dict[str, Any], root: Schema, room: int) -> int:
    """A dictionary whose keys are an enum is an object with those properties.

    Returns how many characters that takes. If they are more than `room`, it changes nothing.
    """
    keys = resolved(part.get("propertyNames"), root).get("enum")
    is_plain = not part.keys() & {"properties", "patternProperties"}
    if not (is_plain and isinstance(keys, list) and 0 < len(keys) <= MAX_OPTIONAL_PROPERTIES):
        return 0
    values = part.get("additionalProperties", True)
    names = [key for key in keys if isinstance(key, str)]
    size = sum(map(len, names)) + len(names) * len(json.dumps(values))
    if size > room:
        return 0
    del part["propertyNames"]
    part |= {"properties": dict.fromkeys(names, values), "additionalProperties": False}
    return size


def _leave_out(part: dict[str, Any], keyword: str, cause: str, place: str) -> None:
    value = part.pop(keyword)
    if keyword == "patternProperties":
        part.pop("additionalProperties", None)  # which would now forbid those properties
    elif keyword == "pattern":
        is_valid = any(it in cause for it in ("look-around", "lookaround", "backreference"))
        if not (is_valid and isinstance(value, str)) or "(?<=" in value or "(?<!" in value:
            raise RequestError(f"The pattern at {place} cannot be enforced: {cause}")
        if len(value) <= _MAX_REWRITTEN_PATTERN_CHARS:  # pydantic guards a Decimal's like this
            wider = {"pattern": _LOOK_AHEAD.sub("(?:)", value)}
            part |= {} if _obstacle(wider, "pattern") else wider


def _obstacle(part: dict[str, Any], keyword: str) -> str:
    """Asks llguidance about the keyword, with its neighbours but without their subschemas."""
    probe = {"type": _SOMETIMES_ENFORCED[keyword], keyword: part[keyword]}
    if probe["type"] == "object":
        probe["required"] = part.get("required", [])
        for names in {"properties", keyword}.intersection(_NAMES_SCHEMAS):
            if isinstance(part.get(names), dict):
                probe[names] = dict.fromkeys(part[names], True)
    return _refusal(json.dumps(probe))


def _refusal(schema: str) -> str:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: %json {schema}")
    return failure_cause(messages[0]) if is_error else ""
