"""Brings a conversation into the shape that its template takes."""

import json
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from warmkv.engine.frontend.reply_formats import HERMES, Thoughts, ToolFormat

Turn = dict[str, Any]

_SYSTEM_ROLES = ("system", "developer")
_TOOL_INSTRUCTIONS = """\
You can call these tools:
{tools}

To call one, write exactly this, and then wait for its result:
{call}
When you have the result, or need no tool, answer in plain text."""


class Abilities(NamedTuple):
    """What a template renders. Anything else it would refuse, or leave out."""

    calls: bool = True
    system: bool = True
    later_system: bool = True  # in any place but the first
    repeated_roles: bool = True


def adapt(
    conversation: list[Turn], thoughts: Thoughts, form: ToolFormat | None, abilities: Abilities
) -> list[Turn]:
    """It may change the turns of `conversation`."""
    if not abilities.later_system:
        conversation = _with_one_system_turn(conversation, abilities.system)
    if not abilities.repeated_roles:
        conversation = _merged(conversation)
    if form and form.separator is None:
        conversation = _one_call_a_turn(conversation)
    if form and form.is_in_metadata:
        conversation = [part for turn in conversation for part in _in_metadata(turn)]
    for turn in conversation:
        calls = turn.get("tool_calls", ())
        if thoughts.is_channel and calls and turn["content"]:
            turn.pop("reasoning_content", None)  # that template has one place for both
        if reasoning := turn.get("reasoning_content"):
            turn |= {"reasoning": reasoning, "thinking": reasoning}  # other templates' names
        if form and form.id_length:
            for holder, key in [(turn, "tool_call_id"), *((call, "id") for call in calls)]:
                _shorten_id(holder, key, form.id_length)
        if form and calls and not abilities.calls:
            turn["content"] += _written(calls, form)
    return conversation


def with_tools_as_text(conversation: list[Turn], tools: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """For a template that knows no tools. Calls are in the format that most models have seen."""
    instructions = _TOOL_INSTRUCTIONS.format(
        tools="\n".join(json.dumps(it.get("function", it), ensure_ascii=False) for it in tools),
        call=HERMES.write([("TOOL_NAME", '{"PARAMETER": "VALUE"}')]),
    )
    turns: list[Turn] = []
    for previous, turn in zip([{}, *conversation], conversation, strict=False):
        if turn.get("role") == "tool":
            result = f"<tool_response>\n{turn['content']}\n</tool_response>"
            if previous.get("role") == "tool":
                result = f"{turns.pop()['content']}\n{result}"
            turn = {"role": "user", "content": result}
        elif calls := turn.pop("tool_calls", ()):
            turn["content"] += "\n" * bool(turn["content"]) + _written(calls, HERMES)
        turns.append(turn)
    if turns and turns[0].get("role") in _SYSTEM_ROLES:
        return [_joined(turns[0], {"content": instructions}), *turns[1:]]
    return [{"role": "system", "content": instructions}, *turns]


def _written(calls: Sequence[Turn], form: ToolFormat) -> str:
    return form.write((it["function"]["name"], it["function"]["arguments"]) for it in calls)


def _joined(first: Turn, second: Turn) -> Turn:
    content = "\n\n".join(filter(None, [first["content"], second["content"]]))
    return second | first | {"content": content}


def _with_one_system_turn(conversation: list[Turn], takes_system: bool) -> list[Turn]:
    """A later one stays in its place, as the user's. Moving it up would change the prefix."""
    turns: list[Turn] = []
    for turn in conversation:
        if turn.get("role") not in _SYSTEM_ROLES or (takes_system and not turns):
            turns.append(turn)
        elif turns and turns[-1].get("role") in _SYSTEM_ROLES:
            turns[-1] = _joined(turns[-1], turn)
        else:
            turns.append(turn | {"role": "user"})
    return turns


def _merged(conversation: list[Turn]) -> list[Turn]:
    turns: list[Turn] = []
    for turn in conversation:
        role = turn.get("role")
        is_repeat = turns and role == turns[-1].get("role") and role != "tool"
        if is_repeat and "tool_calls" not in turns[-1]:
            turn = _joined(turns.pop(), turn)
        turns.append(turn)
    return turns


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
