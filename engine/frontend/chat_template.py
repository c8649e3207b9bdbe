"""Turns OpenAI's messages into a prompt."""

from __future__ import annotations

import contextlib
import inspect
import json
from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateSyntaxError

from warmkv.engine.errors import ContextLengthError, RequestError, StartupError
from warmkv.engine.frontend.arguments import cut_arguments
from warmkv.engine.frontend.conversation import Abilities, adapt, with_tools_as_text
from warmkv.engine.frontend.reply_formats import (
    HERMES,
    THINK,
    THOUGHTS,
    TOOL_FORMATS,
    Thinking,
    recognize,
)
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.paths import expanded
from warmkv.engine.settings import EngineSettings

Message = Mapping[str, Any]

_PROBE_NAME = "warmkv_probe"
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE_NAME,
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}
_USER, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": "warmkv_answer"}
_RESULT = {"role": "tool", "tool_call_id": "probe", "content": "!"}
_NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class ChatTemplate:
    """The model's template, or the one of the `chat_template` setting."""

    def __init__(self, tokenizer: Tokenizer, settings: EngineSettings) -> None:
        self._tokenizer, self._pretrained = tokenizer, tokenizer.pretrained
        if settings.chat_template is not None:
            self._pretrained.chat_template = _read_template(settings.chat_template)
        # Variables of these names would instead steer transformers, or replace the template.
        self._reserved = {"messages", "conversations", "self"}.union(
            inspect.signature(self._pretrained.apply_chat_template).parameters
        )
        self._defaults = dict(settings.default_chat_template_kwargs or {})
        if taken := self._reserved.intersection(self._defaults):
            raise StartupError(f"default_chat_template_kwargs must not set {min(taken)!r}.")
        source = ""
        if self._pretrained.chat_template:
            try:
                source = self._pretrained.get_chat_template(tools=[_PROBE_TOOL])
            except ValueError as error:
                raise StartupError(
                    "None of the model's chat templates is named 'default'. Set chat_template."
                ) from error
        self._knows_developer = "'developer'" in source or '"developer"' in source
        self._controls = tokenizer.control_spellings(source)
        self._escapes = not settings.control_tokens_in_messages
        thoughts = recognize(THOUGHTS, source)
        self.may_think, self.thoughts = thoughts is not None, thoughts or THINK
        self._own_format = form = recognize(TOOL_FORMATS, source)

        self._takes_tools, self._abilities = True, Abilities()  # for the probes
        self._no_tools: list[Any] | None = None
        self._takes_tools = self._shows_probe([_USER], tools=[_PROBE_TOOL])
        if self._takes_tools and not self._shows_probe([_USER | {"content": _PROBE_NAME}]):
            self._no_tools = []  # it loops over them without asking whether there are any
        self._shows_arguments = self._shows_probe([_USER, _call({_PROBE_NAME: 1})])
        self._abilities = self._probe_abilities()
        self.has_own_calls = self._takes_tools and form is not None
        self.tool_format = form if form and self._takes_tools else HERMES

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        expects_calls: bool = False,  # in `tool_format`, and not in some unknown format
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt, for `encode`. To show it, pass it through `readable`."""
        if not self._pretrained.chat_template:
            raise RequestError(
                "This model has no chat template. Send it plain prompts, or set chat_template.",
                "messages",
            )
        if taken := self._reserved.intersection(variables or ()):
            raise RequestError(
                f"chat_template_kwargs must not set {min(taken)!r}.", "chat_template_kwargs"
            )
        try:
            conversation = [self._normalize(message) for message in messages]
            tools = tools and [self._escaped(tool) for tool in tools]
        except RecursionError:
            raise RequestError("A call or a tool is nested too deeply.", "messages") from None
        form = self._own_format
        if tools and not (self._takes_tools and (form or not expects_calls)):
            conversation, tools, form = with_tools_as_text(conversation, tools), None, None
        try:
            prompt = self._pretrained.apply_chat_template(
                adapt(conversation, self.thoughts, form, self._abilities),
                tools=[self._described(tool) for tool in tools] if tools else self._no_tools,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                tokenize=False,
                **self._defaults | dict(variables or {}),
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = self.readable(str(error))
            raise RequestError(
                f"The chat template refused these messages: {cause}", "messages"
            ) from error
        assert isinstance(prompt, str)
        return prompt

    def check_length(self, messages: Sequence[Message], tools: Sequence[Any], limit: int) -> None:
        """Before `render`, whose time goes into loops over keys. Each takes a token at least."""
        calls = (it for message in messages for it in message.get("tool_calls") or ())
        data = [*tools, *(it["function"].get("arguments") for it in calls if self._shows_arguments)]
        keys = sum((it if isinstance(it, str) else json.dumps(it)).count('":') for it in data)
        if keys > limit:
            raise ContextLengthError(
                f"This model's maximum context length is {limit} tokens, but the tools and their "
                f"calls alone have {keys} keys.",
                "messages",
            )

    def encode(
        self, prompt: str, *, add_special_tokens: bool, limit: int, namespace: str | None = None
    ) -> array[int]:
        return self._tokenizer.encode(
            prompt,
            add_special_tokens=add_special_tokens,
            limit=limit,
            escaped_by=self._controls,
            namespace=namespace,
        )

    def stable_tokens(
        self, prompt: str, tokens: Sequence[int], messages: Sequence[Message], **options: Any
    ) -> int | None:
        """How many of a prompt's `tokens` stay once it is answered and the user speaks again.

        Many templates then drop reasoning. `prompt` is what `render` made of the other arguments.
        """
        answer = [] if messages and messages[-1].get("role") == "assistant" else [_ANSWER]
        try:
            later = self.render([*messages, *answer, _USER], **options)
        except RequestError:
            return None
        common = bisect_left(
            range(len(prompt)), True, key=lambda at: not later.startswith(prompt[: at + 1])
        )
        rewritten = len(self.readable(prompt[common:]).encode(errors="replace"))
        stable, spellings = len(tokens), self._tokenizer.token_bytes
        while stable and rewritten >= 0:  # one more, which may merge with what then follows it
            stable -= 1
            rewritten -= len(spellings[tokens[stable]])
        return stable

    def readable(self, prompt: str) -> str:
        return self._controls.unescape(prompt)

    def thinking(self, prompt: str, *, continues: bool) -> Thinking:
        end = prompt.rstrip()
        if end.endswith(self.thoughts.opener):
            return "begun"
        is_over = end.endswith(self.thoughts.closer) or continues
        return "optional" if self.may_think and not is_over else "never"

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """As vLLM sets them. gpt-oss knows only three efforts, and always reasons."""
        known = _NEAREST_EFFORTS.get(effort, effort) if self.thoughts.is_channel else effort
        return {"reasoning_effort": known, "enable_thinking": effort != "none"}

    def _described(self, tool: Mapping[str, Any]) -> dict[str, Any]:
        """gpt-oss's template fails on a tool without a description."""
        if self.thoughts.is_channel and "function" in tool:
            return {**tool, "function": {"description": "", **tool["function"]}}
        return dict(tool)

    def _probe_abilities(self) -> Abilities:
        shows, form = self._shows_probe, self._own_format
        system, user = ({"role": it, "content": _PROBE_NAME} for it in ("system", "user"))
        if not shows([user]):  # it is no ordinary template, and is left alone
            return Abilities()
        later, called = [{"role": "system"}, _USER, _ANSWER, system, _USER], [_USER, _call({})]
        return Abilities(
            # Arguments that are not JSON cannot be written out here.
            calls=not form
            or bool(form.arguments)
            or shows([_USER, _call({_PROBE_NAME: 1}, _PROBE_NAME)], default=True),
            system=shows([system, _USER]),
            later_system=shows(later, after=_ANSWER["content"]),  # some move it to the start
            repeated_roles=shows([_USER, user]),
            # These two are lacking only if the same call or result is shown otherwise.
            user_after_result=shows([*called, _RESULT, user])
            or not shows([*called, _RESULT | {"content": _PROBE_NAME}]),
            text_arguments=shows([_USER, _call(_PROBE_NAME)]) or not self._shows_arguments,
        )

    def _shows_probe(
        self, messages: Sequence[Message], *, after: str = "", default: bool = False, **options: Any
    ) -> bool:
        try:
            prompt = self.render(messages, **options)
            return _PROBE_NAME in prompt[max(prompt.find(after), 0) :]
        except RequestError as error:
            if isinstance(cause := error.__cause__, TemplateSyntaxError):
                raise StartupError(
                    f"The chat template is not valid Jinja. Line {cause.lineno}: {cause.message}"
                ) from cause
            return default

    def _normalize(self, message: Message) -> dict[str, Any]:
        """Templates expect text as content, and test for the presence of other keys."""
        normal = {key: value for key, value in message.items() if value not in (None, [])}
        normal["content"] = _text_of(normal.get("content", normal.get("refusal", "")))
        if normal.get("role") in ("user", "tool"):
            normal = self._escaped(normal)
        if reasoning := normal.pop("reasoning", None):
            normal.setdefault("reasoning_content", reasoning)
        if normal.get("role") == "developer" and not self._knows_developer:
            normal["role"] = "system"
        if "tool_calls" in normal:
            normal["tool_calls"] = self._escaped(list(map(self._decoded, normal["tool_calls"])))
        return normal

    def _decoded(self, call: Mapping[str, Any]) -> dict[str, Any]:
        """The API carries arguments as JSON text, but a template encodes them itself."""
        given = arguments = call["function"].get("arguments") or {}
        if isinstance(given, str):
            # Refusing a call that was cut short would end its conversation.
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(given)
            if not (isinstance(arguments, dict) or self._abilities.text_arguments):
                arguments = cut_arguments(given)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    def _escaped(self, data: Any) -> Any:
        return self._controls.escape_all(data) if self._escapes else data


def _call(arguments: Any, name: str = "f") -> Message:
    function = {"name": name, "arguments": arguments}
    call = {"id": "probe", "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [call]}


def _read_template(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return expanded(setting).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"chat_template is neither Jinja nor a readable UTF-8 file: {error}"
        ) from error


def _text_of(content: str | Sequence[Mapping[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        kind = part.get("type")
        if kind not in ("text", "refusal"):
            raise RequestError(f"Content of type {kind!r} is not supported, only text.", "messages")
        if not isinstance(part.get(kind), str):
            raise RequestError(f"A content part of type {kind!r} needs {kind!r}.", "messages")
    return "\n".join(part[part["type"]] for part in content)
