"""The grammar of a call's arguments, in each way of writing them.

Keys come in the schema's order. Outside of JSON, a string's length and pattern are not enforced.
"""

import json
from typing import Any

from warmkv.engine.frontend.arguments import Schema, property_schema, resolved, types_of
from warmkv.engine.frontend.lark import Rules
from warmkv.engine.frontend.reply_formats import Quoted, Tagged


def arguments_rule(rules: Rules, syntax: Tagged | Quoted | None, schema: Schema) -> str:
    if isinstance(syntax, Tagged):
        return _tagged(rules, syntax, schema)
    return (
        _QuotedGrammar(rules, syntax.quote, schema).value(schema) if syntax else rules.json(schema)
    )


def _properties(schema: Schema) -> list[tuple[str, Schema, bool]]:
    """Each one's key and schema, and whether it is required."""
    properties, required = schema.get("properties"), schema.get("required")
    keys = properties if isinstance(properties, dict) else ()
    return [
        (it, property_schema(schema, it), isinstance(required, list) and it in required)
        for it in keys
    ]


def _listed(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) and values else None


def _string(rules: Rules, schema: Schema, closer: str) -> str:
    rules.unenforced |= schema.keys() & {"format", "maxLength", "minLength", "pattern"}
    return rules.text_until(closer)


def _tagged(rules: Rules, syntax: Tagged, root: Schema) -> str:
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    ending, arguments = syntax.padding + syntax.value_closer, []
    for key, schema, is_required in _properties(root):
        if types_of(schema, root) != {"string"}:
            value = f"{rules.json({**schema, **definitions})} {rules.literal(ending)}"
        elif values := _listed(resolved(schema, root)):
            value = " | ".join(rules.literal(f"{it}{ending}") for it in values)
        else:
            value = _string(rules, resolved(schema, root), syntax.value_closer)
        opening = rules.literal(syntax.key_opener + key + syntax.key_closer + syntax.padding)
        arguments.append(
            f"({opening} ({value}) {rules.literal(syntax.gap)}){'' if is_required else '?'}"
        )
    return " ".join(arguments)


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
        for key, inner, is_required in reversed(_properties(schema)):
            entry = f"{json.dumps(f'{key}:')} {self.value(inner)} {later}"
            first = rules.add(entry if is_required else f"{entry} | {first}")
            later = rules.add(f'"," {entry}' if is_required else f'"," {entry} | {later}')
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
