"""The grammar of a call's arguments, in each way of writing them.

Keys come in the schema's order. Outside of JSON, a string's length and pattern are not enforced.
"""

import json
from collections.abc import Mapping
from typing import Any

from warmkv.engine.frontend.arguments import MAX_KEY_CHARS, types_of
from warmkv.engine.frontend.lark import Rules
from warmkv.engine.frontend.object_shapes import Schema, Shape, Shapes, own_shape, resolved
from warmkv.engine.frontend.reply_formats import Quoted, Tagged

_ANY_KEY = rf"/[^<>\s]([^<>\n]{{0,{MAX_KEY_CHARS - 2}}}[^<>\s])?/"  # that the reader takes as it is


def arguments_rule(rules: Rules, syntax: Tagged | Quoted | None, schema: Schema) -> str:
    if isinstance(syntax, Tagged):
        shapes = Shapes(schema)
        options = [_tagged(rules, syntax, it, schema) for it in shapes.of(schema)]
        rules.unenforced |= shapes.skipped
        return rules.add(" | ".join(options))
    return (
        _QuotedGrammar(rules, syntax.quote, schema).value(schema) if syntax else rules.json(schema)
    )


def _listed(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) and values else None


def _string(rules: Rules, schema: Schema, closer: str) -> str:
    rules.unenforced |= schema.keys() & {"format", "maxLength", "minLength", "pattern"}
    return rules.text_until(closer)


def _tagged(rules: Rules, syntax: Tagged, shape: Shape, root: Schema) -> str:
    """Further keys are allowed where the schema says so, or names none and does not forbid them."""
    opener, closer = map(rules.literal, (syntax.key_opener, syntax.key_closer + syntax.padding))

    def argument(key: str, schema: Any) -> str:
        value = _tagged_value(rules, syntax, schema if isinstance(schema, Mapping) else {}, root)
        return f"({opener} {key} {closer} ({value}) {rules.literal(syntax.gap)})"

    undeclared = sorted(shape.required - shape.properties.keys())
    named = shape.properties | dict.fromkeys(undeclared, shape.others)
    arguments = [
        argument(json.dumps(key), it) + "?" * (key not in shape.required)
        for key, it in named.items()
    ]
    names_none = not shape.properties and "properties" not in root
    if shape.others is not False and (shape.others is not None or names_none):
        key = rules.terminal(_ANY_KEY + "".join(f" & ~{json.dumps(it)}" for it in named))
        arguments.append(argument(key, shape.others) + "*")
    return rules.add(" ".join(arguments))


def _tagged_value(rules: Rules, syntax: Tagged, schema: Schema, root: Schema) -> str:
    ending = syntax.padding + syntax.value_closer
    if schema and types_of(schema, root) != {"string"}:
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return f"{rules.json({**schema, **definitions})} {rules.literal(ending)}"
    if values := _listed(resolved(schema, root)):
        return " | ".join(rules.literal(f"{it}{ending}") for it in values)
    return _string(rules, resolved(schema, root), syntax.value_closer)


class _QuotedGrammar:
    def __init__(self, rules: Rules, quote: str, root: Schema) -> None:
        self._rules, self._quote, self._root = rules, quote, root
        self._names: dict[str, str] = {}  # of rules, by schema

    def value(self, schema: Any) -> str:
        schema = resolved(schema, self._root)
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = self._rules.reserve()
            self._rules.define(self._names[key], " | ".join(self._alternatives(schema)))
        return self._names[key]

    def _alternatives(self, schema: Schema) -> list[str]:
        if values := _listed(schema):
            return [self._rules.literal(self._spell(it)) for it in values]
        if isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
            return list(map(self.value, options))
        types = types_of(schema, self._root) or {
            "string",
            "number",
            "boolean",
            "null",
            "array",
            "object",
        }
        return [self._of_type(kind, schema) for kind in sorted(types)]

    def _of_type(self, kind: str, schema: Schema) -> str:
        rules = self._rules
        if kind == "string":
            return f"{rules.literal(self._quote)} {_string(rules, schema, self._quote)}"
        if kind == "array":
            rules.unenforced |= schema.keys() & {"maxItems", "minItems", "prefixItems"}
            return self._list("[", self.value(schema.get("items")), "]")
        if kind != "object":
            return rules.json({**schema, "type": kind})
        if "properties" not in schema:
            return self._list(
                "{", rf'/[\w.-]+/ ":" {self.value(schema.get("additionalProperties"))}', "}"
            )
        # From the last property back: all from here on, as the first one given and after a comma.
        first = later = '""'
        properties, required, _ = own_shape(schema)
        for key, inner in reversed(properties.items()):
            entry = f"{json.dumps(f'{key}:')} {self.value(inner)} {later}"
            first = rules.add(entry if key in required else f"{entry} | {first}")
            later = rules.add(f'"," {entry}' if key in required else f'"," {entry} | {later}')
        return f'"{{" {first} "}}"'

    def _list(self, opener: str, item: str, closer: str) -> str:
        return f'"{opener}" ({item} ("," {item})*)? "{closer}"'

    def _spell(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._quote}{value}{self._quote}"
        if isinstance(value, list):
            return f"[{','.join(map(self._spell, value))}]"
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._spell(it)}" for key, it in value.items()) + "}"
        return json.dumps(value)
