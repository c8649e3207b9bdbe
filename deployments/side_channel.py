"""Messages from one Serve replica to a chosen other.

A deployment handle cannot choose its replica, misses one that is draining, and counts as load.
This channel goes to the replica's actor instead.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar, NamedTuple, TypeVar

from warmkv.deployments.messages import Answer, ChannelError, Question
from warmkv.deployments.ray_compat import own_address, replica_name, run_in_replica

DELIVERY_TIMEOUT_S = 30.0

M = TypeVar("M")


class _Asked(NamedTuple):
    asker: str
    number: int
    question: Question[Any]


class _Answered(NamedTuple):
    number: int
    result: Any


class SideChannel:
    """This process's end. A message's type chooses its handler, which runs on this event loop."""

    _listening: ClassVar["SideChannel | None"] = None

    def __init__(self) -> None:
        self.address = own_address()
        self._handlers: dict[type, Any] = {_Asked: self._on_question, _Answered: self._on_answer}
        self._events = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        SideChannel._listening = self

    def on(self, kind: type[M], handler: Callable[[M], object]) -> None:
        self._handlers[kind] = handler

    @staticmethod
    async def tell(address: str, message: object) -> None:
        """Returns once the message is queued on the other's event loop."""
        await run_in_replica(address, _receive, message, timeout_s=DELIVERY_TIMEOUT_S)

    @staticmethod
    async def ping(address: str) -> None:
        """Returns once the other's event loop has run."""
        await run_in_replica(address, _ignore, None, timeout_s=DELIVERY_TIMEOUT_S)

    async def ask(
        self, address: str, question: Question[Answer], *, timeout_s: float = DELIVERY_TIMEOUT_S
    ) -> Answer:
        """Arrays in the answer arrive read-only."""
        # Ray runs only plain functions in another's actor, so the answer is a second message.
        number = next(self._numbers)
        answer = self._questions[number] = self._events.create_future()
        try:
            async with asyncio.timeout(timeout_s):
                await self.tell(address, _Asked(self.address, number, question))
                result: Answer | ChannelError = await answer
        except TimeoutError:
            raise ChannelError(f"{replica_name(address)} did not answer in time.") from None
        finally:
            del self._questions[number]
        if isinstance(result, ChannelError):
            raise result
        return result

    def notify(self, address: str, question: Question[Any]) -> None:
        """`ask` in the background, where nothing depends on the message's arrival."""
        self._start(self.ask(address, question))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            with contextlib.suppress(ChannelError):  # nobody is left to tell
                await work

        task = self._events.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _on_question(self, asked: _Asked) -> None:
        async def answer() -> None:
            try:
                result = await self._handlers[type(asked.question)](asked.question)
            except Exception as error:
                result = ChannelError(f"{replica_name(self.address)} failed: {error!r}")
            await self.tell(asked.asker, _Answered(asked.number, result))

        self._start(answer())

    def _on_answer(self, answered: _Answered) -> None:
        if (answer := self._questions.get(answered.number)) and not answer.done():
            answer.set_result(answered.result)


def _ignore(_actor: object, _message: object) -> None:
    pass


def _receive(_actor: object, message: object) -> None:
    channel = SideChannel._listening
    if channel is None:
        raise ChannelError("This replica is still starting.")
    channel._events.call_soon_threadsafe(channel._handlers[type(message)], message)
