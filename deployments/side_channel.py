"""Messages from one Serve replica to a chosen other.

A deployment handle cannot choose its replica, misses one that is draining, and counts as load.
This channel goes to the replica's actor instead. A replica's address is its actor's name.
"""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Coroutine
from operator import attrgetter
from typing import Any, ClassVar

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

SERVE_NAMESPACE = "serve"
DELIVERY_TIMEOUT_S = 30.0


class ChannelError(RuntimeError):
    """The other replica is gone, not listening, too slow, or failed to answer."""


class SideChannel:
    """This process's end. Others call methods of `target`, which run on this event loop.

    A method's name may be a dotted path, such as "transfers.report".
    """

    _listening: ClassVar["SideChannel | None"] = None

    def __init__(self, target: object) -> None:
        self.address: str = ray.get_runtime_context().get_actor_name() or ""
        self._target = target
        self._events = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        SideChannel._listening = self

    async def tell(self, address: str, method: str, *arguments: Any) -> None:
        """Call a plain method there. Returns once the call is queued on its event loop."""
        await _post(address, "_on_tell", method, arguments)

    async def ask(
        self, address: str, method: str, *arguments: Any, timeout_s: float = DELIVERY_TIMEOUT_S
    ) -> Any:
        """Call a coroutine method there, and return its result. Arrays arrive read-only."""
        # Ray runs only plain functions in another's actor, so the answer is a second message.
        number = next(self._numbers)
        answer = self._questions[number] = self._events.create_future()
        try:
            async with asyncio.timeout(timeout_s):
                await _post(address, "_on_question", self.address, number, method, arguments)
                result = await answer
        except TimeoutError:
            raise ChannelError(f"{replica_name(address)} did not answer in time.") from None
        finally:
            del self._questions[number]
        if isinstance(result, ChannelError):
            raise result
        return result

    def notify(self, address: str, method: str, *arguments: Any) -> None:
        """`ask` in the background, where nothing depends on the message's arrival."""

        async def send() -> None:
            with contextlib.suppress(ChannelError):
                await self.ask(address, method, *arguments)

        self._start(send())

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._events.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _on_tell(self, method: str, arguments: tuple[Any, ...]) -> None:
        attrgetter(method)(self._target)(*arguments)

    def _on_question(
        self, asker: str, number: int, method: str, arguments: tuple[Any, ...]
    ) -> None:
        async def answer() -> None:
            try:
                result = await attrgetter(method)(self._target)(*arguments)
            except Exception as error:
                result = ChannelError(f"{replica_name(self.address)} failed: {error!r}")
            try:
                await _post(asker, "_on_answer", number, result)
            except ChannelError:
                return  # nobody is left to tell

        self._start(answer())

    def _on_answer(self, number: int, result: Any) -> None:
        if (answer := self._questions.get(number)) and not answer.done():
            answer.set_result(result)


def replica_name(address: str) -> str:
    """The id that Ray's own logs and status show. An address is `PREFIX::app#deployment#id`."""
    return address.rpartition("#")[2]


async def _post(address: str, handler: str, *arguments: Any) -> None:
    try:
        async with asyncio.timeout(DELIVERY_TIMEOUT_S):
            await _actor(address).__ray_call__.remote(_receive, handler, arguments)
    except (RayError, ValueError, TimeoutError) as error:
        cause = type(error).__name__
        raise ChannelError(f"{replica_name(address)} could not be reached: {cause}.") from error


@functools.lru_cache(maxsize=1024)
def _actor(address: str) -> "ActorHandle[Any]":
    return ray.get_actor(address, namespace=SERVE_NAMESPACE)


def _receive(_actor: object, handler: str, arguments: tuple[Any, ...]) -> None:
    channel = SideChannel._listening
    if channel is None:
        raise ChannelError("This replica is still starting.")
    channel._events.call_soon_threadsafe(getattr(channel, handler), *arguments)
