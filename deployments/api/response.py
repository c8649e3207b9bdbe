"""Sends a generation over ASGI, for as long as its client stays."""

import asyncio
import time
from contextlib import aclosing

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warmkv.deployments.api.contract import Fleet
from warmkv.deployments.api.gate import ClientLeftError
from warmkv.deployments.api.generation import Generation
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.writer import Writer

# A client that reads nothing for this long has left. Only Ray's direct ingress lets a send wait:
# behind its proxy, the rest of the answer is buffered.
SEND_TIMEOUT_S = 60.0
UNENFORCED_HEADER = "x-warmkv-unenforced"
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds chunks back
}


class GenerationResponse(Response):
    """Begins only with the first tokens, so that a refusal can still be an HTTP status."""

    def __init__(self, writer: Writer, fleet: Fleet, outcome: Outcome) -> None:
        super().__init__()
        self._generation = Generation(writer, fleet, outcome)
        self._stream = writer.streams
        keywords = ", ".join(sorted(writer.job.unenforced))
        self._headers_of_job = {UNENFORCED_HEADER: keywords} if keywords else {}
        self._is_complete = False
        self._sending_since: float | None = None  # by `time.monotonic`, while a chunk is on its way

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = (
            self._send_events(send) if self._stream else self._send_whole(scope, receive, send)
        )
        work = asyncio.create_task(sending)

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not self._is_complete:  # a server also says this once a response has ended
                work.cancel()

        async def cancel_on_stall() -> None:
            """One timer for the stream, since one for each chunk is costly."""
            waited_s = 0.0
            while waited_s < SEND_TIMEOUT_S:
                await asyncio.sleep(SEND_TIMEOUT_S - waited_s)
                waited_s = time.monotonic() - self._sending_since if self._sending_since else 0.0
            work.cancel()

        watches = [asyncio.create_task(it()) for it in (cancel_on_disconnect, cancel_on_stall)]
        try:
            await work
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ClientLeftError from None
        finally:
            for watch in watches:
                watch.cancel()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await self._generation.whole_text()
        self._is_complete = True
        await Response(body, 200, self._headers_of_job, "application/json")(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        has_begun = False
        async with aclosing(self._generation.events()) as events:
            async for data, self._is_complete in events:
                if not has_begun:
                    has_begun = True
                    headers = Headers(_STREAM_HEADERS | self._headers_of_job).raw
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                more, self._sending_since = not self._is_complete, time.monotonic()
                await send({"type": "http.response.body", "body": data, "more_body": more})
                self._sending_since = None
