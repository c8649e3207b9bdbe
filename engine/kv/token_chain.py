"""A run of tokens and the chained hashes of its blocks. Router and engine both hash here."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

NEVER_SEEN = bytes(1)


class TokenChain:
    """`hashes[i]` stands for the namespace and every token up to the end of whole block `i`."""

    def __init__(
        self,
        tokens: Iterable[int],
        block_size: int,
        namespace: str = "",
        classes: bytes = NEVER_SEEN,
    ) -> None:
        self.tokens = array("i", tokens)
        self.block_size = block_size
        self.namespace = namespace
        self.classes = classes  # as in `Outlook`
        self.hashes: list[int] = []
        self._hash_new_blocks()

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if len(self.tokens) % self.block_size == 0:
            self._hash_new_blocks()

    def prefix(self, tokens: int) -> TokenChain:
        return TokenChain(self.tokens[:tokens], self.block_size, self.namespace, self.classes)

    def reuse_class(self, index: int) -> int:
        return self.classes[index if index < len(self.classes) else -1]

    def block_bytes(self, index: int) -> bytes:
        start = index * self.block_size
        return self.tokens[start : start + self.block_size].tobytes()

    def _hash_new_blocks(self) -> None:
        hashes, size = self.hashes, self.block_size * self.tokens.itemsize
        seed = (
            hashes[-1]
            if hashes
            else xxh3_64_intdigest(self.namespace.encode(errors="surrogatepass"))
        )
        data = self.tokens[len(hashes) * self.block_size :].tobytes()
        for stop in range(size, len(data) + 1, size):
            seed = xxh3_64_intdigest(data[stop - size : stop], seed)
            hashes.append(seed)
