"""The items of OpenAI's Responses API, as messages."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal

from warmkv.deployments.api.protocols.openai_fields import ContentPart
from warmkv.deployments.api.requests import Json, call_entry
from warmkv.deployments.api.schemas import Fields, Parts
from warmkv.engine.errors import RequestError

CUSTOM_INPUT = "input"  # a custom tool is a function with this one string as its argument

_RESULTS = ("function_call_output", "custom_tool_call_output")
_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class Item(Fields):
    """Any kind of item, so that one which is not supported can be refused by its name."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Parts[ContentPart] | None = None
    summary: Parts[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | Parts[ContentPart] | None = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def as_messages(items: Iterable[Item]) -> list[Json]:
    """The reasoning, text and calls of one answer are several items, and one message."""
    turns: list[Json] = []
    for is_answer, group in groupby(items, _is_of_answer):
        run = list(group)
        turns += [_answer(run)] if is_answer else map(_message, run)
    return turns


def as_listed(item: Item, own_id: str) -> Json:
    """In the shape in which OpenAI lists an input item."""
    listed = item.model_dump(exclude_none=True)
    listed |= {"type": item.kind, "id": item.id or own_id, "status": "completed"}
    if item.kind == "message":
        part: Json = {"type": "input_text"}
        if item.role == "assistant":
            part = {"type": "output_text", "annotations": []}
        listed["content"] = [part | {"text": _text(item.content)}]
    return listed


def _is_of_answer(item: Item) -> bool:
    return item.role == "assistant" if item.kind == "message" else item.kind not in _RESULTS


def _message(item: Item) -> Json:
    if item.kind in _RESULTS:
        return {"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)}
    if item.role is None:
        raise RequestError("A message in input needs a role.", "input")
    return {"role": item.role, "content": _text(item.content)}


def _answer(items: Iterable[Item]) -> Json:
    texts, thoughts, calls = [], [], []
    for item in items:
        if item.kind == "message":
            texts.append(_text(item.content))
        elif item.kind == "reasoning":
            thoughts.append(_text(item.content or item.summary))
        elif item.kind in ("function_call", "custom_tool_call"):
            if item.name is None:
                raise RequestError(f"An item of type {item.kind!r} needs 'name'.", "input")
            is_custom = item.kind == "custom_tool_call"
            arguments = {CUSTOM_INPUT: item.input or ""} if is_custom else item.arguments or ""
            calls.append(call_entry(item.call_id, qualified(item.namespace, item.name), arguments))
        else:
            raise RequestError(f"An input item of type {item.kind!r} is not supported.", "input")
    more = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    turn = {"role": "assistant", "content": "\n".join(filter(None, texts))}
    return turn | {key: it for key, it in more.items() if it}


def _text(content: str | list[ContentPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in (*_TEXT_TYPES, "refusal"):
            raise RequestError(
                f"Content of type {part.type!r} is not supported, only text.", "input"
            )
        if part.text is None and part.refusal is None:
            raise RequestError(f"A content part of type {part.type!r} needs its text.", "input")
    return "\n".join(part.text or part.refusal or "" for part in content)
