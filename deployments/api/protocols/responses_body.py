"""The body of OpenAI's Responses API, as a neutral request."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from warmkv.deployments.api.protocols.openai_fields import Alternatives, Sampling
from warmkv.deployments.api.protocols.responses_items import (
    CUSTOM_INPUT,
    Item,
    as_messages,
    qualified,
)
from warmkv.deployments.api.requests import Conversation, Effort, Options, Tool, ToolChoice
from warmkv.deployments.api.schemas import (
    MAX_PARTS,
    Body,
    Fields,
    FiniteJson,
    Messages,
    Parts,
    Salt,
    ToolName,
)
from warmkv.engine.errors import RequestError
from warmkv.engine.scheduler.sampling_params import StructuredOutputsParams

MAX_METADATA_KEYS, MAX_METADATA_CHARS = 16, 512  # as OpenAI has them

Short = Annotated[str, Field(max_length=MAX_METADATA_CHARS)]


class InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class InnerTool(Fields):
    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: FiniteJson | None = None
    strict: bool | None = None
    format: InputFormat | None = None  # of a custom tool


class ResponsesTool(InnerTool):
    tools: Parts[InnerTool] | None = None  # of a namespace


class NamedTool(Fields):
    type: str
    name: str = ""
    namespace: str | None = None


class ResponsesToolChoice(NamedTool):
    mode: Literal["auto", "required"] = "auto"  # of allowed_tools, like `tools`
    tools: Parts[NamedTool] = []


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    schema_: FiniteJson | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextConfig(Fields):
    format: TextFormat = TextFormat()


class ReasoningConfig(Fields):
    effort: Effort | None = None


class ResponsesBody(Body, Sampling):
    unsupported: ClassVar[dict[str, Any]] = {"n": 1} | dict.fromkeys(
        ("background", "conversation", "prompt", "prompt_logprobs", "structured_outputs")
    )

    input: str | Messages[Item] = []
    instructions: str | None = None
    previous_response_id: Short | None = None
    store: bool = True
    stream: bool = False
    tools: Parts[ResponsesTool] = []
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    max_output_tokens: int | None = Field(None, ge=1)
    include: Parts[str] = []
    top_logprobs: Alternatives = 0
    metadata: dict[Short, Short] = Field({}, max_length=MAX_METADATA_KEYS, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: Salt | None = None
    priority: int = 0

    @property
    def items(self) -> list[Item]:
        return (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )

    def declared_tools(self) -> Iterator[tuple[str | None, InnerTool]]:
        """Each with its namespace."""
        for tool in self.tools:
            if tool.type == "namespace":
                yield from ((tool.name, inner) for inner in tool.tools or ())
            else:
                yield None, tool

    def conversation(self, items: list[Item]) -> Conversation:
        """`items` are the earlier responses' and this request's."""
        if not items:
            raise RequestError("input is missing or empty.", "input")
        tools = [_tool(*it) for it in self.declared_tools()]
        if len(tools) > MAX_PARTS:
            raise RequestError(f"There are {len(tools)} tools; the limit is {MAX_PARTS}.", "tools")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return Conversation(
            messages=[*system, *as_messages(items)],
            tools=tools,
            tool_choice=self._tool_choice(),
            effort=self.reasoning.effort,
            variables=self.chat_template_kwargs,
        )

    def options(self) -> Options:
        form, structure = self.text.format, None
        if form.type == "json_schema" and form.schema_ is None:
            raise RequestError("text.format.schema is missing.", "text.format")
        if form.type != "text":
            schema = form.schema_ if form.type == "json_schema" else {"type": "object"}
            structure = StructuredOutputsParams(json=schema)
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return Options(
            sampling=self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
            | {
                "max_tokens": self.max_output_tokens,
                "logprobs": self.top_logprobs if has_logprobs else None,
                "structured_outputs": structure,
            },
            format_field="text.format",
            cache_salt=self.cache_salt,
            priority=self.priority,
        )

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, str):
            return ToolChoice(choice, None, self.parallel_tool_calls)
        named = choice.tools if choice.type == "allowed_tools" else [choice]
        for tool in named:
            _check_type(tool.type, "tool_choice")
        names = frozenset(qualified(tool.namespace, tool.name) for tool in named)
        if choice.type == "allowed_tools":
            return ToolChoice(choice.mode, names, self.parallel_tool_calls)
        return ToolChoice("required", names, parallel=False)


def _check_type(kind: str, param: str) -> None:
    if kind not in ("function", "custom"):
        raise RequestError(
            f"The tool type {kind!r} is not supported: this server hosts no tools. "
            "It takes function, custom and namespace tools, which the client runs.",
            param,
        )


def _tool(namespace: str | None, given: InnerTool) -> Tool:
    _check_type(given.type, "tools")
    if given.name is None:
        raise RequestError("A tool needs a name beside its type.", "tools")
    name, parameters = qualified(namespace, given.name), given.parameters
    if given.type == "custom":
        text: dict[str, Any] = {"type": "string"}
        if (form := given.format) and form.syntax == "regex":
            text["pattern"] = f"^(?:{form.definition})$"
        elif form and form.definition:
            # No rule can follow a grammar through JSON's escapes. An unknown format says so.
            text |= {"format": "lark", "description": f"It fits this grammar:\n{form.definition}"}
        parameters = {
            "type": "object",
            "properties": {CUSTOM_INPUT: text},
            "required": [CUSTOM_INPUT],
            "additionalProperties": False,
        }
    is_strict = given.strict is not False  # as at OpenAI
    return Tool(
        name=name, description=given.description, parameters=parameters, is_strict=is_strict
    )
