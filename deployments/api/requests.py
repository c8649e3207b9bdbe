"""What a client asks for, whichever protocol it speaks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from warmkv.engine.frontend.object_shapes import Schema

Json = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Truncation(NamedTuple):
    tokens: int  # -1: as many as leave room for the answer
    keeps_end: bool


@dataclass(frozen=True, kw_only=True)
class Options:
    sampling: Mapping[str, Any]  # those fields of `SamplingParams` that the client gave
    # The field that asks for a length which the context must hold. Otherwise the answer is cut.
    promised_length: tuple[str, int] | None = None
    format_field: str = "response_format"  # where `structured_outputs` came from
    cache_salt: str | None = None
    prediction: str | None = None
    priority: int = 0
    truncation: Truncation | None = None
    add_special_tokens: bool = False  # a template writes its own


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Schema | None = None
    is_strict: bool = False
    is_listed: bool = True  # if not, a message describes it

    @property
    def definition(self) -> Json:
        """As templates take it."""
        parts = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {k: v for k, v in parts.items() if v is not None}}


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: frozenset[str] | None = None  # None: any tool. The prompt lists them all regardless
    parallel: bool = True
    needs_json: bool = False  # the protocol cannot carry arguments that are not valid JSON


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Json]  # as templates take them, which is as Chat Completions has them
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    effort: Effort | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # of the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False


def call_entry(call_id: str | None, name: str, arguments: str | Json) -> Json:
    """For a message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
