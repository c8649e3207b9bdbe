"""Brings earlier reasoning, calls and results into the shape that a template takes."""

import json
from hashlib import sha256
from typing import Any

from warmkv.engine.frontend.reply_formats import Thoughts, ToolFormat

Turn = dict[str, Any]


def adapt(
    conversation: list[Turn], thoughts: Thoughts, form: ToolFormat | None, *, renders_calls: bool
) -> list[Turn]:
    """It may change the turns of `conversation`."""
    if form and form.separator is None:
        conversation = _one_call_a_turn(conversation)
    if form and form.is_in_metadata:
        conversation = [part for turn in conversation for part in _in_metadata(turn)]
    for turn in conversation:
        calls = turn.get("tool_calls", ())
        if thoughts.is_channel and calls and turn["content"]:
            turn.pop("reasoning_content", None)  # that template has one place for both
        if form and form.id_length:
            for holder, key in [(turn, "tool_call_id"), *((call, "id") for call in calls)]:
                _shorten_id(holder, key, form.id_length)
        if form and calls and not renders_calls:
            turn["content"] += form.write(
                (it["function"]["name"], it["function"]["arguments"]) for it in calls
            )
    return conversation


def _one_call_a_turn(conversation: list[Turn]) -> list[Turn]:
    """Some templates take only one call in a turn. Put each just before its result."""
    turns: list[Turn] = []
    unanswered: list[Turn] = []
    for message in conversation:
        if message.get("role") != "tool":
            turns += unanswered
            unanswered = [
                {**message, "content": "" if index else message["content"], "tool_calls": [call]}
                for index, call in enumerate(message.get("tool_calls", ()))
            ]
            if unanswered:
                continue
        elif unanswered:
            ids = [turn["tool_calls"][0].get("id") for turn in unanswered]
            answered = message.get("tool_call_id")
            turns.append(unanswered.pop(ids.index(answered) if answered in ids else 0))
        turns.append(message)
    return turns + unanswered


def _in_metadata(turn: Turn) -> list[Turn]:
    if turn.get("role") == "tool":
        return [turn | {"role": "observation"}]
    calls = [call["function"] for call in turn.pop("tool_calls", ())]
    return [turn] * bool(turn["content"] or not calls) + [
        {
            "role": "assistant",
            "metadata": it["name"],
            "content": json.dumps(it["arguments"], ensure_ascii=False),
        }
        for it in calls
    ]


def _shorten_id(holder: dict[str, Any], key: str, length: int) -> None:
    """Equal ids stay equal."""
    if (given := holder.get(key)) is not None and not (len(given) == length and given.isalnum()):
        holder[key] = sha256(given.encode(errors="surrogatepass")).hexdigest()[:length]
