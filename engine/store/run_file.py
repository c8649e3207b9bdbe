"""The format of one file of a store, and the proof that it holds the blocks that are wanted.

docs/store.md describes it.
"""

from __future__ import annotations

import json
import struct
from array import array
from dataclasses import asdict, dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file
from xxhash import xxh3_128

from warmkv.engine.kv.token_chain import TokenChain

FORMAT, VERSION = "warmkv-kv", 1

Bytes = NDArray[np.uint8]


class DamagedFileError(ValueError):
    pass


@dataclass(frozen=True, kw_only=True)
class Header:
    format: str = FORMAT
    version: int = VERSION
    fingerprint: str  # its digest
    namespace: str
    start: int  # the number of tokens before the run
    parent_hash: int | None  # of the block before it, which finds that block
    parent_sha256: str  # of the tokens before it, which proves them

    @classmethod
    def of(cls, fingerprint: str, chain: TokenChain, first_block: int) -> Header:
        start = first_block * chain.block_size
        return cls(
            fingerprint=fingerprint,
            namespace=chain.namespace,
            start=start,
            parent_hash=chain.hashes[first_block - 1] if first_block else None,
            parent_sha256=sha256(chain.tokens[:start]).hexdigest(),
        )


@dataclass(frozen=True)
class RunFile:
    header: Header
    tokens: array[int]
    kv: Bytes  # as `KVCache.read` lays it out

    @classmethod
    def of(cls, fingerprint: str, chain: TokenChain, start: int, stop: int, kv: Bytes) -> RunFile:
        """Of blocks `start` to `stop`."""
        tokens = chain.tokens[start * chain.block_size : stop * chain.block_size]
        return cls(Header.of(fingerprint, chain, start), tokens, kv)

    def save(self, path: Path) -> None:
        metadata = {"header": json.dumps(asdict(self.header)), "checksum": self._checksum()}
        save_file({"tokens": np.array(self.tokens, np.int32), "kv": self.kv}, path, metadata)

    @classmethod
    def parse(cls, data: Bytes) -> RunFile:
        """`kv` is a view of `data`.

        safetensors' own readers copy, and hold the GIL meanwhile, which would stop the steps.
        """
        try:
            (length,) = struct.unpack_from("<Q", data.data)
            layout, body = json.loads(data[8 : 8 + length].tobytes()), data[8 + length :]
            tokens, kv = (body[slice(*layout[name]["data_offsets"])] for name in ("tokens", "kv"))
            metadata = layout["__metadata__"]
            file = cls(Header(**json.loads(metadata["header"])), array("i", tokens.tobytes()), kv)
            is_whole = metadata["checksum"] == file._checksum()
        except (ValueError, LookupError, TypeError, struct.error) as error:
            raise DamagedFileError("It cannot be parsed.") from error
        if not is_whole:
            raise DamagedFileError("Its checksum is wrong.")
        return file

    def prove(self, fingerprint: str, chain: TokenChain, first_block: int, stop: int) -> None:
        """Raise unless this begins with blocks `first_block` to `stop` of `chain`."""
        wanted = chain.tokens[first_block * chain.block_size : stop * chain.block_size]
        is_in_place = first_block >= 0 and self.header == Header.of(fingerprint, chain, first_block)
        if not is_in_place or self.tokens[: len(wanted)] != wanted:
            raise DamagedFileError("It holds other blocks than its name says.")

    def _checksum(self) -> str:
        digest = xxh3_128(json.dumps(asdict(self.header)).encode())
        digest.update(self.tokens)
        digest.update(self.kv.data)
        return digest.hexdigest()
