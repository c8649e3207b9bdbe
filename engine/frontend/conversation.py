"""Brings a conversation into the shape that its template takes."""

import json
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from itertools import takewhile
from typing import Any, NamedTuple

from warmkv.engine.frontend.reply_formats import HERMES, Thoughts, ToolFormat

Turn = dict[str, Any]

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
    user_after_result: bool = True
    text_arguments: bool = True  # of a call, in place of an object


def adapt(
    conversation: list[Turn], thoughts: Thoughts, form: ToolFormat | None, abilities: Abilities
) -> list[Turn]:
    """It may change the turns of `conversation`."""
    if not abilities.later_system:
        conversation = _with_one_system_turn(conversation, abilities.system)
    if not abilities.repeated_roles:
        conversation = _folded(conversation, _repeats_role)
    if not abilities.user_after_result:  # as part of the result, it leaves the prefix as it was
        conversation = _folded(conversation, _follows_result)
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
    for turn in conversation:
        if turn.get("role") == "tool":
            turn["content"] = f"<tool_response>\n{turn['content']}\n</tool_response>"
        elif calls := turn.pop("tool_calls", ()):
            turn["content"] += "\n" * bool(turn["content"]) + _written(calls, HERMES)
    turns = [
        {"role": "user", "content": it["content"]} if it.get("role") == "tool" else it
        for it in _folded(conversation, _are_results, "\n")
    ]
    if turns and _is_system(turns[0]):
        return [_joined([turns[0], {"content": instructions}], "\n\n"), *turns[1:]]
    return [{"role": "system", "content": instructions}, *turns]


def _written(calls: Sequence[Turn], form: ToolFormat) -> str:
    return form.write((it["function"]["name"], it["function"]["arguments"]) for it in calls)


def _folded(
    conversation: list[Turn], belongs: Callable[[list[Turn], Turn], bool], gap: str = "\n\n"
) -> list[Turn]:
    """Joins each turn to the run of turns before it, if it `belongs` there."""
    runs: list[list[Turn]] = []
    for turn in conversation:
        if runs and belongs(runs[-1], turn):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [_joined(run, gap) for run in runs]


def _joined(run: list[Turn], gap: str) -> Turn:
    """Where turns have the same key, the earliest holds."""
    fields = {key: value for turn in reversed(run) for key, value in turn.items()}
    return fields | {"content": gap.join(filter(None, (turn["content"] for turn in run)))}


def _repeats_role(run: list[Turn], turn: Turn) -> bool:
    return run[0].get("role") == turn.get("role") != "tool" and "tool_calls" not in run[-1]


def _follows_result(run: list[Turn], turn: Turn) -> bool:
    return run[0].get("role") == "tool" and turn.get("role") == "user"


def _are_results(run: list[Turn], turn: Turn) -> bool:
    return run[0].get("role") == turn.get("role") == "tool"


def _with_one_system_turn(conversation: list[Turn], takes_system: bool) -> list[Turn]:
    """A later one stays in its place, as the user's. Moving it up would change the prefix."""
    first = list(takewhile(lambda it: takes_system and _is_system(it), conversation))
    rest = [it | {"role": "user"} if _is_system(it) else it for it in conversation[len(first) :]]
    return [_joined(first, "\n\n"), *rest] if first else rest


def _is_system(turn: Turn) -> bool:
    return turn.get("role") in ("system", "developer")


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
