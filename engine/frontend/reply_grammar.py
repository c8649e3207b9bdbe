"""Writes the grammar, in llguidance's Lark syntax, of an answer that must fit a schema."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from warmkv.engine.frontend.markers import THINK_CLOSE, THINK_OPEN, ToolFormat
from warmkv.engine.frontend.tokenizer import Tokenizer

Schema = Mapping[str, Any]
Thinking = Literal["never", "optional", "begun"]

# Given free white space, a model can go on with it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Calls:
    tool_format: ToolFormat
    parameters: Mapping[str, Schema | None]  # by the tool's name
    parallel: bool


def reply_grammar(
    tokenizer: Tokenizer, schema: Schema | None, calls: Calls | None, thinking: Thinking = "never"
) -> str:
    """After any reasoning comes a value that fits `schema`, or else `calls`."""
    rules = {} if schema is None else {"value": _json(schema)}
    if calls:
        rules |= _call_rules(tokenizer, calls)
    rules["start"] = "(" + " | ".join(name for name in ("value", "calls") if name in rules) + ")"
    if thinking != "never":
        rules |= _thought_rules(tokenizer)
        thought = r"thought /\n{1,2}/?"
        if thinking == "optional":
            thought = f"({_marker(tokenizer, THINK_OPEN)} {thought})?"
        rules["start"] = f"{thought} {rules['start']}"
    return "".join(f"{name}: {body}\n" for name, body in rules.items())


def _call_rules(tokenizer: Tokenizer, calls: Calls) -> dict[str, str]:
    form = calls.tool_format
    rules, alternatives = {}, []
    for index, (name, parameters) in enumerate(calls.parameters.items()):
        # A schema of its own for each tool, so that its `$ref`s keep their root.
        rules[f"arguments_{index}"] = _json({**(parameters or _NO_PARAMETERS), "type": "object"})
        head = json.dumps(f'{{"name": "{name}", "{form.arguments_key}": ')
        alternatives.append(f'{head} arguments_{index} "}}"')
    call = f"({' | '.join(alternatives)})"
    if form.opener:
        opener, closer = _marker(tokenizer, form.opener), _marker(tokenizer, form.closer)
        call = rf'{opener} "\n" {call} "\n" {closer}'
    # Llama's templates refuse a turn with more than one call.
    repeats = calls.parallel and form.opener
    return rules | {"call": call, "calls": r'call ("\n" call)*' if repeats else "call"}


def _thought_rules(tokenizer: Tokenizer) -> dict[str, str]:
    closer = _marker(tokenizer, THINK_CLOSE)
    if tokenizer.control_token(THINK_CLOSE) is None:
        return {"thought[lazy]": f"/(?s:.*)/ {closer}"}
    # Spelled out in ordinary tokens, the closer would end the thought for the parser alone.
    return {
        "thought": f"THOUGHT {closer}",
        "THOUGHT": f'/(?s:.*)/ & ~(/(?s:.*)/ "{THINK_CLOSE}" /(?s:.*)/)',
    }


def _marker(tokenizer: Tokenizer, text: str) -> str:
    token = tokenizer.control_token(text)
    return json.dumps(text) if token is None else f"<[{token}]>"


def _json(schema: Schema) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE})
