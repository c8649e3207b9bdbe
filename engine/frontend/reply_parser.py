"""Sorts a chat answer's text into reasoning, content and tool calls while it streams."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cached_property

import regex

from warmkv.engine.frontend.arguments import (
    ArgumentReader,
    ObjectScanner,
    argument_reader,
    loosely,
)
from warmkv.engine.frontend.markers import find_first
from warmkv.engine.frontend.object_shapes import Schema
from warmkv.engine.frontend.reply import Arguments, Call, Part, Reasoning, Text, extend
from warmkv.engine.frontend.reply_formats import (
    BEFORE_NAME,
    NAME,
    THINK,
    Tagged,
    Thoughts,
    ToolFormat,
)

_OBJECT_HEAD = re.compile(BEFORE_NAME + r'([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')


class ReplyParser:
    """A state machine whose joined parts do not depend on where the text was cut.

    Each state consumes from `_text`, and returns the next state, or None to wait for more. What
    only looks like a call of one of `tools` is content.
    """

    def __init__(
        self,
        *,
        thoughts: Thoughts = THINK,
        thinking: bool = False,  # the prompt has already opened a reasoning section
        tool_format: ToolFormat | None = None,
        tools: Mapping[str, Schema | None] | None = None,  # their parameters, by name
        parallel_calls: bool = True,  # if not, all that follows the first call is dropped
        only_name_first: bool = False,  # under a grammar, which holds no other call to its schema
    ) -> None:
        self.calls = 0
        self.in_call = False  # the arguments of the last call are incomplete
        self._thoughts, self._format, self._tools = thoughts, tool_format, tools or {}
        self._parallel_calls, self._only_name_first = parallel_calls, only_name_first
        self._state: State = self._reasoning_start if thinking else self._start
        self._text = ""
        self._is_last = False
        self._has_thought = thoughts.is_channel
        self._parts: list[Part] = []
        self._scanner = ObjectScanner()  # of a call whose head is not as usual
        self._reader: ArgumentReader = self._scanner
        self._before_call = ""  # what has led up to a call, which is content if none follows

    @property
    def is_reasoning(self) -> bool:
        return self._state in (self._reasoning_start, self._reasoning)

    @property
    def is_plain(self) -> bool:
        """Whether all that follows is text, whatever it holds."""
        return self._state == self._plain

    def feed(self, text: str, *, is_last: bool) -> list[Part]:
        self._text += text
        self._is_last = is_last
        self._parts = []
        while following := self._state():
            self._state = following
        return self._parts

    def _start(self) -> "State | None":
        found = self._skip(self._thoughts.opener)
        if found is None:
            return None
        return self._reasoning_start if found else self._content_start

    def _reasoning_start(self) -> "State | None":
        self._text, self._has_thought = self._text.lstrip(), True
        return self._reasoning if self._text else None

    def _reasoning(self) -> "State | None":
        text, closer = self._take_until([self._thoughts.closer])
        extend(self._parts, Reasoning(text.rstrip() if closer else text))
        return self._after_section if closer else None

    def _after_section(self) -> "State | None":
        self._text = self._text.lstrip()
        return self._content_start if self._text else None

    def _content_start(self) -> "State | None":
        self._before_call = ""
        return self._lead if self._format and not self._format.opener else self._content

    def _content(self) -> "State | None":
        form, thoughts = self._format, self._thoughts
        openers = [form.opener, *form.other_openers] if form and form.opener else []
        wrappers = thoughts.wrappers if self._has_thought else ()
        if not (markers := [*openers, *wrappers, *[thoughts.opener] * thoughts.is_channel]):
            return self._plain
        text, marker = self._take_until(markers)
        content = text.rstrip() if marker in openers else text
        extend(self._parts, Text(content))
        if marker in openers:
            self._before_call = text[len(content) :] + marker
            return self._lead
        if marker == thoughts.opener:
            return self._reasoning_start
        return self._content if marker else None

    def _plain(self) -> None:
        extend(self._parts, Text(self._take(len(self._text))))

    def _lead(self) -> "State | None":
        assert self._format
        return self._call_after(self._format.lead, otherwise=self._call_start)

    def _call_start(self) -> "State | None":
        assert self._format
        self._scanner = ObjectScanner()
        return self._object_call if self._format.is_object else self._named_call

    def _object_call(self) -> "State | None":
        head = _OBJECT_HEAD.match(self._text)
        if head and head[1] in self._tools:
            self._take(head.end())
            return self._begin_call(head[1])
        if self._text.lstrip()[:1] in ("{", ""):
            self._scanner.read(self._text[self._scanner.length :])
            if not (self._scanner.closed or self._is_last):
                return None
            whole = self._text[: self._scanner.length]
            if not self._only_name_first and (call := self._decode_call(whole)):
                # Rewritten as what follows the head of a call in the usual order.
                self._text = call[1] + "}" + self._text[self._scanner.length :]
                return self._begin_call(call[0])
        return self._no_call

    def _named_call(self) -> "State | None":
        head = self._head.match(self._text, partial=not self._is_last)
        if head is None:
            return self._no_call
        if head.partial:
            return None
        self._take(head.end())
        return self._begin_call(head[1])

    def _no_call(self) -> "State | None":
        extend(self._parts, Text(self._before_call))
        return self._content

    def _arguments(self) -> "State | None":
        length, text = self._reader.read(self._text, is_last=self._is_last)
        self._take(length)
        extend(self._parts, Arguments(text))
        self.in_call = not self._reader.closed
        return None if self.in_call else self._tail

    def _tail(self) -> "State | None":
        assert self._format
        if not self._parallel_calls:
            self._text = ""
            return None
        if self._format.is_object:  # further keys, such as an id, may come before its end
            if (end := self._text.find("}")) < 0 and self._text.lstrip()[:1] in (",", ""):
                return None
            if self._text.lstrip().startswith(","):
                self._take(end)
        return None if self._skip(self._format.tail, may_be_cut=True) is None else self._after_call

    def _after_call(self) -> "State | None":
        """Where a separator is a closer and an opener, this takes one and `_content` the other."""
        assert self._format
        form = self._format
        found = self._skip(form.closer, may_be_cut=True) if form.closer else False
        if found is not False:
            return self._after_section if found else None
        self._before_call = ""
        if separator := form.separator or form.other_separator:
            return self._call_after(separator, otherwise=self._after_section)
        return self._after_section

    def _call_after(self, marker: str, otherwise: "State") -> "State | None":
        text, found = self._text, self._skip(marker)
        self._before_call += text[: len(text) - len(self._text)]
        return None if found is None else self._call_start if found else otherwise

    def _begin_call(self, name: str) -> "State":
        assert self._format
        self._parts.append(Call(name))
        self.calls += 1
        self._reader = argument_reader(self._format.arguments, self._tools[name])
        return self._arguments

    @cached_property
    def _head(self) -> "regex.Pattern[str]":
        """It ends where the arguments are seen to begin, so more text cannot change a match."""
        assert self._format
        before, _, after = self._format.head.partition(NAME)
        names = "|".join(map(re.escape, self._tools))
        start = "<" if isinstance(self._format.arguments, Tagged) else r"\{"
        after = self._format.after_name or loosely(after)
        return regex.compile(rf"{loosely(before)}\s*({names}){after}\s*(?={start})")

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
        if isinstance(name, str) and name in self._tools and isinstance(arguments, dict):
            return name, json.dumps(arguments)
        return None

    def _take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        return taken

    def _skip(self, marker: str, *, may_be_cut: bool = False) -> bool | None:
        """Consume `marker` if it comes next, after any white space. None: too early to say."""
        found = regex.match(loosely(marker), self._text, partial=True)
        if found is None or (found.partial and self._is_last and not may_be_cut):
            return False
        if found.partial and not self._is_last:
            return None
        self._take(found.end())
        return True

    def _take_until(self, markers: list[str]) -> tuple[str, str]:
        """The text before the first marker, and that if any. Holds back what may lead to one."""
        length, marker = find_first(self._text, markers, is_last=self._is_last)
        if not (marker or self._is_last):
            length = len(self._text[:length].rstrip())
        text = self._take(length)
        self._take(len(marker))
        return text, marker


State = Callable[[], "State | None"]
