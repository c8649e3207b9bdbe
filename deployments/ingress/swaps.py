"""Swaps one model's weights in all its replicas, and knows which version requests are to have.

Every replica first reads and checks the weights, beside its steps. Only if all succeed is the swap
recorded, and from then on it happens, whichever process dies. Other ingresses are not told: they
read the record when a replica refuses their version.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection
from typing import TYPE_CHECKING

from warmkv.deployments.api.contract import (
    ModelReplacedError,
    SwapConflictError,
    Swapped,
    UnavailableError,
)
from warmkv.deployments.messages import (
    Answer,
    ChannelError,
    DropWeights,
    FollowSwap,
    Question,
    StageWeights,
)
from warmkv.deployments.swap_record import Swap, SwapRecord
from warmkv.engine.errors import StartupError, SwapError, WeightsChangedError
from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.engine.scheduler.request import Request

if TYPE_CHECKING:
    from warmkv.deployments.side_channel import SideChannel

REPLICA_TIMEOUT_S = 3600.0  # a replica may have to download the weights
DEPARTURE_POLL_S = 0.5
MAX_ASKS = 40  # a poll apart, they outlast the time in which Serve finds a replica dead


class FleetSwaps:
    """The API's `Swaps`."""

    def __init__(
        self,
        record: SwapRecord,
        channel: "SideChannel",
        find: Callable[[str, str | None], Checkpoint],
        serving: Callable[[], Collection[str]],
        all_replicas: Callable[[], Awaitable[Collection[str]]],
    ) -> None:
        """`serving` are those that get this ingress's requests. The rest are starting."""
        self._record, self._channel, self._find = record, channel, find
        self._serving, self._all_replicas = serving, all_replicas
        self._swapping: asyncio.Task[Swapped] | None = None
        self.version = ""

    async def swap(self, source: str, revision: str | None, drain_s: float) -> Swapped:
        if self._swapping and not self._swapping.done():
            raise SwapConflictError("Another swap of this model's weights is under way.")
        self._swapping = asyncio.create_task(self._swap(source, revision, drain_s))
        try:
            return await asyncio.shield(self._swapping)  # it goes on if the operator hangs up
        except ChannelError as error:
            raise UnavailableError(str(error)) from error

    async def explain_refusal(self, request: Request) -> UnavailableError:
        """What to raise for a request that was for other weights than its replica's."""
        with contextlib.suppress(ChannelError):
            swap = await self._record.read()
            self.version = version = swap.version if swap else ""
            if version != request.weights:
                return ModelReplacedError(str(WeightsChangedError()))
        return UnavailableError(str(WeightsChangedError()))

    async def _swap(self, source: str, revision: str | None, drain_s: float) -> Swapped:
        checkpoint = await asyncio.to_thread(self._find, source, revision)
        version = await self._stage(checkpoint)
        await self._record.write(Swap(checkpoint, version, drain_s))
        self.version, serving = version, set(self._serving())
        followed, _ = await asyncio.gather(self._ask_all(FollowSwap()), self._tell_others(serving))
        if silent := serving.intersection(self._serving()) - followed.keys():
            raise UnavailableError(
                f"The swap is recorded, but {len(silent)} of the replicas have not confirmed it. "
                "Swap again."
            )
        if serving and not followed:
            raise UnavailableError(
                "The swap is recorded, but every replica was lost before it had the new weights. "
                "Their replacements will load them."
            )
        if any(it.version != version for it in followed.values()):
            raise SwapConflictError("A later swap has replaced these weights already.")
        return Swapped(version, len(followed), sum(it.ended_choices for it in followed.values()))

    async def _stage(self, checkpoint: Checkpoint) -> str:
        """Returns the version. With no replica to check the weights, it only reads them."""
        staged = await self._ask_all(StageWeights(checkpoint))
        versions = {address: it for address, it in staged.items() if isinstance(it, str)}
        refusal = next((it for it in staged.values() if isinstance(it, SwapError)), None)
        if len(set(versions.values())) > 1:
            refusal = SwapError(f"Replicas found different weights in {checkpoint.name!r}.")
        if refusal:
            for address, version in versions.items():
                self._channel.notify(address, DropWeights(version))
            raise refusal
        try:
            return min(versions.values(), default="") or await asyncio.to_thread(
                checkpoint.weights_version
            )
        except (StartupError, OSError) as error:
            raise SwapError(str(error)) from error

    async def _tell_others(self, told: Collection[str]) -> None:
        """One that is starting may have read the record just before it changed."""
        with contextlib.suppress(ChannelError):
            for address in await self._all_replicas():
                if address not in told:
                    self._channel.notify(address, FollowSwap())

    async def _ask_all(self, question: Question[Answer]) -> dict[str, Answer]:
        """The answers of the replicas that neither fail nor leave meanwhile."""
        asked = {asyncio.create_task(self._ask(it, question)): it for it in self._serving()}
        try:
            while awaited := [
                t for t, it in asked.items() if it in self._serving() and not t.done()
            ]:
                await asyncio.wait(awaited, timeout=DEPARTURE_POLL_S)
            return {it: t.result() for t, it in asked.items() if t.done() and not t.exception()}
        finally:
            for task in asked:
                task.cancel()

    async def _ask(self, address: str, question: Question[Answer]) -> Answer:
        """A replica may fail to answer and yet live on, with the old weights."""
        async with asyncio.timeout(REPLICA_TIMEOUT_S):
            for _ in range(MAX_ASKS):
                with contextlib.suppress(ChannelError):
                    return await self._channel.ask(address, question, timeout_s=REPLICA_TIMEOUT_S)
                await asyncio.sleep(DEPARTURE_POLL_S)
        raise ChannelError("It does not answer.")
