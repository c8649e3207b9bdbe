"""Writes the grammar, in llguidance's Lark syntax, of an answer that must have some form."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from warmkv.engine.errors import RequestError
from warmkv.engine.frontend.argument_grammar import arguments_rule
from warmkv.engine.frontend.lark import MAX_GRAMMAR_CHARS, Rules
from warmkv.engine.frontend.object_shapes import Schema
from warmkv.engine.frontend.reply_formats import (
    BEFORE_NAME,
    NAME,
    THINK,
    Thinking,
    Thoughts,
    ToolFormat,
)
from warmkv.engine.frontend.schema_relaxation import check_width, relax
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.scheduler.sampling_params import StructuredOutputsParams

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_SPACE = r"/\s*/"
_LARK_START = re.compile(r"^[ \t]*[?!]?start\s*:", re.MULTILINE)


@dataclass(frozen=True)
class Calls:
    tool_format: ToolFormat
    parameters: Mapping[str, Schema | None]  # by the tool's name
    parallel: bool


@dataclass(frozen=True)
class Reply:
    """After any reasoning come `content` or `calls`. With `is_free`, text and maybe calls."""

    content: StructuredOutputsParams | None = None
    calls: Calls | None = None
    thinking: Thinking = "never"
    thoughts: Thoughts = THINK
    is_free: bool = False


class Grammar(NamedTuple):
    source: str
    unenforced: frozenset[str] = frozenset()  # keywords of its schemas
    unchecked: Schema | None = None  # the content's whole schema, if some of those are its own


def compile_reply(tokenizer: Tokenizer, reply: Reply, tenant: str = "") -> Grammar:
    """Enforces as much of each schema as llguidance can. Raises `RequestError` for a bad one."""
    schema = _schema_of(reply.content)
    tools = reply.calls.parameters if reply.calls else {}

    def compiled(reply: Reply) -> Grammar:
        grammar = _write(tokenizer, reply)
        tokenizer.grammars(grammar.source, tenant)
        return grammar

    def relaxed(*, keeps_one_of: bool) -> Grammar:
        content, calls, own, of_tools = reply.content, reply.calls, set[str](), set[str]()
        if content and schema is not None:
            wider = relax(schema, own, keeps_one_of=keeps_one_of)
            content = replace(content, json=wider, json_object=None)
        if calls:
            parameters = {
                name: it and relax(it, of_tools, keeps_one_of=keeps_one_of)
                for name, it in tools.items()
            }
            calls = replace(calls, parameters=parameters)
        source, unenforced, _ = compiled(replace(reply, content=content, calls=calls))
        is_checked = own - {"format"}  # which only annotates
        return Grammar(source, unenforced | own | of_tools, schema if is_checked else None)

    try:
        _check_size([it for it in (schema, *tools.values()) if it])
        try:
            return compiled(reply)
        except RequestError:
            pass
        try:
            return relaxed(keeps_one_of=True)
        except RequestError as error:
            if "oneOf" not in str(error):
                raise
        return relaxed(keeps_one_of=False)
    except RecursionError:
        raise RequestError(
            "A schema is nested too deeply, or has too long a chain of $refs."
        ) from None


def _check_size(schemas: list[Schema]) -> None:
    try:
        length = len(json.dumps(schemas, allow_nan=False))
    except ValueError:
        raise RequestError("A schema has a number that is not finite.") from None
    if length > MAX_GRAMMAR_CHARS:
        raise RequestError(f"Schemas may have {MAX_GRAMMAR_CHARS} characters in all.")
    for schema in schemas:
        check_width(schema)


def _schema_of(content: StructuredOutputsParams | None) -> Schema | None:
    if content is None or content.json is None:
        return {"type": "object"} if content and content.json_object else None
    try:
        schema = json.loads(content.json) if isinstance(content.json, str) else content.json
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The schema is not valid JSON: {error}.") from None
    if not isinstance(schema, Mapping):
        raise RequestError("The schema must be a JSON object.")
    return schema


def _write(tokenizer: Tokenizer, reply: Reply) -> Grammar:
    rules, thoughts, answers = Rules(tokenizer), reply.thoughts, []
    if reply.content:
        answers.append(f"{rules.literal(thoughts.answer_opener)} {_content(rules, reply.content)}")
    if reply.calls and reply.is_free:
        answers += _text_and_calls(rules, reply, reply.calls)
    elif reply.calls:
        opener = rules.literal(reply.calls.tool_format.opener)
        answers.append(f"{opener} {_calls(rules, reply.calls)}")
    thought = ""
    if reply.thinking != "never":
        after = r"/\n{1,2}/?" if thoughts.after is None else rules.literal(thoughts.after)
        is_in_text = reply.is_free and thoughts.after is None
        thought = f"{rules.text_until(thoughts.closer)} {'' if is_in_text else after}"
    if reply.thinking == "optional":
        thought = f"({rules.literal(thoughts.opener)} {thought})?"
    source = rules.grammar(f"{thought} ({' | '.join(answers)})")
    return Grammar(source, frozenset(rules.unenforced))


def _content(rules: Rules, content: StructuredOutputsParams) -> str:
    if (schema := _schema_of(content)) is not None:
        return rules.json(schema, content.whitespace_pattern)
    if content.choice:
        return rules.add(" | ".join(map(json.dumps, content.choice)))
    if content.regex is not None:
        return rules.add(f"/{regex_to_lark(content.regex, '')}/")
    assert content.grammar is not None
    if len(content.grammar) > MAX_GRAMMAR_CHARS:
        raise RequestError(f"A grammar may have {MAX_GRAMMAR_CHARS} characters.")
    source = content.grammar
    try:
        source = source if _LARK_START.search(source) else gbnf_to_lark(source)
    except Exception as error:  # the converter raises nothing narrower
        raise RequestError(f"The grammar is neither GBNF nor Lark: {error}") from None
    return rules.add(f"%lark {{\n{source}\n}}")


def _text_and_calls(rules: Rules, reply: Reply, calls: Calls) -> list[str]:
    """No text may be what the parser takes for a call, since its arguments would be free."""
    form, thoughts = calls.tool_format, reply.thoughts
    reserved = [json.dumps(thoughts.opener)] * (reply.thinking == "optional")
    if not form.opener:
        bare = _text_or_object if form.is_object else _text_or_named
        return bare(rules, calls, [f"{_SPACE} {it}" for it in reserved])
    openers, rest = [form.opener, *form.other_openers], _calls(rules, calls)
    if thoughts.is_channel:
        text = f"{rules.literal(thoughts.answer_opener)} {rules.text_without(openers)}"
        return [text, f"{rules.literal(form.opener)} {rest}"]
    before = " | ".join(rules.text_until(it, reserved) for it in openers)
    return [rules.text_without([form.opener], reserved), f"({before}) {rest}"]


def _text_or_object(rules: Rules, calls: Calls, reserved: list[str]) -> list[str]:
    """An object is a call if it begins with a tool's name. For a parser with `only_name_first`.

    The tools share one terminal up to the name: one for each would exceed the lexer's limits.
    """
    start, key = f"/{BEFORE_NAME}/", rules.terminal(r'/,\s{0,8}"parameters": ?/')
    call = _calls(rules, calls, lambda it: json.dumps(f'{it}"') + f" {key}")
    other = rules.text_without([], [f'{_any_of(calls.parameters)} "\\""'])
    text = rules.text_without([], [*reserved, start])
    return [text, f"{rules.shortest(start)} ({call} | {other})"]


def _text_or_named(rules: Rules, calls: Calls, reserved: list[str]) -> list[str]:
    """An answer is a call if it begins with a tool's name, and then a new line or an object."""
    like_call = rf"{_SPACE} {_any_of(calls.parameters)} /\n|\s*\{{/"
    head = calls.tool_format.head
    call = _calls(
        rules, calls, lambda it: rules.terminal(rf"/\n*/ {json.dumps(head.replace(NAME, it))}")
    )
    return [rules.text_without([], [*reserved, like_call]), call]


def _any_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(json.dumps, texts))})"


def _calls(rules: Rules, calls: Calls, head: Callable[[str], str] | None = None) -> str:
    """From after the opener. `head` takes a tool's name, and replaces the format's own."""
    form, alternatives = calls.tool_format, []
    for name, parameters in calls.parameters.items():
        schema = {**(parameters or _NO_PARAMETERS), "type": "object"}
        start = head(name) if head else rules.literal(form.head.replace(NAME, name))
        alternatives.append(f"{start} {arguments_rule(rules, form.arguments, schema)}")
    call = rules.add(f"({' | '.join(alternatives)}) {rules.literal(form.tail)}")
    more = f"({rules.literal(form.separator)} {call})*" if calls.parallel and form.separator else ""
    return f"{rules.literal(form.lead)} {call} {more} {rules.literal(form.closer)}"
