"""A run's figures, and the JSON file that stores them.

Every later release must open these files. A new field gets a default; any other change needs a
new `FORMAT_VERSION`, and code in `load_run` that upgrades the old one.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from warmkv.bench import BenchError
from warmkv.bench.workloads import Workload

FORMAT = "warmkv-bench"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**20

Positive = Annotated[float, Field(gt=0)]


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Percentiles(_Stored):
    p50: float
    p90: float
    p99: float


class Result(_Stored):
    """One workload. Rates are for the median repeat; percentiles pool all repeats' requests."""

    workload: Workload
    repeat_seconds: list[Positive] = Field(min_length=1)
    seconds: Positive
    requests_per_s: Positive
    output_tokens_per_s: Positive
    prompt_tokens_per_s: float  # cached ones included
    cache_hit_rate: float | None  # None: the server reports no cached tokens
    tokens_per_chunk: Positive
    ttft_s: Percentiles
    time_per_token_s: Percentiles | None  # None, here and below: every answer was one chunk
    chunk_gap_s: Percentiles | None
    latency_s: Percentiles


class Run(_Stored):
    label: str
    url: str
    model: str
    started: datetime
    warmkv_version: str  # of the client, whatever the server is
    results: dict[str, Result] = Field(min_length=1)  # by workload name

    def to_json(self) -> str:
        stored = {"format": FORMAT, "version": FORMAT_VERSION, **self.model_dump(mode="json")}
        return json.dumps(stored, indent=2) + "\n"


def load_run(path: Path) -> Run:
    not_a_run = f"{path} is not a run saved by warmkv bench"
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise BenchError(f"{not_a_run}: it is larger than {MAX_FILE_BYTES:,} bytes.")
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{not_a_run}: it is not JSON ({error}).") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise BenchError(f'{not_a_run}: it lacks "format": "{FORMAT}".')
    version = stored.get("version")
    if not isinstance(version, int | float) or version < 1:
        raise BenchError(f"{path} is damaged at 'version': it should be a number from 1 up.")
    if version != FORMAT_VERSION:
        raise BenchError(
            f"{path} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. A later version needs a later WarmKV."
        )
    try:
        return Run.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise BenchError(f"{path} is damaged at {field!r}: {first['msg']}.") from None


def side_by_side(runs: Sequence[Run]) -> dict[str, list[Result | None]]:
    """For each workload, every run's result, or None. Refuses to compare unequal work."""
    names = dict.fromkeys(name for run in runs for name in run.results)
    for name in names:
        first, *others = (run for run in runs if name in run.results)
        for other in others:
            sizes = asdict(other.results[name].workload)
            for size, expected in asdict(first.results[name].workload).items():
                if sizes[size] != expected:
                    raise BenchError(
                        f"These runs did unequal work: in {name!r}, {size} is {expected} for "
                        f"{first.label!r} and {sizes[size]} for {other.label!r}."
                    )
    return {name: [run.results.get(name) for run in runs] for name in names}
