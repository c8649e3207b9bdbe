"""Everything that one ingress counts."""

import asyncio
import contextlib

from prometheus_client import Metric

from warmkv.deployments.ingress.dispatcher import Dispatcher
from warmkv.deployments.messages import ChannelError, FailedAudit, GetMetrics, SeenPrefixes
from warmkv.deployments.metrics.instruments import reading
from warmkv.deployments.metrics.requests import RequestMetrics
from warmkv.deployments.metrics.streams import StreamMetrics
from warmkv.deployments.side_channel import SideChannel


class IngressMetrics:
    def __init__(
        self, channel: SideChannel, dispatcher: Dispatcher, streams: StreamMetrics
    ) -> None:
        self._channel = channel
        self._dispatcher = dispatcher
        self._failed_audits = 0
        self._sharing: asyncio.Future[list[None]] | None = None
        self.streams = streams
        self.requests = RequestMetrics()
        channel.on(GetMetrics, self._collect)
        channel.on(FailedAudit, self._count_failed_audit)
        channel.on(SeenPrefixes, lambda message: streams.history.learn(message.hashes))

    def _count_failed_audit(self, _: FailedAudit) -> None:
        self._failed_audits += 1

    async def _collect(self, question: GetMetrics) -> list[Metric]:
        """A scrape is also the occasion to tell the other ingresses of new prefixes."""
        history = self.streams.history
        if (not self._sharing or self._sharing.done()) and (news := history.take_news()):
            others = (it for it in question.ingresses if it != self._channel.address)
            self._sharing = asyncio.gather(*(self._share(other, news) for other in others))
        unanswered, resumed = len(self._dispatcher.queue), self._dispatcher.resumed_streams
        return [
            *self.requests.collect(),
            *self.streams.collect(),
            reading("num_requests_unanswered", "Choices without a first token.", unanswered),
            reading("resumed_streams_total", "Choices that outlived their replica.", resumed),
            reading("failed_audits_total", "Replicas whose pool was broken.", self._failed_audits),
        ]

    async def _share(self, ingress: str, news: bytes) -> None:
        with contextlib.suppress(ChannelError):
            await self._channel.tell(ingress, SeenPrefixes(news))
