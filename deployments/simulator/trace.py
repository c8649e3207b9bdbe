"""Reads a trace in Mooncake's format: JSON Lines, with one id for each block of a prompt."""

from __future__ import annotations

import json
import reprlib
from array import array
from collections import defaultdict
from itertools import count
from pathlib import Path
from random import Random
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, ValidationError

MAX_SPAN_DAYS = 31


class TraceError(ValueError):
    """The message names the file and the line."""


class _Row(BaseModel, strict=True):
    timestamp: Annotated[float, Field(ge=0, allow_inf_nan=False)]  # milliseconds
    input_length: Annotated[int, Field(ge=1)]
    output_length: Annotated[int, Field(ge=0)]
    hash_ids: list[int]


class TracedRequest(NamedTuple):
    at_s: float  # since the first request
    input_length: int
    output_length: int
    blocks: list[int]  # numbered from 1, with a last one for the partial block

    def prompt(self, block_size: int) -> array[int]:
        """Tokens that share a prefix with another request's exactly where the ids do."""
        tokens = array("i")
        for block in self.blocks:
            tokens += array("i", [block]) * block_size
        del tokens[self.input_length :]
        return tokens


def read_trace(path: Path, block_size: int, max_tokens: int) -> list[TracedRequest]:
    """The requests in order of arrival. None may be longer than `max_tokens` with its answer."""
    rows: dict[int, _Row] = {}
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, start=1):
            try:
                if line.strip():
                    rows[number] = _parse(line, block_size, max_tokens)
            except TraceError as error:
                raise TraceError(f"{path}, line {number}: {error}") from None
    if not rows:
        raise TraceError(f"{path} has no requests.")
    order = sorted(rows, key=lambda number: rows[number].timestamp)
    start = rows[order[0]].timestamp
    if rows[order[-1]].timestamp - start > MAX_SPAN_DAYS * 86_400_000:
        raise TraceError(
            f"{path}, line {order[-1]}: The timestamp is over {MAX_SPAN_DAYS} days after that of "
            f"line {order[0]}. Timestamps are in milliseconds."
        )
    numbers = count(1)
    number_of: defaultdict[int, int] = defaultdict(numbers.__next__)
    return [
        TracedRequest(
            (row.timestamp - start) / 1000,
            row.input_length,
            max(row.output_length, 1),  # TTFT needs a token
            [*(number_of[block] for block in row.hash_ids), next(numbers)],
        )
        for row in map(rows.__getitem__, order)
    ]


def arrivals(trace: list[TracedRequest], jitter_s: float, seed: int) -> list[tuple[float, int]]:
    """Each request's trace second after jitter, with its index, earliest first."""
    random = Random(seed)
    return sorted((it.at_s + random.uniform(0, jitter_s), index) for index, it in enumerate(trace))


def _parse(line: str, block_size: int, max_tokens: int) -> _Row:
    if line.lstrip().startswith("["):
        raise TraceError(
            "Expected one JSON object on each line, not an array. `jq -c '.[]'` converts one."
        )
    try:
        fields = json.loads(line.rstrip(), parse_float=_whole_if_possible)
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("line 1 ", "")
        raise TraceError(f"Expected one JSON object in UTF-8. {cause}.") from None
    if not isinstance(fields, dict):
        raise TraceError("Expected one JSON object.")
    try:
        row = _Row.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        found = "" if fault["type"] == "missing" else f", not {reprlib.repr(fault['input'])}"
        raise TraceError(f"{fault['loc'][0]}: {fault['msg']}{found}.") from None
    if len(row.hash_ids) - row.input_length // block_size not in (0, 1):
        raise TraceError(
            f"{row.input_length} tokens are {-(-row.input_length // block_size)} blocks of "
            f"{block_size}, but hash_ids has {len(row.hash_ids)}. Is --block-size right?"
        )
    if row.input_length + max(row.output_length, 1) > max_tokens:
        raise TraceError(
            f"The prompt and its answer do not fit a pool of {max_tokens} tokens. "
            "Raise --kv-cache-tokens."
        )
    return row


def _whole_if_possible(text: str) -> float:
    """Data frames write whole numbers as 512.0."""
    number = float(text)
    return int(number) if number.is_integer() else number
