"""API keys, each of which names a tenant. No message here ever quotes a line that may hold one."""

import hashlib
import hmac
import os
import re
from collections.abc import Iterator
from pathlib import Path

from warmkv.deployments.api.settings import API_KEYS_VARIABLE, ApiSettings
from warmkv.engine.errors import StartupError

_ENTRY = re.compile(r"([\w.@-]{1,64})\s*:\s*([A-Za-z0-9._~+/=-]{1,1024})")
_COMMENT = re.compile(r"(^|\s)#.*")


class ApiKeys:
    """Keeps only digests, whose equal length lets them be compared in constant time."""

    def __init__(self, tenants_by_digest: dict[bytes, str]) -> None:
        self._tenants = tenants_by_digest

    @classmethod
    def load(cls, settings: ApiSettings) -> "ApiKeys":
        tenants: dict[bytes, str] = {}
        for place, entry in _entries(settings):
            if not (match := _ENTRY.fullmatch(entry)):
                raise StartupError(
                    f"{place} is not tenant:key. A tenant has letters, digits and ._@- and a key "
                    "has ASCII letters, digits and ._~+/=- (no quotes or spaces)."
                )
            if tenants.setdefault(_digest(match[2]), match[1]) != match[1]:
                raise StartupError(f"{place} has a key that another tenant already has.")
        return cls(tenants)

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


def _entries(settings: ApiSettings) -> Iterator[tuple[str, str]]:
    """Each entry, after the words that tell a user where it stands."""
    for number, entry in enumerate(os.environ.get(API_KEYS_VARIABLE, "").split(","), 1):
        if entry.strip():
            yield f"Entry {number} of {API_KEYS_VARIABLE}", entry.strip()
    if (name := settings.api_keys_file) is None:
        return
    try:
        text = Path(name).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise StartupError(f"api_keys_file cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise StartupError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    lines = [_COMMENT.sub("", line).strip() for line in text.splitlines()]
    if not any(lines):
        raise StartupError(f"{name} has no keys, which would leave the server open.")
    yield from ((f"Line {number} of {name}", line) for number, line in enumerate(lines, 1) if line)
