"""Sends streamed completions to a server and times their chunks."""

import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from itertools import pairwise
from typing import Any, Self

import aiohttp
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, ValidationError
from yarl import URL

from warmkv.bench import BenchError
from warmkv.bench.text import one_line
from warmkv.bench.workloads import Body

DEFAULT_URL = "http://127.0.0.1:8000"
MAX_ERROR_BYTES = 4096


@dataclass(frozen=True)
class Answer:
    prompt_tokens: int
    cached_tokens: int | None  # None: the server didn't say
    ttft_s: float
    latency_s: float
    chunk_gaps_s: list[float]
    output_tokens: int


class _Choice(BaseModel):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.text or any(it for key, it in (self.delta or {}).items() if key != "role"))


class _PromptDetails(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


def api_root(address: str) -> URL:
    """The server's /v1 URL, from an address given with or without that ending and a scheme."""
    try:
        url = URL(address if "://" in address else f"http://{address}")
    except ValueError as error:
        raise BenchError(f"The server's address is not a URL: {error}.") from None
    if url.user or url.password:  # it would end up in messages and saved runs
        raise BenchError("The URL holds a user or password. A key belongs in OPENAI_API_KEY.")
    if url.scheme not in ("http", "https") or not url.host:
        raise BenchError(f"{address!r} is not a URL like {DEFAULT_URL}.")
    return url.with_path(url.path.rstrip("/").removesuffix("/v1") + "/v1")


class Client:
    """One server's API. Use it with `async with`; every failure is a `BenchError`."""

    def __init__(self, root: URL, api_key: str, timeout_s: float) -> None:
        if not api_key.isprintable():
            raise BenchError("OPENAI_API_KEY holds a control character.")
        self._root = root
        self._timeout_s = timeout_s
        self._http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=aiohttp.ClientTimeout(total=timeout_s),
            # A limit would queue users in the client. Connections aren't reused, because some
            # servers close one after a stream without saying so.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def first_model(self) -> str:
        async with self._request("GET", "models") as response:
            try:
                return str((await response.json(content_type=None))["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise BenchError(f"{response.url} lists no model. Name one with --model.") from None

    async def complete(self, model: str, body: Body) -> Answer:
        route = "chat/completions" if "messages" in body else "completions"
        fields = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        start = time.perf_counter()
        async with self._request("POST", route, body | fields) as response:
            arrivals, reported = await _read_stream(response)
        end = time.perf_counter()
        usage = _checked_usage(reported, body)
        details = usage.prompt_tokens_details
        return Answer(
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=details.cached_tokens if details else None,
            ttft_s=arrivals[0] - start,
            latency_s=end - start,
            chunk_gaps_s=[later - earlier for earlier, later in pairwise(arrivals)],
            output_tokens=usage.completion_tokens,
        )

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._root / path
        try:
            async with self._http.request(method, url, json=body) as response:
                if not response.ok:
                    raise BenchError(await _refusal(response))
                yield response
        except TimeoutError:
            raise BenchError(
                f"{url} did not finish an answer in {self._timeout_s:g} s. Raise --timeout."
            ) from None
        except aiohttp.ClientConnectorError as error:
            raise BenchError(
                f"Cannot connect to {self._root}. Is the server running? ({error.os_error})"
            ) from None
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise BenchError(f"The request to {url} broke off: {one_line(str(error))}") from None


async def _read_stream(response: aiohttp.ClientResponse) -> tuple[list[float], _Usage | None]:
    """When each chunk of the answer arrived, which is at least one, and the last usage."""
    arrivals: list[float] = []
    usage = None
    async for line in response.content:
        now = time.perf_counter()
        field, _, data = line.partition(b":")
        if field != b"data" or data.strip() in (b"", b"[DONE]"):
            continue
        chunk = _parse_chunk(data)
        usage = chunk.usage or usage
        if chunk.choices:
            # Text is also empty for a special token or part of a character, and those count.
            choice = chunk.choices[0]
            only_opens = choice.delta and "role" in choice.delta and not choice.finish_reason
            if not (choice.is_empty and (only_opens or (choice.finish_reason and arrivals))):
                arrivals.append(now)
    if not arrivals:
        raise BenchError(
            f"{response.url} streamed no completion (it sent {response.content_type})."
        )
    return arrivals, usage


def _parse_chunk(data: bytes) -> _Chunk:
    try:
        chunk = _Chunk.model_validate_json(data)
    except ValidationError:
        text = one_line(data.decode(errors="replace"))
        raise BenchError(f"The server streamed something that is not a chunk: {text}") from None
    if chunk.error:
        raise BenchError(f"The server failed during an answer: {_error_message(data)}")
    return chunk


def _checked_usage(usage: _Usage | None, body: Body) -> _Usage:
    if usage is None:
        raise BenchError(
            "A stream ended without usage: it was cut short, or the server lacks "
            "stream_options.include_usage."
        )
    if not isinstance(body.get("prompt"), list):
        return usage  # of a text, only the server knows the length
    prompt_tokens, output_tokens = len(body["prompt"]), body["max_tokens"]
    if usage.completion_tokens != output_tokens:
        raise BenchError(
            f"Asked for {output_tokens} tokens and got {usage.completion_tokens}. The server must "
            "honour max_tokens and ignore_eos, and have room for the prompt and its answer."
        )
    if usage.prompt_tokens < prompt_tokens:  # more is fine: some servers add a start token
        raise BenchError(
            f"Sent a prompt of {prompt_tokens} tokens and the server counted "
            f"{usage.prompt_tokens}. If it cuts long prompts, give it a longer context."
        )
    return usage


async def _refusal(response: aiohttp.ClientResponse) -> str:
    message = _error_message(await response.content.read(MAX_ERROR_BYTES)) or response.reason
    refusal = f"{response.url} answered {response.status}: {message}"
    if response.status == HTTPStatus.UNAUTHORIZED:
        return f"{refusal.rstrip('.')}. Set OPENAI_API_KEY to the server's key."
    return refusal


def _error_message(body: bytes) -> str:
    """The message of an error in OpenAI's shape, or else the body as it stands."""
    try:
        return one_line(str(json.loads(body)["error"]["message"]))
    except (ValueError, LookupError, TypeError):
        return one_line(body.decode(errors="replace"))
