"""OpenAI's Chat Completions."""

import secrets
from collections import Counter
from typing import Any, Literal

from pydantic import Field

from warmkv.deployments.api.choice import Choice, Delta
from warmkv.deployments.api.jobs import Job, ServedModel
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.protocols.openai_chunks import ChoicesWriter, token_logprobs
from warmkv.deployments.api.protocols.openai_fields import Alternatives, ContentPart, GenerationBody
from warmkv.deployments.api.requests import Conversation, Effort, Json, Tool, ToolChoice
from warmkv.deployments.api.schemas import Fields, Lenient, Messages, Parts, ToolName
from warmkv.engine.errors import RequestError
from warmkv.engine.frontend.reply import Arguments, Call, Reasoning, Text


class FunctionCall(Fields):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Parts[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Lenient[str | None] = None
    tool_calls: Parts[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Lenient[bool] = False


class ChatTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Parts[ChatTool]


class AllowedToolChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatFields(Fields):
    """All that decides the prompt."""

    messages: Messages[ChatMessage] = Field(min_length=1)
    tools: Parts[ChatTool] = []
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self, tool_choice: ToolChoice) -> Conversation:
        functions = (tool.function for tool in self.tools)
        return Conversation(
            messages=[message.model_dump(exclude_none=True) for message in self.messages],
            tools=[
                Tool(
                    name=it.name,
                    description=it.description,
                    parameters=it.parameters,
                    is_strict=it.strict,
                )
                for it in functions
            ],
            tool_choice=tool_choice,
            effort=self.reasoning_effort,
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class ChatBody(GenerationBody, ChatFields):
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Literal["none", "auto", "required"] | ChatTool | AllowedToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: Lenient[bool] = True


def prepare(model: ServedModel, body: ChatBody, outcome: Outcome) -> "ChatWriter":
    if body.echo:
        raise RequestError("echo is supported for completions only.", "echo")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    options = body.options(
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    return ChatWriter(model.chat(body.conversation(_tool_choice(body)), options, outcome), body)


def _tool_choice(body: ChatBody) -> ToolChoice:
    match body.tool_choice:
        case ChatTool(function=function):
            return ToolChoice("required", frozenset({function.name}), parallel=False)
        case AllowedToolChoice(allowed_tools=allowed):
            names = frozenset(tool.function.name for tool in allowed.tools)
            return ToolChoice(allowed.mode, names, body.parallel_tool_calls)
        case mode:
            return ToolChoice(mode, None, body.parallel_tool_calls)


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, job: Job, body: ChatBody) -> None:
        super().__init__(job, body)
        self._shows_reasoning = body.include_reasoning
        self._calls = Counter[int]()  # how many have begun, by choice

    def _beside_choices(self) -> Json:
        return self._prompt_fields(self.job.choices[0])

    def _content(self, choice: Choice, delta: Delta, *, is_first: bool, is_whole: bool) -> Json:
        message: Json = {"role": "assistant", "content": ""} if is_first else {}
        calls: list[Json] = []
        for part in delta.parts:
            match part:
                case Text(text):
                    message["content"] = message.get("content", "") + text
                case Reasoning(text) if self._shows_reasoning:
                    text = message.get("reasoning", "") + text
                    message["reasoning_content"] = message["reasoning"] = text
                case Call(name):
                    self._calls[choice.index] += 1
                    call = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                    calls.append(call | {"function": {"name": name, "arguments": ""}})
                case Arguments(text):
                    calls = calls or [{"function": {"arguments": ""}}]
                    calls[-1]["function"]["arguments"] += text
        if is_whole:
            message["refusal"] = None
            if calls:
                message |= {"content": message["content"] or None, "tool_calls": calls}
        elif calls:
            numbered = enumerate(calls, self._calls[choice.index] - len(calls))
            message["tool_calls"] = [{"index": index, **call} for index, call in numbered]
        logprobs = None
        if delta.scored:
            logprobs = {
                "content": token_logprobs(self.job.tokenizer, delta.scored),
                "refusal": None,
            }
        return {"message" if is_whole else "delta": message, "logprobs": logprobs}
