"""Workloads of real text: the built-in ones, and a user's file of requests."""

import io
import json
import secrets
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from warmkv.bench import BenchError
from warmkv.bench.workloads import Body, Workload

MAX_FILE_BYTES = 2**26
DEFAULT_MAX_TOKENS = 256


@dataclass(frozen=True)
class TextWorkload:
    """The requests are dealt to the users in turn, and repeated only if there are more users."""

    bodies: tuple[Body, ...]
    users: int = 1
    output_tokens: int | None = None  # replaces each request's own limit

    @property
    def requests(self) -> int:
        return max(len(self.bodies), self.users)

    @property
    def sizes(self) -> Workload:
        return Workload(
            users=self.users,
            turns=-(-self.requests // self.users),
            system_tokens=0,
            turn_tokens=0,
            output_tokens=self.output_tokens or 0,
            prompts=xxh3_64_hexdigest(json.dumps(self.bodies, sort_keys=True).encode()),
        )

    def conversations(self) -> list[Iterator[Body]]:
        """Each pass through the requests has a new salt, so it finds nothing of an earlier one."""
        salted: list[Body] = []
        while missing := self.requests - len(salted):
            salt = secrets.token_hex(8)
            salted += [self._body(body, salt) for body in self.bodies[:missing]]
        return [iter(salted[user :: self.users]) for user in range(self.users)]

    def _body(self, given: Body, salt: str) -> Body:
        body = {"temperature": 0} | given
        limit = body.pop("max_completion_tokens", None) or given.get("max_tokens")
        return body | {
            "max_tokens": self.output_tokens or limit or DEFAULT_MAX_TOKENS,
            "cache_salt": f"{salt}{given.get('cache_salt', '')}",
        }


def read_prompts(path: Path) -> TextWorkload:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise BenchError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes.")
    try:
        lines = enumerate(io.StringIO(content.decode("utf-8-sig"), newline=None), 1)
    except UnicodeDecodeError as error:
        raise BenchError(f"{path} is not UTF-8 text: {error}.") from None
    bodies = tuple(_parse(line, f"Line {at} of {path}") for at, line in lines if line.strip())
    if not bodies:
        raise BenchError(f"{path} has no requests.")
    return TextWorkload(bodies)


def _parse(line: str, place: str) -> Body:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{place} is not JSON: {getattr(error, 'msg', error)}.") from None
    match row:
        case {"body": dict(body)} | dict(body):  # the first is a row of an OpenAI batch file
            if isinstance(body.get("messages"), list) or isinstance(body.get("prompt"), str):
                return {key: value for key, value in body.items() if value is not None}
    raise BenchError(f'{place} should be an object with "messages", or with a text as "prompt".')


def _built_in(table: dict[str, Any]) -> TextWorkload:
    request, earlier = table["request"], table["request"].get("messages", [])
    asked = ({"role": "user", "content": table["preface"] + it} for it in table["questions"])
    return TextWorkload(tuple(request | {"messages": [*earlier, message]} for message in asked))


_TABLES = tomllib.loads(files("warmkv.bench").joinpath("texts.toml").read_text("utf-8"))
TEXT_WORKLOADS = {name: _built_in(table) for name, table in _TABLES.items()}
