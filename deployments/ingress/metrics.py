"""Everything that one ingress counts."""

from collections.abc import Mapping

from prometheus_client import Metric

from warmkv.deployments.ingress.dispatcher import Dispatcher
from warmkv.deployments.messages import FailedAudit, GetMetrics
from warmkv.deployments.metrics.instruments import reading
from warmkv.deployments.metrics.requests import RequestMetrics
from warmkv.deployments.metrics.streams import StreamMetrics
from warmkv.deployments.side_channel import SideChannel


class IngressMetrics:
    def __init__(
        self,
        channel: SideChannel,
        dispatcher: Dispatcher,
        streams: StreamMetrics,
        responses: Mapping[str, int],
    ) -> None:
        self._responses = responses
        self._dispatcher = dispatcher
        self._failed_audits = 0
        self.streams = streams
        self.requests = RequestMetrics()
        channel.on(GetMetrics, self._collect)
        channel.on(FailedAudit, self._count_failed_audit)

    def _count_failed_audit(self, _: FailedAudit) -> None:
        self._failed_audits += 1

    async def _collect(self, _: GetMetrics) -> list[Metric]:
        unanswered, resumed = len(self._dispatcher.queue), self._dispatcher.resumed_streams
        return [
            *self.requests.collect(),
            *self.streams.collect(),
            reading("num_requests_unanswered", "Choices without a first token.", unanswered),
            reading("resumed_streams_total", "Choices that outlived their replica.", resumed),
            reading("failed_audits_total", "Replicas whose pool was broken.", self._failed_audits),
            reading(
                "response_store_total", "Uses of the response store.", self._responses, "event"
            ),
        ]
