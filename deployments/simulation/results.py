"""What happened in a run, and the figures that sum it up."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from warmkv.deployments.simulation.settings import SimulationSettings
from warmkv.engine.errors import StartupError


@dataclass(slots=True)
class Outcome:
    """One request. Times are the fleet's seconds: trace seconds divided by the speed."""

    arrived_at: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int = 0  # pulled ones too
    first_token_at: float = 0.0
    finished_at: float = 0.0
    replica: str = ""

    @property
    def ttft_s(self) -> float:
        return self.first_token_at - self.arrived_at


@dataclass(slots=True)
class Run:
    sizes: list[tuple[float, int]]  # from this time on, this many replicas take requests
    outcomes: list[Outcome] = field(default_factory=list)  # in order of arrival
    moved_tokens: int = 0


class Figures(NamedTuple):
    requests: int
    hit_rate: float  # of the prompt tokens, from 0 to 1
    mean_ttft_s: float
    p50_ttft_s: float
    p99_ttft_s: float
    mean_token_gap_s: float
    mean_replicas: float
    prefill_load: float  # prefill seconds that arrive for each second of each replica
    moved_tokens: int  # in the whole run


def hit_rate(outcomes: list[Outcome]) -> float:
    return sum(it.cached_tokens for it in outcomes) / sum(it.prompt_tokens for it in outcomes)


def summarize(run: Run, settings: SimulationSettings) -> Figures:
    outcomes = _measured(run.outcomes, settings)
    ttfts = np.array([outcome.ttft_s for outcome in outcomes])
    gaps = sum(outcome.output_tokens - 1 for outcome in outcomes)
    rates = settings.rates
    prefill_s = sum(rates.prefill_s(it.cached_tokens, it.prompt_tokens) for it in outcomes)
    start, last = outcomes[0].arrived_at, outcomes[-1]
    stop = last.arrived_at if last.arrived_at > start else last.finished_at
    replica_s = _replica_seconds(run, start, stop)
    return Figures(
        requests=len(outcomes),
        hit_rate=hit_rate(outcomes),
        mean_ttft_s=float(ttfts.mean()),
        p50_ttft_s=float(np.percentile(ttfts, 50)),
        p99_ttft_s=float(np.percentile(ttfts, 99)),
        mean_token_gap_s=sum(it.finished_at - it.first_token_at for it in outcomes) / max(gaps, 1),
        mean_replicas=round(replica_s / (stop - start), 3),
        prefill_load=prefill_s / (replica_s or stop - start),
        moved_tokens=run.moved_tokens,
    )


def _measured(outcomes: list[Outcome], settings: SimulationSettings) -> list[Outcome]:
    if settings.measure_from_s is None:
        outcomes = outcomes[int(len(outcomes) * settings.warmup_share) :]
    start = settings.measure_from_s or 0
    stop = math.inf if settings.measure_until_s is None else settings.measure_until_s
    measured = [it for it in outcomes if start <= it.arrived_at * settings.speed < stop]
    if not measured:
        raise StartupError("No request arrives between 'measure_from_s' and 'measure_until_s'.")
    return measured


def _replica_seconds(run: Run, start: float, stop: float) -> float:
    times, sizes = zip(*run.sizes, strict=True)
    return float(np.diff(np.clip([*times, stop], start, stop)) @ sizes)
