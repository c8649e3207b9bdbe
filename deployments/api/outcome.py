"""What became of a request: the one record from which its log line is written."""

import logging
import secrets
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import quote

if TYPE_CHECKING:
    from warmkv.deployments.api.tracing import RequestTrace

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # as in nginx
MAX_ID_CHARS = 128


def _new_id() -> str:
    return secrets.token_hex(16)


@dataclass(slots=True)
class Outcome:
    """Times are those of `time.monotonic`."""

    id: str = field(default_factory=_new_id)  # unique; in the response's body
    given_id: str = ""  # the request's own x-request-id: the only text here that a client chooses
    route: str = ""
    tenant: str = ""
    model: str = ""  # its configured name, once the request's has been resolved
    body: bytearray | None = None  # until the response begins, in case its model is replaced
    status: int = CLIENT_LEFT  # once it has ended; `failure`, if there is one
    failure: int | None = None  # the status of what ended a stream after its 200
    replicas: list[str] = field(default_factory=list)  # in the order of their first tokens
    system_fingerprint: str = ""  # of the weights, from the first token on
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    finish_reasons: list[str] = field(default_factory=list)  # one for each choice
    started_at: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None
    trace: "RequestTrace | None" = None

    def start_anew(self) -> None:
        """Under a new id, since tokens find their choice by it, and some may be on their way."""
        self.id, self.replicas = _new_id(), []
        self.system_fingerprint, self.first_token_at = "", None

    def report(self) -> None:
        """Called once, when the request has ended in any way."""
        first_token = self.first_token_at and f"{self.first_token_at - self.started_at:.3f}"
        logger.info(
            "request=%s response=%s route=%s status=%d tenant=%s replica=%s prompt_tokens=%d "
            "cached_tokens=%d completion_tokens=%d finish=%s first_token_s=%s total_s=%.3f "
            "model=%s",
            quote(self.given_id[:MAX_ID_CHARS]) or self.id,
            self.id,
            self.route,
            self.status,
            self.tenant or "-",
            ",".join(self.replicas) or "-",
            self.prompt_tokens,
            self.cached_tokens,
            self.completion_tokens,
            ",".join(dict.fromkeys(self.finish_reasons)) or "-",
            first_token or "-",
            time.monotonic() - self.started_at,
            quote(self.model) or "-",
        )
