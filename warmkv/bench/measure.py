"""Plays a workload against a server, and turns the answers' timings into figures."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from warmkv.bench import BenchError
from warmkv.bench.client import Answer, Client
from warmkv.bench.runs import Percentiles, Result
from warmkv.bench.workloads import Body, Load


@dataclass(frozen=True)
class Repeat:
    seconds: float
    answers: list[Answer]


async def play(
    client: Client, model: str, workload: Load, on_answer: Callable[[], object] = lambda: None
) -> Repeat:
    """Run every conversation once. The first failure cancels the rest."""
    answers: list[Answer] = []

    async def converse(bodies: Iterator[Body]) -> None:
        for body in bodies:
            answers.append(await client.complete(model, body))
            on_answer()

    conversations = workload.conversations()
    start = time.perf_counter()
    try:
        async with asyncio.TaskGroup() as users:
            for bodies in conversations:
                users.create_task(converse(bodies))
    except* BenchError as failures:
        raise failures.exceptions[0] from None
    return Repeat(time.perf_counter() - start, answers)


def summarize(workload: Load, repeats: Sequence[Repeat]) -> Result:
    seconds = statistics.median(repeat.seconds for repeat in repeats)
    answers = [answer for repeat in repeats for answer in repeat.answers]
    prompt_tokens = sum(answer.prompt_tokens for answer in answers)
    if not (output_tokens := sum(answer.output_tokens for answer in answers)):
        raise BenchError("Every answer was empty, so there is no speed to measure.")
    # Some servers leave the count out when it is 0, so one report makes the rate known.
    cached = [answer.cached_tokens for answer in answers if answer.cached_tokens is not None]
    gaps_s = [gap for answer in answers for gap in answer.chunk_gaps_s]
    # A chunk may hold several tokens, so only a whole answer tells the time per token.
    times_per_token_s = [
        (answer.latency_s - answer.ttft_s) / (answer.output_tokens - 1)
        for answer in answers
        if answer.chunk_gaps_s and answer.output_tokens > 1
    ]
    return Result(
        workload=workload.sizes,
        repeat_seconds=[repeat.seconds for repeat in repeats],
        seconds=seconds,
        requests_per_s=workload.requests / seconds,
        output_tokens_per_s=output_tokens / len(repeats) / seconds,
        prompt_tokens_per_s=prompt_tokens / len(repeats) / seconds,
        cache_hit_rate=sum(cached) / prompt_tokens if cached else None,
        tokens_per_chunk=output_tokens / (len(answers) + len(gaps_s)),
        ttft_s=_percentiles([answer.ttft_s for answer in answers]),
        time_per_token_s=_percentiles(times_per_token_s) if times_per_token_s else None,
        chunk_gap_s=_percentiles(gaps_s) if gaps_s else None,
        latency_s=_percentiles([answer.latency_s for answer in answers]),
    )


def _percentiles(values: list[float]) -> Percentiles:
    if len(values) == 1:  # statistics.quantiles wants two before Python 3.13
        values = values * 2
    cuts = statistics.quantiles(values, n=100, method="inclusive")
    return Percentiles(p50=cuts[49], p90=cuts[89], p99=cuts[98])
