"""How models mark their reasoning and their tool calls."""

from dataclasses import dataclass

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"


@dataclass(frozen=True)
class ToolFormat:
    """A call is `{"name": ..., <arguments_key>: {...}}` between `opener` and `closer`.

    Without an opener, only an answer that begins with such an object is a call.
    """

    arguments_key: str
    opener: str = ""
    closer: str = ""


HERMES = ToolFormat("arguments", "<tool_call>", "</tool_call>")
LLAMA3 = ToolFormat("parameters")

# These stay in the text even where a tokenizer counts them among its special tokens.
MARKERS = frozenset({THINK_OPEN, THINK_CLOSE, HERMES.opener, HERMES.closer})


def unfinished_length(text: str, marker: str) -> int:
    """How many characters at the end of `text` could be the beginning of `marker`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) - start if start >= 0 else 0
