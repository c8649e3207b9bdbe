"""An engine's requests as asyncio streams."""

import asyncio
from collections.abc import AsyncGenerator, Callable

from warmkv.engine.engine import Engine
from warmkv.engine.frontend.step_loop import EngineFailedError, EngineLoop
from warmkv.engine.frontend.tenant_threads import TenantThreads
from warmkv.engine.scheduler.request import Request, Update
from warmkv.engine.scheduler.sequence import Constraint

CompileGrammar = Callable[[str, str], Constraint]  # takes a grammar and a tenant


class ConstraintMaker:
    def __init__(self, compile_grammar: CompileGrammar) -> None:
        self._compile_grammar = compile_grammar
        self._threads = TenantThreads()

    async def __call__(self, request: Request) -> Constraint | None:
        if request.grammar is None:
            return None
        tenant = request.tenant
        return await self._threads.run(tenant, self._compile_grammar, request.grammar, tenant)


class AsyncEngine:
    """Create it on the event loop that uses it."""

    def __init__(self, engine: Engine, compile_grammar: CompileGrammar) -> None:
        events = asyncio.get_running_loop()
        self._constraint_of = ConstraintMaker(compile_grammar)
        # An inbox holds at most its request's answer.
        self._inboxes: dict[str, asyncio.Queue[Update | EngineFailedError]] = {}

        def deliver(updates: list[Update]) -> None:
            events.call_soon_threadsafe(self._distribute, updates)

        def on_failure(failure: EngineFailedError) -> None:
            events.call_soon_threadsafe(self._fail_all, failure)

        self.loop = EngineLoop(engine, deliver, on_failure)

    async def stream(self, request: Request) -> AsyncGenerator[list[Update], None]:
        constraint = await self._constraint_of(request)
        inbox = self._inboxes[request.id] = asyncio.Queue()
        try:
            await self.loop.run(lambda engine: engine.scheduler.add(request, constraint))
            while True:
                updates: list[Update] = []
                while not updates or not inbox.empty():
                    if isinstance(item := await inbox.get(), EngineFailedError):
                        raise item
                    updates.append(item)
                yield updates
                if updates[-1].finish_reason:
                    return
        finally:
            del self._inboxes[request.id]
            self.loop.call(lambda engine: engine.scheduler.abort(request.id))

    def _distribute(self, updates: list[Update]) -> None:
        for update in updates:
            if inbox := self._inboxes.get(update.request_id):
                inbox.put_nowait(update)

    def _fail_all(self, failure: EngineFailedError) -> None:
        for inbox in self._inboxes.values():
            inbox.put_nowait(failure)
