"""API keys, each of which names a tenant. No message here ever quotes a line that may hold one."""

import asyncio
import hashlib
import hmac
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import regex

from warmkv.deployments.api.settings import API_KEYS_VARIABLE, PLAIN_KEYS_VARIABLE, ApiSettings
from warmkv.engine.errors import StartupError
from warmkv.engine.paths import expanded

logger = logging.getLogger(__name__)

DEFAULT_TENANT = "default"
SHORT_KEY_CHARS = 8
FILE_PERIOD_S = 0.5

# Unlike that of `re`, this `\w` has the marks that many scripts need.
_ENTRY = regex.compile(r"([\w\pN.@-]{1,64})\s*:\s*([A-Za-z0-9._~+/=-]{1,1024})")
_HEADER = re.compile(
    r"(?i)(tenant|team|user|name|client)s?([_.-]?(name|id))?\s*:\s*(api[_.-]?)?(key|token|secret)s?"
)
_COMMENT = re.compile(r"(^|\s)#.*")


class _File(NamedTuple):
    """What one read of `api_keys_file` gave."""

    name: str
    text: str = ""
    fault: str = ""


class ApiKeys:
    """Keeps only digests, whose equal length lets them be compared in constant time."""

    def __init__(self, tenants_by_digest: dict[bytes, str]) -> None:
        self._tenants = tenants_by_digest

    @classmethod
    def load(cls, settings: ApiSettings, *, warns: bool = False) -> "ApiKeys":
        name = settings.api_keys_file
        return cls(_tenants(None if name is None else _read(name), warns=warns))

    async def follow(self, name: str) -> None:
        """Take up each change to the file, until cancelled. A faulty file changes nothing."""
        previous = handled = None
        while True:
            file = await asyncio.to_thread(_read, name)
            # Only what two reads agree on, since half a key would be easy to guess.
            if file == previous and file != handled:
                handled = file
                self._take_up(file)
            previous = file
            await asyncio.sleep(FILE_PERIOD_S)

    def _take_up(self, file: _File) -> None:
        try:
            if _tenants(file, warns=False) != self._tenants:
                self._tenants = _tenants(file, warns=True)
                logger.info("The API keys have changed. There are now %d.", len(self._tenants))
        except StartupError as error:
            logger.error("The API keys stay as they were. %s", error)

    def __bool__(self) -> bool:
        return bool(self._tenants)

    def tenant_of(self, key: str) -> str | None:
        digest, found = _digest(key), None
        for known, tenant in self._tenants.items():
            if hmac.compare_digest(known, digest):
                found = tenant
        return found


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _read(name: str) -> _File:
    try:
        return _File(name, expanded(name).read_text("utf-8-sig"))
    except OSError as error:
        return _File(name, fault=f"api_keys_file cannot be read: {error.strerror}.")
    except UnicodeError:
        return _File(name, fault=f"{name} is not UTF-8 text. Save it as UTF-8.")


def _tenants(file: _File | None, *, warns: bool) -> dict[bytes, str]:
    """By the digest of each key, in the file and in the environment."""
    tenants: dict[bytes, str] = {}
    for place, tenant, key in _keys(file):
        if tenants.setdefault(_digest(key), tenant) != tenant:
            raise StartupError(f"{place} has a key that another tenant already has.")
        if len(key) < SHORT_KEY_CHARS and warns:
            logger.warning("%s has a key so short that it can be guessed.", place)
    return tenants


def _keys(file: _File | None) -> Iterator[tuple[str, str, str]]:
    """Each one's place, its tenant and itself."""
    for key in os.environ.get(PLAIN_KEYS_VARIABLE, "").split():
        if not (key.isascii() and key.isprintable()):
            raise StartupError(f"A key of --api-key or {PLAIN_KEYS_VARIABLE} is not ASCII.")
        yield f"--api-key or {PLAIN_KEYS_VARIABLE}", DEFAULT_TENANT, key
    for place, entry in _entries(file):
        if not (match := _ENTRY.fullmatch(entry)):
            raise StartupError(
                f"{place} is not tenant:key. A tenant has letters, digits and ._@- and a key "
                "has ASCII letters, digits and ._~+/=- (no quotes or spaces)."
            )
        yield place, unicodedata.normalize("NFC", match[1]), match[2]


def _entries(file: _File | None) -> Iterator[tuple[str, str]]:
    """Each entry, after the words that tell a user where it stands."""
    for number, entry in enumerate(os.environ.get(API_KEYS_VARIABLE, "").split(","), 1):
        if entry.strip():
            yield f"Entry {number} of {API_KEYS_VARIABLE}", entry.strip()
    if file is None:
        return
    name, text, fault = file
    if fault:
        raise StartupError(fault)
    lines = [_COMMENT.sub("", line).strip() for line in text.splitlines()]
    lines = ["" if _HEADER.fullmatch(line) else line for line in lines]
    if not any(lines):
        raise StartupError(f"{name} has no keys, which would leave the server open.")
    yield from ((f"Line {number} of {name}", line) for number, line in enumerate(lines, 1) if line)
