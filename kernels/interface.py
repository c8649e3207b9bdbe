"""What the model asks of a device. `cpu/`, `cuda/` and `reference` each provide it.

Kernels write into tensors that the caller owns, so that a step allocates nothing and can be
recorded. Activations are contiguous `[tokens, features]` in `Kernels.dtype`; logits are float32;
indices are int32. Sums are float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from warmkv.kernels.weights import Weight

BlockShapes = tuple[tuple[int, ...], tuple[int, ...]]  # of one block of keys, and of one of values


class Heads(NamedTuple):
    """A row of `qkv` is `query` heads, then `kv` key heads, then `kv` value heads."""

    query: int
    kv: int
    size: int


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens, sequence after sequence."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]; a token attends to its sequence up to and including its own
    sequence_ids: Tensor  # [tokens]; rows of `block_table`
    query_starts: Tensor  # [sequences + 1]; where each sequence's tokens begin
    block_table: Tensor  # [sequences, most blocks]; entries past a sequence's end are stale
    longest_query: int  # 1 in a step that only decodes


class KVBlocks(NamedTuple):
    """One layer's cache. Slots that were never written may hold anything, NaN included."""

    keys: Tensor  # [blocks, ...], as `Kernels.block_shapes` says
    values: Tensor
    block_size: int


class Norm(NamedTuple):
    weight: Tensor  # [features]
    epsilon: float


class Rotation(NamedTuple):
    """Rotary embedding of a head's first half against its second, after an optional RMSNorm."""

    table: Tensor  # [positions, head size] float32: a row's cosines, then its sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None


class Control(IntEnum):
    """The columns of the float32 `controls` that `Kernels.sample` takes."""

    TEMPERATURE = 0  # 0 takes the first of the greatest logits
    TOP_K = 1  # 0 keeps all
    TOP_P = 2
    MIN_P = 3
    UNIFORM = 4  # the row's one random number, in [0, 1)


class Linear(Protocol):
    """A weight matrix, held in whatever layout its device multiplies fastest."""

    def multiply(self, out: Tensor, x: Tensor) -> None:
        """`out = x @ weight.T + bias`."""

    def lookup(self, out: Tensor, token_ids: Tensor) -> None:
        """`out = weight[token_ids]`, so that tied embeddings need no second copy."""


class GatedLinear(Protocol):
    def multiply(self, out: Tensor, x: Tensor) -> None:
        """`out = silu(gate(x)) * up(x)`."""


class Kernels(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """Of activations and of norm weights."""

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        """Copy a weight from the host. No reference to the arguments is kept."""

    def gated_linear(self, gate_up: Weight, bias: Tensor | None = None) -> GatedLinear:
        """Like `linear`, for the gate's rows followed by as many of the up projection."""

    def block_shapes(self, heads: Heads, block_size: int, dtype: torch.dtype) -> BlockShapes:
        """The layout of a pool whose tensors have this dtype."""

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for blocks, with any contents."""

    def add_norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        """`residual += delta`, then `out = rms_norm(residual)`. `out` may be `delta`."""

    def rotate_and_store(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, kv: KVBlocks, batch: Batch
    ) -> None:
        """Rotate queries in place, and write the rotated keys and the values to their blocks."""

    def attend(
        self, out: Tensor, qkv: Tensor, heads: Heads, kv: KVBlocks, batch: Batch, window: int | None
    ) -> None:
        """Causal attention of the queries in `qkv`, each over its last `window` keys or all."""

    def sample(self, tokens: Tensor, logits: Tensor, controls: Tensor) -> None:
        """Draw a token from each row; `len(row)`, which is no token, where that is impossible.

        A row is impossible if it has NaN or +inf, or nothing but -inf. Otherwise its weights are
        `exp((logits - max) / temperature)`. Top-k, top-p of what that leaves, and min-p each drop
        those under a threshold, so ties stay together and the greatest always survives. The token
        is the first whose running sum, in vocabulary order, exceeds `uniform` times the total.
        """

    def log_sum_exp(self, out: Tensor, logits: Tensor) -> None:
        """Each row's normalizer: subtracting it from a logit gives a logprob."""

    def prepare(self, calls: Callable[[], None]) -> Callable[[], None]:
        """`record`, on a device where that pays even for one run. Otherwise `calls` itself."""

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        """Capture the kernel calls that `calls` makes, as a function that runs them.

        A replay reads and writes the same memory, and so sees the tensors' current contents.
        """
