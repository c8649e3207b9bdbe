"""What only an operator may ask for. An operator's key is no tenant's, nor the other way round."""

import hmac
import os
from typing import Annotated

from pydantic import ConfigDict, Field

from warmkv.deployments.api.errors import ApiError
from warmkv.deployments.api.keys import ApiKeys
from warmkv.deployments.api.schemas import Body
from warmkv.engine.errors import StartupError

KEY_VARIABLE = "WARMKV_OPERATOR_KEY"
OPERATOR = "(operator)"  # in the place of a tenant's name, which cannot have brackets
SWAP_PATH = "/update_weights"
MIN_KEY_CHARS = 16
MAX_DRAIN_S = 600.0


class SwapBody(Body):
    model_config = ConfigDict(extra="forbid")  # a misspelt `model` would swap another one

    weights: Annotated[str, Field(min_length=1, max_length=4096)]
    revision: Annotated[str, Field(max_length=256)] | None = None
    drain_s: Annotated[float, Field(ge=0, le=MAX_DRAIN_S)] = 30.0


class OperatorKey:
    def __init__(self, keys: ApiKeys) -> None:
        self._key = key = os.environ.get(KEY_VARIABLE, "").strip()
        if key and not (len(key) >= MIN_KEY_CHARS and key.isascii() and key.isprintable()):
            raise StartupError(f"{KEY_VARIABLE} needs {MIN_KEY_CHARS} or more ASCII characters.")
        if key and keys.tenant_of(key):
            raise StartupError(f"{KEY_VARIABLE} is also a tenant's API key.")

    def check(self, given: str) -> None:
        if not self._key:
            raise forbidden(f"This server has none: start it with {KEY_VARIABLE} set.")
        if not hmac.compare_digest(given.encode(), self._key.encode()):
            raise forbidden(f"Send the key in {KEY_VARIABLE} as 'Authorization: Bearer KEY'.")


def forbidden(advice: str = "") -> ApiError:
    return ApiError(403, f"Only an operator may ask for this. {advice}".strip(), code="forbidden")
