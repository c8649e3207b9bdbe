"""The weights that an operator last swapped into a model. Its ingresses and replicas follow this.

The record is in Ray's own store, so it outlives every one of them, and the controller too.
"""

import json
from typing import NamedTuple

from warmkv.deployments.ray_compat import read_value, write_value
from warmkv.engine.models.checkpoint import Checkpoint


class Swap(NamedTuple):
    checkpoint: Checkpoint
    version: str  # what it held when it was checked
    drain_s: float  # for the answers that the weights before it have begun


class SwapRecord:
    """Its methods raise `ChannelError` when the store does not answer."""

    def __init__(self, app: str, lifetime: str, model_version: str) -> None:
        self._key = json.dumps(["swap-v1", app, lifetime, model_version])

    async def read(self) -> Swap | None:
        if (text := await read_value(self._key)) is None:
            return None
        name, revision, version, drain_s = json.loads(text)
        return Swap(Checkpoint(name, revision), version, drain_s)

    async def write(self, swap: Swap) -> None:
        source = swap.checkpoint.name, swap.checkpoint.revision
        await write_value(self._key, json.dumps([*source, swap.version, swap.drain_s]))
