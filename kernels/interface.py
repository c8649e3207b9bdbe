"""What the model asks of a device. `cpu/`, `cuda/` and `reference` each provide it.

Kernels write into tensors that the caller owns, so that a step allocates nothing and can be
recorded. Activations are contiguous `[tokens, features]` in `Kernels.dtype`; logits are float32;
indices are int32. Sums are float32, and so are norms' weights.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from warmkv.kernels.weights import Weight

BlockShapes = tuple[tuple[int, ...], tuple[int, ...]]  # of one block of keys, and of one of values
Projection = tuple[Weight, Tensor | None]  # a matrix, and its bias
Indices = NDArray[Any]  # integers on the host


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
    attention_plan: Tensor | None = None  # where the kernels have an `AttentionPlanner`


class AttentionPlanner(Protocol):
    """Divides a step's attention between a device's cores, once for all layers."""

    def plan_length(self, tokens: int) -> int:
        """The most that a plan for so many tokens takes."""

    def plan(
        self,
        positions: Indices,
        query_starts: Indices,
        block_table: Indices,
        *,
        divides: bool = True,
    ) -> Indices:
        """`Batch.attention_plan`, from the host's copy of the batch.

        Unless it `divides`, each token reads all its keys in one go, which checks compare with.
        """


class KVBlocks(NamedTuple):
    """One layer's cache. Slots that were never written may hold anything, NaN included."""

    keys: Tensor  # [blocks, ...], as `Kernels.block_shapes` says
    values: Tensor
    block_size: int


class Norm(NamedTuple):
    weight: Tensor  # [features]
    epsilon: float


class Branch(NamedTuple):
    """What happens to the output of attention, or of an MLP, as it joins the residual."""

    scale: float = 1.0
    norm: Norm | None = None  # before the scale


class Rotation(NamedTuple):
    """Rotary embedding of a head's first elements, half against half, after an optional RMSNorm."""

    table: Tensor  # [positions, rotated elements] float32: a row's cosines, then its sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None


class Scoring(NamedTuple):
    """From the dot products of queries and keys to the input of the softmax."""

    scale: float | None = None  # None: one over the root of the head size
    soft_cap: float | None = None  # then a score becomes `cap * tanh(score / cap)`
    sinks: Tensor | None = None  # [query heads] float32: the score of one more key, with no value

    def scale_for(self, head_size: int) -> float:
        return self.scale or 1 / math.sqrt(head_size)


PLAIN_BRANCH, PLAIN_SCORING = Branch(), Scoring()


class Activation(IntEnum):
    """How an MLP's gate and up projections combine."""

    SILU = 1  # silu(gate) * up
    GELU = 2  # the same with GELU, in its tanh approximation
    CLAMPED_SWIGLU = 3  # gate * sigmoid(ALPHA * gate) * (up + 1), with gate and |up| at most LIMIT


SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
# GELU is `x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))`.
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


class Routing(NamedTuple):
    """A token goes to the experts with the greatest logits, and among equals to the first."""

    top_k: int
    renormalizes: bool = True  # the softmax that weighs them is over those alone, not over all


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
        """`out = activation(gate(x), up(x))`."""


class Mlp(Protocol):
    def multiply(self, out: Tensor, x: Tensor) -> None:
        """`out` may be `x`."""


class Kernels(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """Of activations."""

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Linear:
        """Copy a weight from the host. No reference to the arguments is kept."""

    def gated_linear(
        self, gate_up: Weight, bias: Tensor | None = None, activation: Activation = Activation.SILU
    ) -> GatedLinear:
        """Like `linear`, for the gate's rows followed by as many of the up projection."""

    def experts(
        self,
        router: Projection,
        gate_ups: Iterable[Projection],
        downs: Iterable[Projection],
        routing: Routing,
        activation: Activation,
    ) -> Mlp:
        """A mixture of experts, one for each output of the router. They share a format.

        Only the chosen experts are read. A token's results add in the order of their logits.
        """

    def block_shapes(self, heads: Heads, block_size: int, dtype: torch.dtype) -> BlockShapes:
        """The layout of a pool whose tensors have this dtype."""

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for blocks, with any contents."""

    def add_norm(
        self,
        out: Tensor,
        residual: Tensor,
        delta: Tensor | None,
        norm: Norm | None,
        branch: Branch = PLAIN_BRANCH,
    ) -> None:
        """`residual += branch(delta)`, then `out = norm(residual)`. `out` may be `delta`."""

    def normalize(self, x: Tensor, norm: Norm) -> None:
        """In place. `x` may be some columns of a wider tensor."""

    def rotate_and_store(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, kv: KVBlocks, batch: Batch
    ) -> None:
        """Rotate queries in place, and write the rotated keys and the values to their blocks."""

    def attention_planner(self, heads: Heads, block_size: int) -> AttentionPlanner | None:
        """None if `attend` divides its work by itself."""

    def attend(
        self,
        out: Tensor,
        qkv: Tensor,
        heads: Heads,
        kv: KVBlocks,
        batch: Batch,
        window: int | None,
        scoring: Scoring = PLAIN_SCORING,
    ) -> None:
        """Causal attention of the queries in `qkv`, each over its last `window` keys or all."""

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """`logits = cap * tanh(logits / cap)`."""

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
