"""Moves KV between replicas: for a request, from a leaving replica, and to a new one.

In all three the receiver pulls, one parcel at a time. A transfer that fails or runs out of time
keeps the parcels that have arrived, and costs only the recomputation of the rest.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any

from warmkv.deployments.routing.report import Report, Reporter
from warmkv.deployments.routing.transfer_limits import (
    HAND_OFF_DEADLINE_S,
    MAX_PULLS,
    PULL_DEADLINE_S,
    WARM_START_DEADLINE_S,
    bulk_limits,
)
from warmkv.deployments.routing.transfers import (
    CachedPrefixes,
    Pull,
    plan_hand_off,
    plan_warm_start,
)
from warmkv.deployments.settings import ServerSettings
from warmkv.deployments.side_channel import SideChannel, replica_name
from warmkv.engine.frontend.step_loop import EngineLoop
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.request import Request

if TYPE_CHECKING:
    from warmkv.deployments.replica.block_copier import BlockCopier, Parcel

logger = logging.getLogger(__name__)


class Transfers:
    """Siblings reach this object as the `transfers` of the side channel's target."""

    def __init__(
        self,
        settings: ServerSettings,
        channel: SideChannel,
        loop: EngineLoop,
        copier: BlockCopier,
        reporter: Reporter,
    ) -> None:
        self._channel = channel
        self._loop = loop
        self._copier = copier
        self._reporter = reporter
        self._bulk_limits = bulk_limits(settings, copier.bytes_per_token)
        self._pulls: dict[asyncio.Task[None], TokenChain] = {}  # under way, for requests
        self._offered: CachedPrefixes | None = None  # in the latest hand-off
        self.blocks_received = self.blocks_sent = 0

    async def prepare(self, request: Request, pull: Pull | None) -> None:
        """Fetch what the router suggests, or wait for a pull that brings the same prefix."""
        if not (pull or self._pulls):
            return
        tokens = request.known_tokens()
        coming = [
            task
            for task, chain in self._pulls.items()
            if chain.salt == request.salt and chain.tokens == tokens[: len(chain.tokens)]
        ]
        if pull and not coming and len(self._pulls) < MAX_PULLS:
            chain = TokenChain(tokens[: pull.tokens], self._copier.block_size, request.salt)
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
                chains = await self._ask(sibling, "hottest", await self._report(), len(siblings))
                await self._pull(sibling, chains)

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
                reports[sibling] = await self._ask(sibling, "report")

        async def give(sibling: str, chains: list[TokenChain]) -> None:
            async with _best_effort("A hand-off to", sibling, HAND_OFF_DEADLINE_S):
                await self._ask(sibling, "accept", self._channel.address, chains)
                logger.info("Handed %d prefixes to %s.", len(chains), replica_name(sibling))

        await asyncio.gather(*map(consult, siblings))
        if reports:
            self._offered = prefixes = await self._prefixes(since=self._offered)
            moves = await asyncio.to_thread(plan_hand_off, prefixes, reports, self._bulk_limits)
            gifts: dict[str, list[TokenChain]] = {}
            for move in moves:
                gifts.setdefault(move.receiver, []).append(move.chain)
            await asyncio.gather(*map(give, gifts, gifts.values()))

    async def answer(self, origin: object, question: str, *arguments: Any) -> Any:
        """Serve a sibling's `_ask`."""
        if origin != self._copier.origin:
            raise ValueError("The replicas differ in model or cache format.")
        answers: dict[str, Callable[..., Awaitable[Any]]] = {
            "report": self._report,
            "hottest": self._hottest,
            "accept": self._accept,
            "parcel": self._parcel,
        }
        return await answers[question](*arguments)

    async def _ask(self, sibling: str, question: str, *arguments: Any) -> Any:
        message = (self._copier.origin, question, *arguments)
        return await self._channel.ask(
            sibling, "transfers.answer", *message, timeout_s=HAND_OFF_DEADLINE_S
        )

    async def _report(self) -> Report:
        return await self._loop.run(lambda _: self._reporter.report())

    async def _hottest(self, joiner: Report, siblings: int) -> list[TokenChain]:
        prefixes = await self._prefixes()
        return await asyncio.to_thread(
            plan_warm_start, prefixes, joiner, siblings, self._bulk_limits
        )

    async def _accept(self, leaver: str, chains: list[TokenChain]) -> None:
        async with asyncio.timeout(HAND_OFF_DEADLINE_S):  # also if the leaver is gone by then
            await self._pull(leaver, chains)

    async def _parcel(self, chain: TokenChain, start: int) -> Parcel | None:
        if parcel := await self._copier.read(chain, start):
            self.blocks_sent += parcel.stop - parcel.start
        return parcel

    async def _prefixes(self, since: CachedPrefixes | None = None) -> CachedPrefixes:
        return await self._loop.run(lambda engine: CachedPrefixes(engine.scheduler.pool, since))

    async def _pull_in_time(self, holder: str, chain: TokenChain) -> None:
        async with _best_effort("A pull from", holder, PULL_DEADLINE_S):
            await self._pull(holder, [chain])

    async def _pull(self, holder: str, chains: Iterable[TokenChain]) -> None:
        for chain in chains:
            parcel = await self._fetch(holder, chain, await self._copier.held_blocks(chain))
            while parcel:
                # The next one travels while this one is written.
                following = asyncio.create_task(self._fetch(holder, chain, parcel.stop))
                try:
                    if not await self._copier.write(chain, parcel):
                        break
                    self.blocks_received += parcel.stop - parcel.start
                    parcel = await following
                finally:
                    following.cancel()

    async def _fetch(self, holder: str, chain: TokenChain, start: int) -> Parcel | None:
        if start == len(chain.hashes):
            return None
        parcel: Parcel | None = await self._ask(holder, "parcel", chain, start)
        return parcel


@contextlib.asynccontextmanager
async def _best_effort(what: str, other: str, deadline_s: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(deadline_s):
            yield
    except TimeoutError:
        logger.info("%s %s ended at its deadline.", what, replica_name(other))
    except Exception as error:
        logger.warning("%s %s stopped early: %r", what, replica_name(other), error)
