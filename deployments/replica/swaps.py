"""Keeps one replica's weights at the version in its model's `SwapRecord`."""

from __future__ import annotations

import asyncio
import logging
import time
from functools import partial
from typing import TYPE_CHECKING

from warmkv.deployments.api.contract import UnavailableError
from warmkv.deployments.messages import (
    ChannelError,
    DropWeights,
    Followed,
    FollowSwap,
    StageWeights,
)
from warmkv.deployments.swap_record import Swap, SwapRecord
from warmkv.engine.errors import EngineFailedError, SwapError, WeightsChangedError
from warmkv.engine.frontend.async_engine import AsyncEngine
from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.engine.scheduler.request import Request

if TYPE_CHECKING:
    from warmkv.deployments.side_channel import SideChannel
    from warmkv.engine.swap import Staged, Weights

logger = logging.getLogger(__name__)

STAGED_FOR_S = 600.0  # the ingress that asked may have died, and the copy is large


class Swapper:
    """Messages only hasten it: a request for other weights also makes it read the record."""

    def __init__(
        self, weights: Weights, engine: AsyncEngine, record: SwapRecord, channel: SideChannel
    ) -> None:
        self._weights, self._engine, self._record = weights, engine, record
        self._version = ""  # as in `Request`
        self._is_draining = False
        self._staged: Staged | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._staging, self._following = asyncio.Lock(), asyncio.Lock()
        self._failure: EngineFailedError | None = None
        self._ended_last = 0
        self.swaps = self.ended_choices = 0
        channel.on(StageWeights, self._stage_ahead)
        channel.on(DropWeights, self._drop)
        channel.on(FollowSwap, lambda _: self.follow())

    def check_health(self) -> None:
        if self._failure:
            raise self._failure

    async def admit(self, request: Request) -> None:
        """Waits for a swap that the request is ahead of. The scheduler refuses one that lags."""
        if request.weights != self._version:
            try:
                await asyncio.shield(self.follow(unless=request.weights))
            except ChannelError as error:  # to the caller, that would mean a lost ingress
                raise UnavailableError(str(error)) from error
        elif self._is_draining and not request.output:
            raise WeightsChangedError
        self.check_health()

    async def follow(self, unless: str | None = None) -> Followed:
        """Raises `EngineFailedError`, now and from then on, if the weights cannot be had."""
        async with self._following:
            self.check_health()
            swap = None if self._version == unless else await self._record.read()
            if swap and swap.version != self._version:
                try:
                    await self._take(swap)
                except Exception as error:
                    cause = f"The weights that were swapped in cannot be loaded. {error}"
                    self._failure = EngineFailedError(cause)
                    raise self._failure from error
                finally:
                    self._is_draining = False
            await self._drop(DropWeights(self._version))
            return Followed(self._version, self._ended_last)

    async def _take(self, swap: Swap) -> None:
        staged, started = self._staged, time.monotonic()
        if swap.version == self._weights.version:  # it started from the very same files
            staged = self._weights.unchanged()
        elif not staged or staged.version != swap.version:
            staged = await self._stage(swap.checkpoint)
        if staged.version != swap.version:
            raise SwapError(f"{swap.checkpoint.name!r} has changed since. Swap again.")
        self._is_draining = True
        commit = partial(self._weights.commit, staged)
        self._ended_last = await self._engine.change_weights(commit, swap.drain_s)
        self._version = swap.version
        self.swaps, self.ended_choices = self.swaps + 1, self.ended_choices + self._ended_last
        seconds = time.monotonic() - started
        logger.info("Swapped in the weights of %r in %.2f s.", swap.checkpoint.name, seconds)

    async def _stage(self, checkpoint: Checkpoint) -> Staged:
        async with self._staging:
            self._keep(None)
            return await asyncio.to_thread(self._weights.stage, checkpoint)

    async def _stage_ahead(self, message: StageWeights) -> str | SwapError:
        self._ended_last = 0
        try:
            self._keep(staged := await self._stage(message.checkpoint))
        except SwapError as error:
            return SwapError(str(error))  # without the frames, which hold the half-made copy
        except Exception as error:
            logger.exception("The weights of %r were not read.", message.checkpoint.name)
            return SwapError(f"The weights were not read: {type(error).__name__}.")
        return staged.version

    async def _drop(self, message: DropWeights) -> None:
        if self._staged and self._staged.version == message.version:
            self._keep(None)

    def _keep(self, staged: Staged | None) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._staged = staged
        if staged:
            self._expiry = asyncio.get_running_loop().call_later(STAGED_FOR_S, self._keep, None)
