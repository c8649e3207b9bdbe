"""Writes the grammar, in llguidance's Lark syntax, of an answer that must fit a schema."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from warmkv.engine.frontend.argument_grammar import arguments_rule
from warmkv.engine.frontend.arguments import Schema
from warmkv.engine.frontend.lark import Rules
from warmkv.engine.frontend.reply_formats import NAME, THINK, Thoughts, ToolFormat
from warmkv.engine.frontend.tokenizer import Tokenizer

Thinking = Literal["never", "optional", "begun"]

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Calls:
    tool_format: ToolFormat
    parameters: Mapping[str, Schema | None]  # by the tool's name
    parallel: bool


def reply_grammar(
    tokenizer: Tokenizer,
    schema: Schema | None,
    calls: Calls | None,
    thinking: Thinking = "never",
    thoughts: Thoughts = THINK,
) -> str:
    """After any reasoning comes a value that fits `schema`, or else `calls`."""
    rules, answers = Rules(tokenizer), []
    if schema is not None:
        answers.append(f"{rules.literal(thoughts.answer_opener)} {rules.json(schema)}")
    if calls:
        answers.append(_calls(rules, calls))
    thought = ""
    if thinking != "never":
        after = r"/\n{1,2}/?" if thoughts.after is None else rules.literal(thoughts.after)
        thought = f"{rules.text_until(thoughts.closer)} {after}"
    if thinking == "optional":
        thought = f"({rules.literal(thoughts.opener)} {thought})?"
    return rules.grammar(f"{thought} ({' | '.join(answers)})")


def _calls(rules: Rules, calls: Calls) -> str:
    form, alternatives = calls.tool_format, []
    for name, parameters in calls.parameters.items():
        schema = {**(parameters or _NO_PARAMETERS), "type": "object"}
        arguments = arguments_rule(rules, form.arguments, schema)
        alternatives.append(f"{rules.literal(form.head.replace(NAME, name))} {arguments}")
    call = rules.add(f"({' | '.join(alternatives)}) {rules.literal(form.tail)}")
    more = f"({rules.literal(form.separator)} {call})*" if calls.parallel and form.separator else ""
    return f"{rules.literal(form.opener + form.lead)} {call} {more} {rules.literal(form.closer)}"
