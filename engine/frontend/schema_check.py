"""Checks a finished answer against the whole of a schema that was enforced only in part."""

import json
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from warmkv.engine.frontend.object_shapes import Schema
from warmkv.engine.frontend.schema_relaxation import portable

MAX_CHECK_S = 2.0  # a schema can nest its `$ref`s, and a pattern backtrack, without end
_MAX_MESSAGE_CHARS = 300

_CURRENT: dict[str, Any] = dict(Draft202012Validator.VALIDATORS)
_DRAFT_7: dict[str, Any] = dict(Draft7Validator.VALIDATORS)

Errors = Iterator[ValidationError]


def schema_violation(answer: str, schema: Schema) -> str | None:
    """What the answer breaks, by keyword and place. May take long, so call it on a thread."""
    keywords = _Keywords(time.monotonic() + MAX_CHECK_S).all()
    if '"patternProperties"' in json.dumps(schema):
        del keywords["unevaluatedProperties"]  # jsonschema would match those without a timeout
    kind = validators.create(Draft202012Validator.META_SCHEMA, keywords)
    try:
        # With `$schema`, jsonschema would use its own keywords. This registry fetches nothing.
        plain = json.loads(json.dumps(schema), object_hook=_without_dialect)
        error = best_match(kind(plain, registry=Registry()).iter_errors(json.loads(answer)))
    except Exception as failure:  # the schema's own faults come as any kind
        cause = "It took too long." if isinstance(failure, TimeoutError) else repr(failure)
        return f"The answer could not be checked against its schema. {cause}"[:_MAX_MESSAGE_CHARS]
    if error is None:
        return None
    steps = [it for it in error.absolute_schema_path if it in ("propertyNames", "then", "else")]
    keyword = "/".join([*map(str, steps), str(error.validator)])
    return (
        f"The answer breaks {keyword!r} at {error.json_path}, which cannot be enforced while it is "
        f"written: {error.message[-_MAX_MESSAGE_CHARS:]}"
    )


def _without_dialect(part: dict[str, Any]) -> dict[str, Any]:
    return {key: it for key, it in part.items() if key != "$schema" or not isinstance(it, str)}


def _multiple_of(validator: Any, step: float, value: Any, schema: Schema) -> Errors:
    """In decimals, as both were written: in floats, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step!r}")


def _items(validator: Any, items: Any, value: Any, schema: Schema) -> Errors:
    """Before 2020, a list of them was what `prefixItems` is now."""
    if isinstance(items, list):
        yield from _CURRENT["prefixItems"](validator, items, value, schema)
        items, schema = schema.get("additionalItems", True), {"prefixItems": items}
    yield from _CURRENT["items"](validator, items, value, schema)


def _exclusive(keyword: str, inclusive: str) -> Callable[..., Errors]:
    """In draft 4 it is a flag on the inclusive bound."""

    def check(validator: Any, bound: Any, value: Any, schema: Schema) -> Errors:
        bound = schema.get(inclusive, False) if bound is True else bound
        if bound is not False:
            yield from _CURRENT[keyword](validator, bound, value, schema)

    return check


class _Keywords:
    """Those of any draft, under a deadline. Patterns go to `regex`, which takes a timeout."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline

    def all(self) -> dict[str, Callable[..., Any]]:
        keywords = _CURRENT | {
            "dependencies": _DRAFT_7["dependencies"],
            "exclusiveMaximum": _exclusive("exclusiveMaximum", "maximum"),
            "exclusiveMinimum": _exclusive("exclusiveMinimum", "minimum"),
            "items": _items,
            "multipleOf": _multiple_of,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
        }
        return {name: self._timed(check) for name, check in keywords.items()}

    def _timed(self, check: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            self._time_left_s()
            return check(*arguments)

        return timed

    def _time_left_s(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def _matches(self, pattern: str, text: str) -> bool:
        left_s = self._time_left_s()
        return bool(regex.search(portable(pattern), text, timeout=left_s, concurrent=True))

    def _pattern(self, validator: Any, pattern: str, value: Any, schema: Schema) -> Errors:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def _pattern_properties(
        self, validator: Any, patterns: Schema, value: Any, schema: Schema
    ) -> Errors:
        for key in value if isinstance(value, dict) else ():
            for pattern, inner in patterns.items():
                if self._matches(pattern, key):
                    yield from validator.descend(value[key], inner, path=key)

    def _additional_properties(
        self, validator: Any, inner: Any, value: Any, schema: Schema
    ) -> Errors:
        named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
        for key in value if isinstance(value, dict) else ():
            if key not in named and not any(self._matches(it, key) for it in patterns):
                if inner is False:
                    yield ValidationError(f"{key!r} is not allowed")
                else:
                    yield from validator.descend(value[key], inner, path=key)
