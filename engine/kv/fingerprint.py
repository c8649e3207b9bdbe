"""Says whose KV this is. Blocks move only between engines whose fingerprints are equal.

It is no part of the block hashes, which an ingress must compute without knowing the replica.
"""

import functools
import json
from dataclasses import asdict, dataclass, fields, replace
from hashlib import sha256
from pathlib import Path

from xxhash import xxh3_64

from warmkv.engine.models.spec import ModelSpec

_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """All that decides the bits of a block, besides its tokens."""

    model: ModelSpec  # engines with equal ones serve the same model
    weights: str
    quantization: str | None
    kv_format: str
    arithmetic: str  # the CPU's or the GPU's
    rotation: str  # a digest of RoPE's table, whose last bits depend on the CPU that computes it
    libraries: str  # with their versions
    kernels: str

    def digest(self) -> str:
        """Equal in every process for equal fingerprints."""
        described = asdict(replace(self, model=replace(self.model, draft=None)))
        return sha256(json.dumps(described, default=sorted).encode()).hexdigest()[:32]

    def differences(self, other: "Fingerprint") -> list[str]:
        return [it.name for it in fields(self) if getattr(self, it.name) != getattr(other, it.name)]


@functools.cache
def kernel_version() -> str:
    """A digest of the source that computes KV, so that nobody has to remember to raise a number."""
    files = sorted([*_ROOT.glob("kernels/**/*.py"), *_ROOT.glob("engine/models/**/*.py")])
    return xxh3_64(b"".join(file.read_bytes() for file in files)).hexdigest()
