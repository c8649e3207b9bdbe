"""Sorts a chat answer's text into reasoning, content and tool calls while it streams."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from warmkv.engine.frontend.markers import THINK_CLOSE, THINK_OPEN, ToolFormat, unfinished_length

_CALL_HEAD = re.compile(
    r'\s*\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


@dataclass(slots=True)
class CallDelta:
    index: int
    name: str | None  # only in a call's first delta
    arguments: str = ""  # JSON text


@dataclass(slots=True)
class ReplyDelta:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class ObjectScanner:
    """Finds the end of a JSON object that arrives in parts."""

    def __init__(self) -> None:
        self.length = 0  # characters taken so far
        self.closed = False
        self._depth = 0
        self._in_string = self._escaped = False

    def take(self, text: str) -> int:
        """How many leading characters of `text` belong to the object."""
        before = self.length
        for character in text:
            if self.closed:
                break
            self.length += 1
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                self.closed = self._depth == 0
        return self.length - before


class ReplyParser:
    """A state machine whose joined deltas do not depend on where the text was cut.

    Each state consumes from `_text`, and returns the next state, or None to wait for more. What
    only looks like a call of one of `tool_names` is content.
    """

    def __init__(
        self,
        *,
        thinking: bool = False,  # the prompt has already opened a reasoning section
        tool_format: ToolFormat | None = None,
        tool_names: Collection[str] = (),
        parallel_calls: bool = True,  # if not, all that follows the first call is dropped
    ) -> None:
        self.calls = 0
        self.in_call = False  # the arguments of the last call are incomplete
        self._format = tool_format
        self._tool_names = tool_names
        self._parallel_calls = parallel_calls
        self._state: State = self._reasoning_start if thinking else self._start
        self._text = ""
        self._is_last = False
        self._delta = ReplyDelta()
        self._scanner = ObjectScanner()
        self._gap = ""  # white space before an opener, which is content if no call follows

    def feed(self, text: str, *, is_last: bool) -> ReplyDelta:
        self._text += text
        self._is_last = is_last
        self._delta = ReplyDelta()
        while following := self._state():
            self._state = following
        return self._delta

    def _start(self) -> "State | None":
        found = self._skip(THINK_OPEN)
        if found is None:
            return None
        return self._reasoning_start if found else self._content_start

    def _reasoning_start(self) -> "State | None":
        self._text = self._text.lstrip()
        return self._reasoning if self._text else None

    def _reasoning(self) -> "State | None":
        text, found = self._take_until(THINK_CLOSE)
        self._delta.reasoning += text.rstrip() if found else text
        return self._after_section if found else None

    def _after_section(self) -> "State | None":
        self._text = self._text.lstrip()
        return self._content_start if self._text else None

    def _content_start(self) -> "State | None":
        self._scanner = ObjectScanner()
        return self._call if self._format and not self._format.opener else self._content

    def _content(self) -> "State | None":
        if not (self._format and self._format.opener):
            self._delta.content += self._take(len(self._text))
            return None
        text, found = self._take_until(self._format.opener)
        content = text.rstrip() if found else text
        self._delta.content += content
        if not found:
            return None
        self._gap, self._scanner = text[len(content) :], ObjectScanner()
        return self._call

    def _call(self) -> "State | None":
        assert self._format
        head = _CALL_HEAD.match(self._text)
        if head and head[1] in self._tool_names:
            self._begin_call(head[1])
            self._take(head.end())
            return self._arguments
        if self._text.lstrip()[:1] in ("{", ""):
            self._scanner.take(self._text[self._scanner.length :])
            if not (self._scanner.closed or self._is_last):
                return None
            if call := self._decode_call(self._text[: self._scanner.length]):
                # Rewritten as what follows the head of a call in the usual order.
                self._text = call[1] + "}" + self._text[self._scanner.length :]
                self._begin_call(call[0])
                return self._arguments
        self._delta.content += self._gap + self._format.opener
        return self._content

    def _arguments(self) -> "State | None":
        if text := self._take(self._scanner.take(self._text)):
            if not self._delta.calls:
                self._delta.calls.append(CallDelta(self.calls - 1, None))
            self._delta.calls[-1].arguments += text
        self.in_call = not self._scanner.closed
        return None if self.in_call else self._call_end

    def _call_end(self) -> "State | None":
        if not self._parallel_calls:
            self._text = ""
            return None
        found = self._skip("}")
        return None if found is None else self._closer

    def _closer(self) -> "State | None":
        assert self._format
        found = self._skip(self._format.closer or ";")
        if found is False and self._format.closer.startswith(self._text.strip()):
            self._text = ""  # the answer was cut inside the closer
        return None if found is None else self._after_section

    def _begin_call(self, name: str) -> None:
        self._delta.calls.append(CallDelta(self.calls, name))
        self.calls += 1
        self._scanner = ObjectScanner()

    def _decode_call(self, text: str) -> tuple[str, str] | None:
        """The name and arguments of a whole call whose keys come in another order."""
        try:
            call = json.loads(text)
            arguments = call.get("arguments", call.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return None
        name = call.get("name")
        if isinstance(name, str) and name in self._tool_names and isinstance(arguments, dict):
            return name, json.dumps(arguments)
        return None

    def _take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        return taken

    def _skip(self, marker: str) -> bool | None:
        """Consume `marker` if it comes next, after any white space. None: too early to say."""
        text = self._text.lstrip()
        if text.startswith(marker):
            self._text = text[len(marker) :]
            return True
        return None if marker.startswith(text) and not self._is_last else False

    def _take_until(self, marker: str) -> tuple[str, bool]:
        """The text before `marker` and whether it came. Holds back what may lead up to it."""
        before, found, after = self._text.partition(marker)
        if found or self._is_last:
            self._text = after
            return before, bool(found)
        certain = before[: len(before) - unfinished_length(before, marker)].rstrip()
        return self._take(len(certain)), False


State = Callable[[], "State | None"]
