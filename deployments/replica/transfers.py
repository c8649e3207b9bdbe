"""Moves KV between replicas: for a request, from a leaving replica, and to a new one.

In all three the receiver pulls, one batch at a time. A transfer that fails or runs out of time
keeps the batches that have arrived, and costs only the recomputation of the rest.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from warmkv.deployments.messages import Answer, Question
from warmkv.deployments.ray_compat import replica_name
from warmkv.deployments.routing.report import Report, Reporter
from warmkv.deployments.routing.transfer_limits import (
    HAND_OFF_DEADLINE_S,
    MAX_PULLS,
    PULL_DEADLINE_S,
    WARM_START_DEADLINE_S,
    bulk_limits,
)
from warmkv.deployments.routing.transfers import Pull, plan_hand_off, plan_warm_start
from warmkv.deployments.settings import ServerSettings
from warmkv.deployments.side_channel import SideChannel
from warmkv.engine.kv.fingerprint import Fingerprint
from warmkv.engine.kv.prefixes import CachedPrefixes
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.request import Request

if TYPE_CHECKING:
    from warmkv.deployments.replica.block_copier import BlockCopier, TransferBatch

logger = logging.getLogger(__name__)


@dataclass
class SiblingQuestion(Question[Answer]):
    fingerprint: Fingerprint  # the asker's


class GetReport(SiblingQuestion[Report]):
    pass


@dataclass
class GetHottest(SiblingQuestion[list[TokenChain]]):
    joiner: Report
    siblings: int


@dataclass
class TakePrefixes(SiblingQuestion[None]):
    leaver: str
    chains: list[TokenChain]


@dataclass
class GetBlocks(SiblingQuestion["TransferBatch | None"]):
    chain: TokenChain
    start: int


@dataclass
class Refresh(SiblingQuestion[None]):
    """Each export counted as a use, so the hottest prefix has become the oldest."""

    chains: list[TokenChain]


class Transfers:
    def __init__(
        self,
        settings: ServerSettings,
        channel: SideChannel,
        copier: BlockCopier,
        reporter: Reporter,
        fingerprint: Fingerprint,
    ) -> None:
        self._channel = channel
        self._loop = copier.loop
        self._fingerprint = fingerprint
        self._copier = copier
        self._reporter = reporter
        self.set_limits(settings)
        self._pulls: dict[asyncio.Task[None], TokenChain] = {}  # under way, for requests
        self._offered: CachedPrefixes | None = None  # in the latest hand-off
        self.blocks_received = self.blocks_sent = 0
        for kind in SiblingQuestion.__subclasses__():
            channel.on(kind, self._answer)

    def set_limits(self, settings: ServerSettings) -> None:
        self._bulk_limits = bulk_limits(settings, self._copier.bytes_per_token, self._copier.layout)

    async def prepare(self, request: Request, pull: Pull | None) -> None:
        """Fetch what the router suggests, or wait for a pull that brings the same prefix."""
        if not (pull or self._pulls):
            return
        tokens = request.known_tokens()
        if request.scores_prompt:
            del tokens[request.known_scores :]  # the rest is computed anyway
        coming = [
            task
            for task, chain in self._pulls.items()
            if chain.namespace == request.namespace and chain.tokens == tokens[: len(chain.tokens)]
        ]
        if pull and not coming and len(self._pulls) < MAX_PULLS:
            chain = request.chain(self._copier.block_size).prefix(pull.tokens)
            task = asyncio.create_task(self._pull_in_time(pull.holder, chain))
            self._pulls[task] = chain
            task.add_done_callback(self._pulls.pop)
            coming.append(task)
        if coming:
            await asyncio.wait(coming)

    async def warm_start(self, siblings: list[str]) -> None:
        """Take the siblings' hottest prefixes."""

        async def take(sibling: str) -> None:
            async with _best_effort("A warm start from", sibling, WARM_START_DEADLINE_S):
                question = GetHottest(self._fingerprint, await self._report(), len(siblings))
                chains = await self._ask(sibling, question)
                try:
                    await self._pull(sibling, chains)
                finally:
                    self._channel.notify(sibling, Refresh(self._fingerprint, chains))

        await asyncio.gather(*map(take, siblings))
        if self.blocks_received:
            logger.info("Took %d KV blocks from other replicas.", self.blocks_received)

    async def hand_off(self, siblings: list[str]) -> None:
        """Have the siblings pull this replica's most valuable prefixes.

        Once some have, a later call offers only what has been computed since.
        """
        reports: dict[str, Report] = {}

        async def consult(sibling: str) -> None:
            async with _best_effort("A hand-off to", sibling, PULL_DEADLINE_S):
                reports[sibling] = await self._ask(sibling, GetReport(self._fingerprint))

        async def give(sibling: str, chains: list[TokenChain]) -> None:
            async with _best_effort("A hand-off to", sibling, HAND_OFF_DEADLINE_S):
                offer = TakePrefixes(self._fingerprint, self._channel.address, chains)
                await self._ask(sibling, offer)
                logger.info("Handed %d prefixes to %s.", len(chains), replica_name(sibling))

        await asyncio.gather(*map(consult, siblings))
        if reports:
            self._offered = prefixes = await self._prefixes(since=self._offered)
            moves = await asyncio.to_thread(plan_hand_off, prefixes, reports, self._bulk_limits)
            gifts: dict[str, list[TokenChain]] = {}
            for move in moves:
                gifts.setdefault(move.receiver, []).append(move.chain)
            await asyncio.gather(*map(give, gifts, gifts.values()))

    async def _answer(self, question: SiblingQuestion[Any]) -> Any:
        if differences := self._fingerprint.differences(question.fingerprint):
            raise ValueError(f"The replicas differ in: {', '.join(differences)}.")
        match question:
            case GetReport():
                return await self._report()
            case GetHottest(_, joiner, siblings):
                prefixes, limits = await self._prefixes(), self._bulk_limits
                return await asyncio.to_thread(plan_warm_start, prefixes, joiner, siblings, limits)
            case TakePrefixes(_, leaver, chains):
                async with asyncio.timeout(HAND_OFF_DEADLINE_S):  # also if the leaver has gone
                    return await self._pull(leaver, chains)
            case GetBlocks(_, chain, start):
                if batch := await self._copier.read(chain, start):
                    self.blocks_sent += batch.stop - batch.start
                return batch
            case Refresh(_, chains):
                return self._copier.refresh(chains)

    async def _ask(self, sibling: str, question: SiblingQuestion[Answer]) -> Answer:
        return await self._channel.ask(sibling, question, timeout_s=HAND_OFF_DEADLINE_S)

    async def _report(self) -> Report:
        return await self._loop.run(lambda _: self._reporter.report())

    async def _prefixes(self, since: CachedPrefixes | None = None) -> CachedPrefixes:
        return await self._loop.run(lambda engine: engine.kv.prefixes(since))

    async def _pull_in_time(self, holder: str, chain: TokenChain) -> None:
        async with _best_effort("A pull from", holder, PULL_DEADLINE_S):
            await self._pull(holder, [chain])

    async def _pull(self, holder: str, chains: list[TokenChain]) -> None:
        """The hottest come first in `chains`, and must be the last to be evicted."""
        try:
            for chain in chains:
                await self._pull_chain(holder, chain)
                if snapshot := await self._copier.lacking_snapshot(chain):
                    await self._pull_chain(holder, snapshot)
        finally:
            self._copier.refresh(chains)

    async def _pull_chain(self, holder: str, chain: TokenChain) -> None:
        batch = await self._fetch(holder, chain, await self._copier.held_blocks(chain))
        while batch:
            # The next one travels while this one is written.
            following = asyncio.create_task(self._fetch(holder, chain, batch.stop))
            try:
                if not await self._copier.write(chain, batch):
                    break
                self.blocks_received += batch.stop - batch.start
                batch = await following
            finally:
                following.cancel()

    async def _fetch(self, holder: str, chain: TokenChain, start: int) -> TransferBatch | None:
        if start == len(chain.hashes):
            return None
        return await self._ask(holder, GetBlocks(self._fingerprint, chain, start))


@contextlib.asynccontextmanager
async def _best_effort(what: str, other: str, deadline_s: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(deadline_s):
            yield
    except TimeoutError:
        logger.info("%s %s ended at its deadline.", what, replica_name(other))
    except Exception as error:
        logger.warning("%s %s stopped early: %r", what, replica_name(other), error)
