"""Which properties an object may have, wherever in its schema they are declared."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Schema = Mapping[str, Any]

_MAX_DEPTH = 32  # also ends a circle of `$ref`s


class Shape(NamedTuple):
    """One way of fitting a schema."""

    properties: dict[str, Schema]
    required: frozenset[str]
    others: Any  # `additionalProperties`, if it is given

    def combined(self, other: "Shape") -> "Shape":
        """Where both give a property the same keyword, the other's holds."""
        merged = {
            key: {**self.properties.get(key, {}), **it} for key, it in other.properties.items()
        }
        others = self.others if other.others is None or self.others is False else other.others
        return Shape(self.properties | merged, self.required | other.required, others)


class Shapes:
    """Follows `$ref`, `allOf`, `anyOf` and `oneOf`, with a bound on the work for one root."""

    def __init__(self, root: Schema) -> None:
        self.skipped: set[str] = set()  # keywords that were beyond the bound
        self._root = root
        self._steps_left = len(str(root))  # an `allOf` of `anyOf`s has exponentially many shapes

    def of(self, schema: Any, depth: int = 0) -> list[Shape]:
        schema = _as_schema(schema)
        shapes = [own_shape(schema)]
        self._steps_left -= _size(shapes)
        for keyword, options in self._choices(schema):
            if depth < _MAX_DEPTH and self._steps_left > 0:
                more = [shape for option in options for shape in self.of(option, depth + 1)]
                self._steps_left -= _size(shapes) * len(more) + _size(more) * len(shapes)
                if self._steps_left > 0:
                    shapes = [first.combined(second) for first in shapes for second in more]
                    continue
            self.skipped.add(keyword)
        return shapes

    def _choices(self, schema: Schema) -> list[tuple[str, list[Any]]]:
        """An object must fit one option of each."""
        choices = [("$ref", [resolved(schema, self._root)])] if "$ref" in schema else []
        choices += [("allOf", [it]) for it in _as_list(schema.get("allOf"))]
        unions = ((it, _as_list(schema.get(it))) for it in ("anyOf", "oneOf"))
        return choices + [(keyword, options) for keyword, options in unions if options]


def resolved(schema: Any, root: Schema) -> Schema:
    """What a local `$ref` points at. Anything that is not a schema allows every value."""
    if isinstance(schema, Mapping) and isinstance(path := schema.get("$ref"), str):
        schema = root
        for step in path.split("/")[1:]:
            schema = schema.get(step) if isinstance(schema, Mapping) else None
    return _as_schema(schema)


def own_shape(schema: Schema) -> Shape:
    return Shape(
        {key: _as_schema(it) for key, it in _as_schema(schema.get("properties")).items()},
        frozenset(it for it in _as_list(schema.get("required")) if isinstance(it, str)),
        schema.get("additionalProperties"),
    )


def _size(shapes: list[Shape]) -> int:
    return sum(1 + len(it.properties) + len(it.required) for it in shapes)


def _as_schema(value: Any) -> Schema:
    return value if isinstance(value, Mapping) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
