"""How each family marks its reasoning and its tool calls. Parser and grammar follow from this.

A format stands here as its chat template writes it. The parser allows any white space in between.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from typing import Any, Literal, TypeVar

NAME = "\0"  # in a head: the tool's name
# A pattern for the start of a call that is a JSON object. Llama 3 often writes a type first.
BEFORE_NAME = r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"'

Thinking = Literal["never", "optional", "begun"]  # of an answer, by what its prompt ends with


@dataclass(frozen=True)
class Thoughts:
    name: str
    signs: tuple[str, ...]  # a template that has all of these uses this format
    opener: str
    closer: str
    after: str | None = None  # what follows the closer; None: a line break or two
    answer_opener: str = ""
    wrappers: tuple[str, ...] = ()  # around the answer after a thought, and no part of it
    is_channel: bool = False  # then an answer always has wrappers, and may think again

    @property
    def markers(self) -> str:
        return " ".join([self.opener, self.closer, *self.wrappers])


@dataclass(frozen=True)
class Tagged:
    """Arguments as a tag for each. A string stands as it is, and any other value as JSON."""

    key_opener: str
    key_closer: str
    value_closer: str
    padding: str = ""  # around a value
    gap: str = ""  # after an argument


@dataclass(frozen=True)
class Quoted:
    """Arguments as JSON, but with bare keys, and with strings unescaped between two `quote`s."""

    quote: str


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are `opener lead call (separator call)* closer`, and each is `head arguments tail`.

    Without an opener, only an answer that begins with a call has any.
    """

    name: str
    signs: tuple[str | re.Pattern[str], ...]
    opener: str = ""
    lead: str = ""
    head: str
    arguments: Tagged | Quoted | None = None  # None: JSON
    tail: str = ""
    separator: str | None = None  # None: the template takes one call a turn
    closer: str = ""
    # What the parser accepts too.
    other_openers: tuple[str, ...] = ()
    other_separator: str | None = None
    after_name: str | None = None  # a pattern, in place of the rest of the head
    other_markers: str = ""  # in that pattern
    # How the template takes earlier calls.
    id_length: int | None = None  # of letters and digits, if it insists on that
    is_in_metadata: bool = False  # a turn for each call, named there; results are "observation"s

    @property
    def is_object(self) -> bool:
        """Whether a call is a JSON object with a name, whose keys may come in any order."""
        return self.head.startswith("{")

    @property
    def markers(self) -> str:
        """A text that has them all."""
        parts = [self.opener, self.head, self.separator or "", self.closer, *self.other_openers]
        return " ".join(
            [*parts, *(astuple(self.arguments) if self.arguments else ()), self.other_markers]
        )

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        """Names and JSON arguments as the model would have written them."""
        texts = (
            self.head.replace(NAME, name)
            + (it if isinstance(it, str) else json.dumps(it, ensure_ascii=False))
            + self.tail
            for name, it in calls
        )
        return self.opener + self.lead + (self.separator or "").join(texts) + self.closer


THINK = Thoughts("<think>", ("<think>",), "<think>", "</think>")
CHANNELS = Thoughts(
    "channels",
    ("<|channel|>analysis",),
    opener="<|channel|>analysis<|message|>",
    closer="<|end|>",
    after="<|start|>assistant",
    answer_opener="<|channel|>final<|message|>",
    wrappers=(
        "<|start|>assistant",
        "<|channel|>final<|message|>",
        "<|channel|>commentary<|message|>",
        "<|end|>",
    ),
    is_channel=True,
)
THOUGHTS = [  # the first that fits a template is taken
    CHANNELS,
    Thoughts("[THINK]", ("[THINK]",), "[THINK]", "[/THINK]"),
    Thoughts("Gemma's channel", ("<|channel>thought",), "<|channel>thought", "<channel|>"),
    replace(THINK, signs=("<think>", "<response>"), wrappers=("<response>", "</response>")),
    THINK,
]

_OBJECT = f'{{"name": "{NAME}", "arguments": '
HERMES = ToolFormat(
    name="Hermes",
    signs=("<tool_call>", '"arguments"'),
    opener="<tool_call>",
    lead="\n",
    head=_OBJECT,
    tail="}",
    separator="\n</tool_call>\n<tool_call>\n",
    closer="\n</tool_call>",
)
LLAMA3 = ToolFormat(
    name="Llama 3",
    # Many templates describe a tool with both keys, but have its description between them.
    signs=(re.compile(r'\{"name":[^:]{0,200}"parameters":'),),
    head=f'{{"name": "{NAME}", "parameters": ',
    tail="}",
    other_separator=";",
)
GRANITE3 = ToolFormat(
    name="Granite 3",
    signs=("<|tool_call|>", "JSON list"),
    opener="<|tool_call|>",
    lead="[",
    head=_OBJECT,
    tail="}",
    separator=", ",
    closer="]",
    other_openers=("<tool_call>",),
)
MISTRAL_LIST = replace(
    GRANITE3,
    name="Mistral (a list)",
    signs=("[TOOL_CALLS]",),
    opener="[TOOL_CALLS]",
    other_openers=(),
    id_length=9,
)
MISTRAL = ToolFormat(
    name="Mistral",
    signs=("[TOOL_CALLS]", "[ARGS]"),
    opener="[TOOL_CALLS]",
    head=f"{NAME}[ARGS]",
    separator="[TOOL_CALLS]",
    after_name=r"(?:\[CALL_ID\]\w{0,64})?\[ARGS\]",
    other_markers="[CALL_ID]",
    id_length=9,
)
QWEN_XML = replace(
    HERMES,
    name="Qwen's XML",
    signs=("<tool_call>", "<function=", "<parameter="),
    head=f"<function={NAME}>\n",
    arguments=Tagged("<parameter=", ">", "</parameter>", padding="\n", gap="\n"),
    tail="</function>",
)
GLM = ToolFormat(
    name="GLM",
    signs=("<tool_call>", "<arg_key>"),
    opener="<tool_call>",
    head=NAME,
    arguments=Tagged("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    separator="</tool_call><tool_call>",
    closer="</tool_call>",
)
GLM_IN_LINES = replace(
    GLM,
    signs=("<tool_call>{function-name}\n<arg_key>",),
    head=f"{NAME}\n",
    arguments=Tagged("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", gap="\n"),
    separator="</tool_call>\n<tool_call>",
)
GLM4 = ToolFormat(
    name="GLM-4",
    signs=("<|observation|>", "metadata"),
    head=f"{NAME}\n",
    separator="<|assistant|>",
    is_in_metadata=True,
)
GEMMA = ToolFormat(
    name="Gemma",
    signs=("<|tool_call>",),
    opener="<|tool_call>",
    head=f"call:{NAME}",
    arguments=Quoted('<|"|>'),
    separator="<tool_call|><|tool_call>",
    closer="<tool_call|>",
)
FUNCTION_GEMMA = replace(
    GEMMA,
    name="FunctionGemma",
    signs=("<start_function_call>",),
    opener="<start_function_call>",
    arguments=Quoted("<escape>"),
    separator="<end_function_call><start_function_call>",
    closer="<end_function_call>",
)
HARMONY = ToolFormat(
    name="gpt-oss's channels",
    signs=("<|channel|>commentary", "functions."),
    opener="<|channel|>commentary to=functions.",
    head=f"{NAME} <|constrain|>json<|message|>",
    other_openers=("<|channel|>analysis to=functions.", "to=functions."),
    after_name=r"(?=[\s<])[^{]{0,64}?<\|message\|>",
)
TOOL_FORMATS = [  # the first that fits a template is taken
    *(HARMONY, QWEN_XML, GLM_IN_LINES, GLM, GLM4, GEMMA, FUNCTION_GEMMA),
    *(MISTRAL, MISTRAL_LIST, GRANITE3, HERMES, LLAMA3),
]

# These stay in any answer's text, even where a tokenizer counts them among its special tokens.
VISIBLE_MARKERS = frozenset({THINK.opener, THINK.closer, "<tool_call>", "</tool_call>"})

F = TypeVar("F", Thoughts, ToolFormat)


def recognize(formats: Iterable[F], template: str) -> F | None:
    source = template.replace("\\n", "\n").replace("\\", "")

    def has(sign: str | re.Pattern[str]) -> bool:
        return sign in source if isinstance(sign, str) else bool(sign.search(source))

    return next((it for it in formats if all(map(has, it.signs))), None)
