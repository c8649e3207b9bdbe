"""Everything that one ingress counts."""

from collections.abc import Mapping
from http import HTTPStatus

from prometheus_client import Metric

from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.ingress.model_versions import ModelVersions
from warmkv.deployments.ingress.models import Models
from warmkv.deployments.messages import FailedAudit, GetMetrics
from warmkv.deployments.metrics.instruments import labelled, reading
from warmkv.deployments.metrics.requests import RequestMetrics
from warmkv.deployments.side_channel import SideChannel

NO_MODEL = ""  # of requests that were refused before their model was known, or need none


class IngressMetrics:
    def __init__(self, channel: SideChannel, models: Models, responses: Mapping[str, int]) -> None:
        self._models, self._responses = models, responses
        self._failed_audits = 0
        self._requests: dict[str, RequestMetrics] = {}  # by model name
        channel.on(GetMetrics, self._collect)
        channel.on(FailedAudit, self._count_failed_audit)

    def record(self, outcome: Outcome) -> None:
        model = outcome.model
        if not model and outcome.status == HTTPStatus.TOO_MANY_REQUESTS:
            # It was refused before it was parsed, but a lone model's dashboard must show it.
            first, *others = self._models.plan.settings.each_model()
            model = NO_MODEL if others else first.model_name
        if model not in self._requests:
            self._requests[model] = RequestMetrics()
        self._requests[model].record(outcome)

    def _count_failed_audit(self, _: FailedAudit) -> None:
        self._failed_audits += 1

    async def _collect(self, _: GetMetrics) -> list[Metric]:
        models = self._models
        # Each model's series start at 0, and end when it has left the config and stopped serving.
        names = [NO_MODEL, *(it.model_name for it in models.plan.settings.each_model())]
        names += (target.model.name for target in models.catalog.targets)
        self._requests = {name: self._requests.get(name) or RequestMetrics() for name in names}
        metrics = [
            reading("failed_audits_total", "Replicas whose pool was broken.", self._failed_audits),
            reading(
                "response_store_total", "Uses of the response store.", self._responses, "event"
            ),
        ]
        for name, requests in self._requests.items():
            metrics += labelled(requests.collect(), model=name)
        for model in models.plan.models:
            metrics += labelled(_of_fleets(models.deployments[model.deployment]), model=model.name)
        return metrics


def _of_fleets(versions: ModelVersions) -> list[Metric]:
    """The counters are those of the version that gets the requests. A sum could fall."""
    unanswered = sum(len(fleet.dispatcher.queue) for fleet in versions.fleets)
    metrics = [reading("num_requests_unanswered", "Choices without a first token.", unanswered)]
    for fleet, _ in versions.offered[:1]:
        resumed = fleet.dispatcher.resumed_streams
        metrics += [
            *fleet.placer.metrics.collect(),
            reading("resumed_streams_total", "Choices that outlived their replica.", resumed),
        ]
    return metrics
