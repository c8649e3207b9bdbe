"""What one ingress's clients were told, and how long they waited for it."""

import time

from prometheus_client import Metric

from warmkv.deployments.api.outcome import CLIENT_LEFT, Outcome
from warmkv.deployments.metrics.instruments import REQUEST_SECONDS, Instruments

STATUSES = ("200", "400", "401", "404", "413", "422", "429", "499", "500", "503")
FINISH_REASONS = ("stop", "length", "tool_calls", "abort", "error")


class RequestMetrics:
    def __init__(self) -> None:
        self._instruments = make = Instruments()
        self._responses = make.counter(
            "http_responses", "Ended HTTP requests. 499: the client left.", status=STATUSES
        )
        self._finished = make.counter(
            "request_success", "Ended choices.", finished_reason=FINISH_REASONS
        )
        self._prompt = make.counter("prompt_tokens", "The sum of usage.prompt_tokens.")
        self._cached = make.counter("prompt_tokens_cached", "The sum of usage's cached_tokens.")
        self._generated = make.counter("generation_tokens", "The sum of usage.completion_tokens.")
        self._first_token_s = make.histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", REQUEST_SECONDS
        )
        self._whole_s = make.histogram(
            "e2e_request_latency_seconds", "From arrival to a complete answer.", REQUEST_SECONDS
        )

    def record(self, outcome: Outcome) -> None:
        """Count a request that has just ended."""
        self._responses.labels(outcome.status).inc()
        has_failed = outcome.status not in (200, CLIENT_LEFT)
        if has_failed and outcome.first_token_at is None:
            return  # refused, so it has no choices and no usage
        for reason in outcome.finish_reasons:
            self._finished.labels("error" if has_failed and reason == "abort" else reason).inc()
        if outcome.first_token_at is None:
            return
        self._prompt.inc(outcome.prompt_tokens)
        self._cached.inc(outcome.cached_tokens)
        self._generated.inc(outcome.completion_tokens)
        self._first_token_s.observe(outcome.first_token_at - outcome.started_at)
        if outcome.status == 200:
            self._whole_s.observe(time.monotonic() - outcome.started_at)

    def collect(self) -> list[Metric]:
        return self._instruments.collect()
