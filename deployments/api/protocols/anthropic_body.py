"""The body of Anthropic's Messages API, as a neutral request."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any, ClassVar, Literal

from pydantic import Field

from warmkv.deployments.api.requests import (
    Conversation,
    Effort,
    Json,
    Options,
    Tool,
    ToolChoice,
    call_entry,
)
from warmkv.deployments.api.schemas import Body, Fields, Messages, Parts, Salt, ToolName
from warmkv.engine.errors import RequestError
from warmkv.engine.scheduler.sampling_params import MAX_STOP_STRINGS, StructuredOutputsParams


class Block(Fields):
    """Any kind of block, so that one which is not supported can be refused by its name."""

    type: str
    text: str | None = None
    thinking: str = ""
    id: str | None = None  # of a tool_use, like the next two
    name: str | None = None
    input: dict[str, Any] = {}
    tool_use_id: str | None = None  # of a tool_result, like the next two
    content: "str | Parts[Block]" = ""
    is_error: bool = False
    tool_name: str = ""  # of a tool_reference


class AnthropicMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Parts[Block]


class AnthropicTool(Fields):
    type: str = "custom"
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False


class AnthropicToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Fields):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"] = "disabled"
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensBody(Body):
    unsupported: ClassVar[dict[str, Any]] = dict.fromkeys(("container", "mcp_servers"))

    messages: Messages[AnthropicMessage] = Field(min_length=1)
    system: str | Parts[Block] = ""
    tools: Parts[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: ThinkingConfig = ThinkingConfig()
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        results = _Results(list(map(_tool, self.tools)))
        turns = [_text_turn("system", _blocks(self.system), "system")] if self.system else []
        for message in self.messages:
            blocks = _blocks(message.content)
            if message.role == "assistant":
                turns.append(_assistant_turn(blocks))
            else:
                turns += results.turns(message.role, blocks)
        if turns and turns[-1] == {"role": "assistant", "content": ""}:
            turns.pop()
        choice, thinks = self.tool_choice, self.thinking.type != "disabled"
        return Conversation(
            messages=turns,
            tools=results.callable_tools(),
            tool_choice=ToolChoice(
                "required" if choice.type in ("any", "tool") else choice.type,
                frozenset({choice.name}) if choice.type == "tool" else None,
                parallel=not choice.disable_parallel_tool_use and choice.type != "tool",
                needs_json=True,
            ),
            effort=self.output_config.effort,
            variables={"enable_thinking": thinks} | self.chat_template_kwargs,
            continue_final_message=bool(
                turns and turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]
            ),
        )


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=0)
    stream: bool = False
    stop_sequences: list[str] = Field([], max_length=MAX_STOP_STRINGS)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`
    cache_salt: Salt | None = None
    priority: int = 0

    def options(self) -> Options:
        given = {"max_tokens", "temperature", "top_p", "top_k", "seed"}
        form = self.output_config.format or self.output_format
        return Options(
            sampling=self.model_dump(include=given, exclude_none=True)
            | {
                "stop": self.stop_sequences,
                "thinking_token_budget": self.thinking.budget_tokens,
                "structured_outputs": form and StructuredOutputsParams(json=form.schema_),
            },
            format_field="output_config.format",
            cache_salt=self.cache_salt,
            priority=self.priority,
        )


class _Results:
    """Turns tool results into messages.

    A deferred tool is described where a result first refers to it, so the prefix before stays.
    """

    def __init__(self, tools: list[Tool]) -> None:
        self._tools = tools
        self._undescribed = {tool.name: tool for tool in tools if not tool.is_listed}

    def callable_tools(self) -> list[Tool]:
        return [tool for tool in self._tools if tool.name not in self._undescribed]

    def turns(self, role: str, blocks: list[Block]) -> Iterator[Json]:
        for is_result, group in groupby(blocks, lambda block: block.type == "tool_result"):
            if not is_result:
                yield _text_turn(role, list(group), "messages")
                continue
            for result in group:
                text = "\n".join(map(self._text, _blocks(result.content)))
                content = f"Error: {text}" if result.is_error else text
                yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}

    def _text(self, block: Block) -> str:
        if block.type != "tool_reference":
            return _text(block, "messages")
        tool = self._undescribed.pop(block.tool_name, None)
        described = json.dumps(tool.definition, ensure_ascii=False) if tool else block.tool_name
        return f"You can now call: {described}"


def _tool(given: AnthropicTool) -> Tool:
    if given.type != "custom":
        raise RequestError(
            f"The tool type {given.type!r} is Anthropic's own. This server takes only tools that "
            "the client defines, with an input_schema.",
            "tools",
        )
    if given.name is None:
        raise RequestError("A tool needs a name.", "tools")
    return Tool(
        name=given.name,
        description=given.description,
        parameters=given.input_schema,
        is_strict=given.strict,
        is_listed=not given.defer_loading,
    )


def _blocks(content: str | list[Block]) -> list[Block]:
    return [Block(type="text", text=content)] if isinstance(content, str) else content


def _text(block: Block, param: str) -> str:
    if block.type != "text":
        raise RequestError(
            f"Content of type {block.type!r} is not supported here, only text.", param
        )
    if block.text is None:
        raise RequestError("A block of type 'text' needs 'text'.", param)
    return block.text


def _text_turn(role: str, blocks: list[Block], param: str) -> Json:
    return {"role": role, "content": [{"type": "text", "text": _text(it, param)} for it in blocks]}


def _assistant_turn(blocks: list[Block]) -> Json:
    turn: Json = {"role": "assistant", "content": ""}
    for block in blocks:
        if block.type == "tool_use":
            if block.name is None:
                raise RequestError("A block of type 'tool_use' needs 'name'.", "messages")
            turn.setdefault("tool_calls", []).append(call_entry(block.id, block.name, block.input))
        elif block.type == "thinking":
            turn["reasoning_content"] = turn.get("reasoning_content", "") + block.thinking
        elif block.type != "redacted_thinking":  # which only its own model can read
            turn["content"] += "\n" * bool(turn["content"]) + _text(block, "messages")
    return turn
