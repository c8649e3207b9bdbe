"""Turns OpenAI's messages into a prompt."""

import contextlib
import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from warmkv.engine.errors import RequestError, StartupError
from warmkv.engine.frontend.conversation import adapt
from warmkv.engine.frontend.reply_formats import THINK, THOUGHTS, TOOL_FORMATS, recognize
from warmkv.engine.frontend.tokenizer import Tokenizer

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
_PROBE_CALL = {
    "role": "assistant",
    "tool_calls": [
        {"id": "probe", "function": {"name": _PROBE_NAME, "arguments": {_PROBE_NAME: 1}}}
    ],
}


class ChatTemplate:
    """The model's template, or `replacement`: Jinja source or the path of a file with some."""

    def __init__(self, tokenizer: Tokenizer, replacement: str | None) -> None:
        self._pretrained = tokenizer.pretrained
        if replacement is not None:
            self._pretrained.chat_template = _read_template(replacement)
        # Variables of these names would instead steer transformers, or replace the template.
        self._reserved = {"messages", "conversations", "self"}.union(
            inspect.signature(self._pretrained.apply_chat_template).parameters
        )
        source = ""
        if self._pretrained.chat_template:
            source = self._pretrained.get_chat_template(tools=[_PROBE_TOOL])
        self._knows_developer = "'developer'" in source or '"developer"' in source
        thoughts = recognize(THOUGHTS, source)
        self.may_think, self.thoughts = thoughts is not None, thoughts or THINK
        self.tool_format = recognize(TOOL_FORMATS, source)
        self.takes_tools = self._renders_calls = True  # for the probes
        self.takes_tools = self._shows_probe([{"role": "user"}], tools=[_PROBE_TOOL])
        if self.tool_format and not self.tool_format.arguments:  # the others cannot be written out
            self._renders_calls = self._shows_probe([{"role": "user"}, _PROBE_CALL], default=True)

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if not self._pretrained.chat_template:
            raise RequestError(
                "This model has no chat template. Send it plain prompts, or set chat_template.",
                "messages",
            )
        if tools and not self.takes_tools:
            raise RequestError(
                "This model's chat template ignores tools. Set chat_template to one that has them.",
                "tools",
            )
        if taken := self._reserved.intersection(variables or ()):
            raise RequestError(
                f"chat_template_kwargs must not set {min(taken)!r}.", "chat_template_kwargs"
            )
        conversation = [self._normalize(message) for message in messages]
        conversation = adapt(
            conversation, self.thoughts, self.tool_format, renders_calls=self._renders_calls
        )
        try:
            prompt = self._pretrained.apply_chat_template(
                conversation,
                tools=[dict(tool) for tool in tools] if tools else None,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                tokenize=False,
                **variables or {},
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(
                f"The chat template refused these messages: {error}", "messages"
            ) from error
        assert isinstance(prompt, str)
        return prompt

    def _shows_probe(
        self, messages: list[Message], *, default: bool = False, **options: Any
    ) -> bool:
        try:
            return _PROBE_NAME in self.render(messages, **options)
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
        if normal.get("role") == "developer" and not self._knows_developer:
            normal["role"] = "system"
        if "tool_calls" in normal:
            normal["tool_calls"] = [_decode_call(call) for call in normal["tool_calls"]]
        return normal


def _read_template(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text("utf-8-sig")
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


def _decode_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """The API carries arguments as JSON text, but a template encodes them itself."""
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        # A call that was cut short stays text: refusing it would end its conversation.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}
