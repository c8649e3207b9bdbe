"""The routes of the Responses API, which are the only ones with a memory."""

import json
from functools import partial
from typing import Annotated, Literal

from fastapi import Query, Request, Response

from warmkv.deployments.api.body_reader import BodyReader
from warmkv.deployments.api.catalog import Target
from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.gate import outcome_of
from warmkv.deployments.api.protocols import responses
from warmkv.deployments.api.protocols.responses_body import ResponsesBody
from warmkv.deployments.api.protocols.responses_items import Item
from warmkv.deployments.api.requests import Json
from warmkv.deployments.api.response import GenerationResponse
from warmkv.deployments.api.response_store import (
    MAX_RESPONSE_BYTES,
    Bounds,
    ResponseStore,
    StoredResponse,
)
from warmkv.deployments.api.schemas import MAX_PARTS_IN_ALL
from warmkv.deployments.api.writer import Writer, encode_json
from warmkv.engine.errors import RequestError

MAX_LISTED_ITEMS = 100


class ResponseRoutes:
    def __init__(self, reader: BodyReader, store: ResponseStore, bounds: Bounds) -> None:
        self._reader, self._store, self._bounds = reader, store, bounds

    async def create(self, request: Request) -> Response:
        outcome = outcome_of(request.scope)
        tenant = outcome.tenant

        async def keep(key: str, stored: StoredResponse) -> bool:
            return await self._store.put(tenant, key, stored, self._bounds)

        def prepare(target: Target, body: ResponsesBody, items: list[Item]) -> Writer:
            keeper = keep if self._bounds.size_bytes else None
            return responses.prepare(target.model, body, outcome, items, keeper)

        def prepare_if_whole(
            target: Target, body: ResponsesBody
        ) -> tuple[Target, Writer | ResponsesBody]:
            is_whole = not (body.previous_response_id or _references(body))
            return target, prepare(target, body, body.items) if is_whole else body

        target, writer = await self._reader.process(
            request, ResponsesBody, prepare_if_whole, queues=True
        )
        if isinstance(body := writer, ResponsesBody):
            async with self._reader.place(tenant):
                previous, referred = await self._recall(tenant, body)
                writer = await self._reader.run(
                    tenant, lambda: prepare(target, body, _all_items(body, previous, referred))
                )
        assert isinstance(writer, Writer)
        return GenerationResponse(writer, target.fleet, outcome)

    async def retrieve(self, request: Request, response_id: str, stream: bool = False) -> Response:
        if stream:
            raise RequestError("A stored response cannot be streamed again.", "stream")
        stored = await self._get(request, response_id)
        return Response(stored.response, media_type="application/json")

    async def delete(self, request: Request, response_id: str) -> Json:
        if not await self._store.delete(outcome_of(request.scope).tenant, response_id):
            raise _not_found(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    async def input_items(
        self,
        request: Request,
        response_id: str,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=MAX_LISTED_ITEMS)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        stored, tenant = await self._get(request, response_id), outcome_of(request.scope).tenant
        async with self._reader.place(tenant):
            page = await self._reader.run(tenant, partial(_page, stored, after, limit, order))
        return Response(page, media_type="application/json")

    async def _get(self, request: Request, response_id: str) -> StoredResponse:
        if stored := await self._store.get(outcome_of(request.scope).tenant, response_id):
            return stored
        raise _not_found(response_id)

    async def _recall(
        self, tenant: str, body: ResponsesBody
    ) -> tuple[StoredResponse | None, list[bytes]]:
        """The previous response, and those whose items the input refers to."""
        previous, referred, size_bytes = None, [], 0
        if (key := body.previous_response_id) and not (
            previous := await self._store.get(tenant, key)
        ):
            message = f"Previous response with id '{key}' not found."
            raise ApiError(
                400, message, param="previous_response_id", code="previous_response_not_found"
            )
        for key, item_id in {responses.response_of(it): it for it in _references(body)}.items():
            if not (stored := await self._store.get(tenant, key)):
                raise _item_not_found(item_id)
            referred.append(stored.response)
            if (size_bytes := size_bytes + len(stored.response)) > MAX_RESPONSE_BYTES:
                message = f"The responses that input refers to exceed {MAX_RESPONSE_BYTES} bytes."
                raise RequestError(message, "input")
        return previous, referred


def _references(body: ResponsesBody) -> list[str]:
    return [item.id or "" for item in body.items if item.kind == "item_reference"]


def _all_items(
    body: ResponsesBody, previous: StoredResponse | None, referred: list[bytes]
) -> list[Item]:
    earlier = (
        json.loads(previous.inputs) + json.loads(previous.response)["output"] if previous else []
    )
    if (count := len(earlier) + len(body.items)) > MAX_PARTS_IN_ALL:
        message = f"The conversation has {count} items; the limit is {MAX_PARTS_IN_ALL}."
        raise RequestError(message, "input")
    outputs = {item["id"]: item for text in referred for item in json.loads(text)["output"]}
    items = list(map(Item.model_validate, earlier))
    for item in body.items:
        if item.kind == "item_reference":
            # Taken once: thousands of references to one long item would be a huge text.
            if (found := outputs.pop(item.id, None)) is None:
                raise _item_not_found(item.id or "")
            item = Item.model_validate(found)
        items.append(item)
    return items


def _page(stored: StoredResponse, after: str | None, limit: int, order: str) -> str:
    items = json.loads(stored.inputs)[:: 1 if order == "asc" else -1]
    if after is not None:
        ids = [item["id"] for item in items]
        if after not in ids:
            raise _item_not_found(after)
        items = items[ids.index(after) + 1 :]
    page = items[:limit]
    first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    ends = {"first_id": first, "last_id": last, "has_more": len(items) > limit}
    return encode_json({"object": "list", "data": page} | ends)


def _not_found(response_id: str) -> ApiError:
    return ApiError(404, f"Response with id '{response_id}' not found.")


def _item_not_found(item_id: str) -> ApiError:
    return ApiError(404, f"Item with id '{item_id}' not found.", param="input")
