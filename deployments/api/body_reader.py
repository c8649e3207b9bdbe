"""Reads request bodies under their limits, and does the work on them off the event loop."""

import asyncio
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from starlette.requests import ClientDisconnect, Request

from warmkv.deployments.api import schemas
from warmkv.deployments.api.catalog import Catalog, Target
from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.gate import ClientLeftError, outcome_of
from warmkv.deployments.api.outcome import Outcome
from warmkv.engine.errors import OverloadedError, RequestError
from warmkv.engine.frontend.tenant_threads import TenantThreads

T = TypeVar("T")
B = TypeVar("B", bound=schemas.Body)

MAX_UNPROCESSED_BODIES = 1024  # of one tenant
READ_TIMEOUT_S = 30.0  # of silence, or of lag behind the slowest rate
SLOWEST_BYTES_PER_S = 8 * 1024
STALLED_S = 1.0  # a body that is silent for this long may lose its place
# Short bodies have threads of their own: on a server without keys, all clients are one tenant.
SHORT_BODY_BYTES = 16 * 1024
ADAPTERS_READ_AT_ONCE = 4  # for one tenant
MAX_GZIP_MEMBERS = 256  # each costs a copy of the rest of the body
_COMPRESSED = ("gzip", "x-gzip", "deflate")
_GZIP_MAGIC = b"\x1f\x8b"
_JSON_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{")


class _ForAdapter(NamedTuple, Generic[B]):
    name: str
    body: B


class BodyReader:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._short_bodies, self._long_bodies = TenantThreads(), TenantThreads()
        self._adapters = TenantThreads(ADAPTERS_READ_AT_ONCE)
        self._resolving = WeakValueDictionary[tuple[str, str], asyncio.Lock]()  # by tenant and name
        # These go by tenant.
        self._unprocessed: Counter[str] = Counter()
        self._preparing: Counter[str] = Counter()  # those that are read, and bound for a queue
        # The deadline of each body that is being read, and when it last grew; the earliest first.
        self._reading: dict[str, dict[asyncio.Timeout, float]] = defaultdict(dict)

    @asynccontextmanager
    async def place(self, tenant: str) -> AsyncIterator[None]:
        """One of the tenant's places for requests that have yet to reach the fleet."""
        if self._unprocessed[tenant] >= MAX_UNPROCESSED_BODIES and not self._end_a_stall(tenant):
            raise OverloadedError(f"{MAX_UNPROCESSED_BODIES} of your requests wait to be read.")
        self._unprocessed[tenant] += 1
        try:
            yield
        finally:
            self._unprocessed[tenant] -= 1

    async def process(
        self, request: Request, kind: type[B], use: Callable[[Target, B], T], *, queues: bool
    ) -> T:
        """`use` gets the body, and the model that it names.

        A request that `queues` is refused as soon as it is clear that it would find no room.
        """
        outcome = outcome_of(request.scope)
        tenant = outcome.tenant
        encoding = request.headers.get("content-encoding", "identity").strip().lower()

        def finish(target: Target, body: B) -> T:
            if queues and (refusal := target.fleet.refusal(tenant, ahead=0)):
                raise refusal
            return use(target, body)

        def work(text: bytearray) -> T | _ForAdapter[B]:
            body = schemas.validate(kind, _decode(text, encoding))
            if body.model and self._catalog.may_be_adapter(body.model):
                return _ForAdapter(body.model, body)
            return finish(self._catalog.resolve(body.model, outcome), body)

        async with self.place(tenant):
            text = outcome.body = outcome.body or await self._read(request, tenant)
            if queues:
                self._refuse_if_all_are_full(tenant)
            is_short = len(text) <= SHORT_BODY_BYTES and encoding not in _COMPRESSED
            threads = self._short_bodies if is_short else self._long_bodies
            self._preparing[tenant] += queues
            try:
                result = await threads.run(tenant, work, text)
                if not isinstance(result, _ForAdapter):
                    return result
                target = await self._resolve_adapter(result.name, outcome)
                return await threads.run(tenant, finish, target, result.body)
            finally:
                self._preparing[tenant] -= queues

    async def run(self, tenant: str, work: Callable[[], T]) -> T:
        """Work that may be long, although its body was not."""
        return await self._long_bodies.run(tenant, work)

    async def _resolve_adapter(self, name: str, outcome: Outcome) -> Target:
        """Reading it may take seconds, in which a tenant's requests for it use one thread."""
        async with self._resolving.setdefault((outcome.tenant, name), asyncio.Lock()):
            return await self._adapters.run(outcome.tenant, self._catalog.resolve, name, outcome)

    def _refuse_if_all_are_full(self, tenant: str) -> None:
        """Only parsing would tell which model the request is for."""
        refusal, ahead = None, self._preparing[tenant]
        for target in self._catalog.targets:
            if not (refusal := target.fleet.refusal(tenant, ahead=ahead)):
                return
        if refusal:
            raise refusal

    async def _read(self, request: Request, tenant: str) -> bytearray:
        if int(request.headers.get("content-length", 0)) > schemas.MAX_BODY_BYTES:
            raise schemas.too_large()
        body, reading, clock = bytearray(), self._reading[tenant], asyncio.get_running_loop().time
        deadline, started = asyncio.timeout(READ_TIMEOUT_S), clock()
        try:
            async with deadline:
                reading[deadline] = started
                async for part in request.stream():
                    body += part
                    if len(body) > schemas.MAX_BODY_BYTES:
                        raise schemas.too_large()
                    if part and reading.pop(deadline, None) is not None:
                        reading[deadline] = now = clock()
                        earned = started + len(body) / SLOWEST_BYTES_PER_S
                        deadline.reschedule(min(now, earned) + READ_TIMEOUT_S)
        except ClientDisconnect:
            raise ClientLeftError from None
        except TimeoutError:
            message = f"The request's body stalled: {len(body)} bytes in {clock() - started:.0f} s."
            raise ApiError(408, message, code="timeout", headers={"connection": "close"}) from None
        finally:
            reading.pop(deadline, None)
        return body

    def _end_a_stall(self, tenant: str) -> bool:
        """The body that has been silent longest gives up its place, or such would fill them all."""
        reading, now = self._reading[tenant], asyncio.get_running_loop().time()
        deadline = next(iter(reading), None)
        if deadline is None or now - reading[deadline] < STALLED_S:
            return False
        del reading[deadline]
        if not deadline.expired():
            deadline.reschedule(now)
        return True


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
