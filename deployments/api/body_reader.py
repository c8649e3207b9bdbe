"""Reads request bodies under their limits, and does the work on them off the event loop."""

import re
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from warmkv.deployments.api import schemas
from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.gate import ClientLeftError, outcome_of
from warmkv.deployments.api.jobs import ServedModel
from warmkv.engine.errors import OverloadedError, RequestError
from warmkv.engine.frontend.tenant_threads import TenantThreads

T = TypeVar("T")
B = TypeVar("B", bound=schemas.Body)

MAX_UNPROCESSED_BODIES = 1024  # of one tenant
# Short bodies have threads of their own: on a server without keys, all clients are one tenant.
SHORT_BODY_BYTES = 16 * 1024
MAX_GZIP_MEMBERS = 256  # each costs a copy of the rest of the body
_COMPRESSED = ("gzip", "x-gzip", "deflate")
_GZIP_MAGIC = b"\x1f\x8b"
_JSON_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{")


class BodyReader:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._short_bodies, self._long_bodies = TenantThreads(), TenantThreads()
        self._unprocessed: Counter[str] = Counter()  # by tenant

    @asynccontextmanager
    async def place(self, tenant: str) -> AsyncIterator[None]:
        """One of the tenant's places for requests that have yet to reach the fleet."""
        if self._unprocessed[tenant] >= MAX_UNPROCESSED_BODIES:
            raise OverloadedError(f"{MAX_UNPROCESSED_BODIES} of your requests wait to be read.")
        self._unprocessed[tenant] += 1
        try:
            yield
        finally:
            self._unprocessed[tenant] -= 1

    async def process(self, request: Request, kind: type[B], use: Callable[[B], T]) -> T:
        tenant = outcome_of(request.scope).tenant
        encoding = request.headers.get("content-encoding", "identity").strip().lower()

        def work(text: bytearray) -> T:
            body = schemas.validate(kind, _decode(text, encoding))
            self._model.check_name(body.model)
            return use(body)

        async with self.place(tenant):
            text = await _read_body(request)
            is_short = len(text) <= SHORT_BODY_BYTES and encoding not in _COMPRESSED
            threads = self._short_bodies if is_short else self._long_bodies
            return await threads.run(tenant, work, text)

    async def run(self, tenant: str, work: Callable[[], T]) -> T:
        """Work that may be long, although its body was not."""
        return await self._long_bodies.run(tenant, work)


async def _read_body(request: Request) -> bytearray:
    if int(request.headers.get("content-length", 0)) > schemas.MAX_BODY_BYTES:
        raise schemas.too_large()
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > schemas.MAX_BODY_BYTES:
                raise schemas.too_large()
    except ClientDisconnect:
        raise ClientLeftError from None
    return body


def _decode(body: bytearray, encoding: str) -> dict[str, object]:
    # A proxy may have decompressed the body, and left the header.
    if encoding in _COMPRESSED and not _JSON_OBJECT.match(body):
        return schemas.read_json(_decompress(body, encoding))
    try:  # whatever the header says: some clients put the character set there
        return schemas.read_json(body)
    except RequestError:
        if encoding in ("identity", "utf-8", *_COMPRESSED):
            raise
        message = f"Content-Encoding {encoding!r} is not supported. Use gzip, deflate or none."
        raise ApiError(415, message, headers={"accept-encoding": "gzip, deflate"}) from None


def _decompress(body: bytes | bytearray, encoding: str) -> bytearray:
    text = bytearray()
    for _ in range(MAX_GZIP_MEMBERS):
        stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip's header or zlib's
        try:
            text += stream.decompress(body, schemas.MAX_BODY_BYTES + 1 - len(text))
        except zlib.error as error:
            raise RequestError(f"The request is not valid {encoding}: {error}.") from error
        if len(text) > schemas.MAX_BODY_BYTES:
            raise schemas.too_large()
        if not stream.eof:
            raise RequestError(f"The request's {encoding} stream is cut short.")
        if not (body := stream.unused_data).startswith(_GZIP_MAGIC):
            return text
    raise RequestError(f"The request has more than {MAX_GZIP_MEMBERS} gzip members.")
