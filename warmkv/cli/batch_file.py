"""The requests in a batch file: one a line, or one JSON array."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import TextIO

from warmkv.cli.main import CommandError

MAX_ARRAY_CHARS = 2**29  # an array is read whole, whereas lines are read as they are needed

_SPACE = re.compile(r"\s*")


def read_requests(file: TextIO) -> Iterator[tuple[int, str]]:
    """The text of each, after the number of the line on which it starts."""
    lines = ((number, text) for number, line in enumerate(file, 1) if (text := line.strip()))
    if (first := next(lines, None)) is None:
        return iter(())
    number, start = first
    if not re.match(r"\[\s*(\{|$)", start):
        return chain([first], lines)
    text = "\n" * (number - 1) + start + "\n" + file.read(MAX_ARRAY_CHARS)
    if file.read(1):
        raise CommandError(
            f"An array may have {MAX_ARRAY_CHARS} characters. Use one request a line."
        )
    try:
        json.loads(text, object_hook=lambda _: None)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and error.lineno > number and start.endswith("]"):
            numbered = enumerate(map(str.strip, text.split("\n")), 1)  # lines, and the first is bad
            return ((at, line) for at, line in numbered if line)
        cause = f"{error.msg}, in line {error.lineno}"
        raise CommandError(
            f"{file.name} begins as a JSON array, but is not one: {cause}."
        ) from None
    except RecursionError:
        raise CommandError(f"{file.name} is nested too deeply.") from None
    return _elements(text)


def _elements(array: str) -> Iterator[tuple[int, str]]:
    def skip_space(at: int) -> int:
        space = _SPACE.match(array, at)
        return space.end() if space else at

    decoder, number, counted = json.JSONDecoder(), 1, 0
    at = array.index("[")  # at a bracket or a comma
    while array[at] != "]":
        start = skip_space(at + 1)
        _, end = decoder.raw_decode(array, start) if array[start] != "]" else (None, start)
        number, counted = number + array.count("\n", counted, start), start
        if end > start:
            yield number, array[start:end]
        at = skip_space(end)
