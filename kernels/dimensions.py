"""The sizes of the layers that mix tokens. Imports no torch."""

from typing import Literal, NamedTuple


class Heads(NamedTuple):
    """A row of `qkv` is `query` heads, then `kv` key heads, then `kv` value heads."""

    query: int
    kv: int
    size: int


class Recurrence(NamedTuple):
    """A layer that folds each token into a state of fixed size, and keeps no KV.

    Queries, keys and values first pass a short causal convolution. Each value head then has a
    `[key_size, value_size]` matrix, which decays, takes in a key's value, and answers a query.
    Neighbouring value heads share a key head. Mamba-2 calls queries C, keys B and values x.
    """

    rule: Literal["delta", "mamba2"]  # Gated DeltaNet first forgets what the key held
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution, with the token's own

    @property
    def keys(self) -> int:
        """The features of a token's keys, and as many of its queries."""
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """Of the convolution."""
        return 2 * self.keys + self.values

    @property
    def state_bytes(self) -> int:
        """Of one sequence's history and matrices, without any padding that a device adds."""
        return 4 * ((self.taps - 1) * self.channels + self.key_size * self.values)
