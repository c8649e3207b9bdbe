"""Runs the lines of a file in OpenAI's batch format as the HTTP routes would run them."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

from warmkv.deployments.api import schemas
from warmkv.deployments.api.catalog import Catalog, Target
from warmkv.deployments.api.errors import as_api_error
from warmkv.deployments.api.generation import Generation
from warmkv.deployments.api.outcome import Outcome
from warmkv.deployments.api.protocols import chat, completions, responses
from warmkv.deployments.api.protocols.responses_body import ResponsesBody
from warmkv.deployments.api.requests import Json
from warmkv.deployments.api.writer import Writer
from warmkv.engine.errors import RequestError

_ROUTES: dict[str, tuple[type[schemas.Body], Callable[..., Writer]]] = {
    "/v1/chat/completions": (chat.ChatBody, chat.prepare),
    "/v1/completions": (completions.CompletionBody, completions.prepare),
    "/v1/responses": (ResponsesBody, responses.prepare),
}


class BatchRunner:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._lines_by_id: dict[str | int, int] = {}

    async def run(
        self, lines: Iterator[tuple[int, str]], write: Callable[[Json], None], *, at_once: int
    ) -> None:
        """Write one row for each numbered line, as it finishes. Reads only what it is running."""

        async def work() -> None:
            for number, line in lines:
                write(await self._row(number, line))

        await asyncio.gather(*(work() for _ in range(at_once)))

    async def _row(self, number: int, line: str) -> Json:
        outcome, custom_id, status, problem = Outcome(), None, 200, None
        try:
            entry = _read_entry(line)
            custom_id = entry.get("custom_id")
            self._claim(custom_id, number)
            target, writer = await asyncio.to_thread(self._prepare, entry, outcome)
            body = await Generation(writer, target.fleet, outcome).whole()
        except Exception as failure:
            error = as_api_error(failure)
            status, body, detail = error.status, error.body, error.body["error"]
            message = f"Line {number}: {detail['message']}"
            problem = {"code": detail["code"] or detail["type"], "message": message}
        return {
            "id": f"batch_req_{outcome.id}",
            "custom_id": custom_id if isinstance(custom_id, str | int) else None,
            "response": {"status_code": status, "request_id": outcome.id, "body": body},
            "error": problem,
        }

    def _claim(self, custom_id: Any, number: int) -> None:
        """Rows come out of order, so only its id ties one to its line."""
        if not isinstance(custom_id, str | int):
            raise RequestError("custom_id must be given, as a string.", "custom_id")
        if (first := self._lines_by_id.setdefault(custom_id, number)) != number:
            raise RequestError(f"Line {first} has the same custom_id.", "custom_id")

    def _prepare(self, entry: Json, outcome: Outcome) -> tuple[Target, Writer]:
        url, data = entry.get("url"), entry.get("body")
        if entry.get("method") is not None and str(entry["method"]).upper() != "POST":
            raise RequestError("method must be POST.", "method")
        if not isinstance(url, str) or url not in _ROUTES:
            raise RequestError(f"url must be one of {', '.join(_ROUTES)}.", "url")
        if not isinstance(data, dict):
            raise RequestError("body must be a JSON object.", "body")
        target = self._catalog.resolve(data.get("model"))
        kind, prepare = _ROUTES[url]
        return target, prepare(target.model, schemas.validate(kind, data), outcome)


def _read_entry(line: str) -> Json:
    """`line` was read with `surrogateescape`, so that bad bytes spoil no other line."""
    try:
        text = line.encode()
    except UnicodeError:
        text = b"\0"
    if b"\0" in text:
        raise RequestError("This is not UTF-8 text. Save the file as UTF-8.")
    if len(text) > schemas.MAX_BODY_BYTES:
        raise schemas.too_large()
    return schemas.read_json(text)
