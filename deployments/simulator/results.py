"""What happened in a run, and the figures that sum it up."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from warmkv.deployments.simulator.settings import SimulationSettings
from warmkv.deployments.simulator.trace import TracedRequest, arrivals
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
    stored_tokens: int = 0  # the cached ones that came from a store

    @property
    def ttft_s(self) -> float:
        return self.first_token_at - self.arrived_at


@dataclass(slots=True)
class Run:
    sizes: list[tuple[float, int]]  # from this time on, this many replicas take requests
    outcomes: list[Outcome] = field(default_factory=list)  # in order of arrival
    moved_tokens: int = 0
    written_tokens: int = 0  # to stores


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
    store_hit_rate: float  # the part of `hit_rate` that came from stores
    written_tokens: int  # to stores, in the whole run


def hit_rate(outcomes: list[Outcome]) -> float:
    return sum(it.cached_tokens for it in outcomes) / sum(it.prompt_tokens for it in outcomes)


def measured_window(trace: list[TracedRequest], settings: SimulationSettings) -> slice:
    """Which of a run's outcomes count. It is known before the run, which may take minutes."""
    times = [at_s for at_s, _ in arrivals(trace, settings.jitter_s, settings.seed)]
    start = int(len(times) * settings.warmup_share)
    since = f"the end of 'warmup_share' ({times[start]:g} s)"
    if settings.measure_from_s is not None:
        start, since = bisect_left(times, settings.measure_from_s), "'measure_from_s'"
    until_s = settings.measure_until_s
    stop = len(times) if until_s is None else bisect_left(times, until_s)
    if start >= stop:
        until = "the end" if until_s is None else "'measure_until_s'"
        raise StartupError(
            f"No request arrives between {since} and {until}. The trace lasts {times[-1]:g} s."
        )
    return slice(start, stop)


def summarize(run: Run, window: slice, settings: SimulationSettings) -> Figures:
    outcomes = run.outcomes[window]
    ttfts = np.array([outcome.ttft_s for outcome in outcomes])
    gaps = sum(outcome.output_tokens - 1 for outcome in outcomes)
    rates, prompt_tokens = settings.rates, sum(it.prompt_tokens for it in outcomes)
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
        store_hit_rate=sum(it.stored_tokens for it in outcomes) / prompt_tokens,
        written_tokens=run.written_tokens,
    )


def _replica_seconds(run: Run, start: float, stop: float) -> float:
    times, sizes = zip(*run.sizes, strict=True)
    return float(np.diff(np.clip([*times, stop], start, stop)) @ sizes)
