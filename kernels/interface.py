"""What the model asks of a device. `cpu/`, `cuda/` and `reference` each provide it.

Kernels write into tensors that the caller owns, so that a step allocates nothing and can be
recorded. Activations are contiguous `[tokens, features]` in `Kernels.dtype`; logits are float32;
indices are int32. Sums are float32, and so are norms' weights.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from warmkv.kernels.adapters import AdapterBatch, AdapterFormat, LowRank
from warmkv.kernels.dimensions import Heads as Heads
from warmkv.kernels.dimensions import Recurrence
from warmkv.kernels.weights import Weight

BlockShapes = tuple[tuple[int, ...], tuple[int, ...]]  # of one block of keys, and of one of values
Projection = tuple[Weight, Tensor | None]  # a matrix, and its bias
Indices = NDArray[Any]  # integers on the host


class Run(IntEnum):
    """The columns of `Batch.runs`. A run is one request's tokens, which follow each other.

    Its state first takes in the rows that it replays, then its certain tokens, and is stored so.
    Its drafts go on from there, but leave only their rows of the log, for the next run to replay.
    So the state has the same bits however its tokens came. It starts from zeros, whatever the slot
    holds, if the run has a token at position 0. A run of three zero counts does nothing.
    """

    SLOT = 0  # runs may share one only if nobody wants their results, like padding
    FIRST = 1  # its first token in the batch
    REPLAYED = 2  # the accepted drafts of the slot's last run
    CERTAIN = 3
    DRAFTS = 4  # at most the rows of the log


class Table(NamedTuple):
    """As the fields of `Batch` with these names."""

    block_table: Tensor
    attention_plan: Tensor | None = None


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
    adapters: AdapterBatch | None = None  # None in a step of the base model alone
    other_tables: tuple[Table, ...] = ()  # from number 1 on; the batch's own is number 0
    # [at most `sequences`, len(Run)], for recurrent layers, which read no other layout. Each draft
    # may so be a sequence of its own. A token of no run gets any result.
    runs: Tensor | None = None

    def with_table(self, number: int) -> "Batch":
        """As the layers that use that table see it."""
        return replace(self, **self.other_tables[number - 1]._asdict()) if number else self


class AttentionPlanner(Protocol):
    """Divides a step's attention between a device's cores, once for all layers of a table."""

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

    keys: Tensor  # [blocks, ...], as `Kernels.block_shapes` says. There may be gaps between blocks
    values: Tensor
    block_size: int
    table: int = 0  # for `Batch.with_table`. The layers of a table have the same heads


class StateShapes(NamedTuple):
    """Of one slot of each of `StateSlots`' tensors."""

    history: tuple[int, ...]
    matrices: tuple[int, ...]
    log: tuple[int, ...]


class StateSlots(NamedTuple):
    """One recurrent layer's state: contiguous float32 `[slots, ...]`, with any first contents.

    A copy of a slot's history and matrices is the state after its last run's certain tokens.
    """

    history: Tensor  # the convolution's last inputs
    matrices: Tensor
    log: Tensor  # what it takes to replay the last run's drafts


# None for a layer that reads another's KV.
LayerCache = KVBlocks | StateSlots | None


class Norm(NamedTuple):
    weight: Tensor  # [features]
    epsilon: float


class Branch(NamedTuple):
    """What happens to the output of attention, or of an MLP, as it joins the residual."""

    scale: float = 1.0
    norm: Norm | None = None  # before the scale
    gain: Tensor | None = None  # [1] float32: what the residual is multiplied by afterwards


class Rotation(NamedTuple):
    """Rotary embedding of a head's first elements, half against half, after an optional RMSNorm."""

    table: Tensor  # [positions, rotated elements] float32: a row's cosines, then its sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None


class Scoring(NamedTuple):
    """From the dot products of queries and keys to the input of the softmax."""

    scale: float | None = None  # None: one over the root of the head size
    soft_cap: float | None = None  # then a score becomes `cap * tanh(score / cap)`
    sinks: Tensor | None = None  # [query heads] float32: the score of one more key, with no value

    def scale_for(self, head_size: int) -> float:
        return self.scale or 1 / math.sqrt(head_size)


class RecurrentWeights(NamedTuple):
    """In float32. A row's channels become `silu(convolution + bias)`. Then, in each value head:

        step = softplus(logit + step_bias)
        matrix *= exp(rate * step)
        matrix += outer(key, written)
        out = query @ matrix + skip * value

    Mamba-2 writes `step * value`, and the delta rule `sigmoid(strength) * (value - key @ matrix)`.
    That rule scales keys to a length of 1, and queries to one over the root of their size.
    """

    shape: Recurrence
    convolution: Tensor  # [taps, channels]; the last tap meets the token's own input
    bias: Tensor  # [channels]
    step_bias: Tensor  # [value heads], like the rest
    rates: Tensor  # negative
    skips: Tensor


LENGTH_EPSILON = 1e-6  # is added to the squared length of the delta rule's keys and queries
PLAIN_BRANCH, PLAIN_SCORING = Branch(), Scoring()


class Activation(IntEnum):
    """How an MLP's gate and up projections combine."""

    SILU = 1  # silu(gate) * up
    GELU = 2  # the same with GELU, in its tanh approximation
    CLAMPED_SWIGLU = 3  # gate * sigmoid(ALPHA * gate) * (up + 1), with gate and |up| at most LIMIT


class Gate(IntEnum):
    SILU = 1
    GELU = 2  # in its tanh approximation
    SIGMOID = 3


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


class Parameters(Protocol):
    @property
    def tensors(self) -> list[Tensor]:
        """All that holds its weights. Overwriting these also changes them in recorded steps."""


class Linear(Parameters, Protocol):
    """A weight matrix, held in whatever layout its device multiplies fastest."""

    def multiply(self, out: Tensor, x: Tensor, term: LowRank | None = None) -> None:
        """`out = x @ weight.T + bias + term`. A token without an adapter keeps its bits."""

    def lookup(self, out: Tensor, token_ids: Tensor) -> None:
        """`out = weight[token_ids]`, so that tied embeddings need no second copy."""


class GatedLinear(Parameters, Protocol):
    def multiply(self, out: Tensor, x: Tensor, term: LowRank | None = None) -> None:
        """`out = activation(gate(x), up(x))`, where gate and up include `term`."""


class Mixture(Parameters, Protocol):
    def multiply(self, out: Tensor, x: Tensor, routed: Tensor | None = None) -> None:
        """The router reads `routed`, or else `x`. `out` may be either."""


class Kernels(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """Of activations."""

    @property
    def adapter_format(self) -> AdapterFormat: ...

    def on_host(self) -> "Kernels":
        """Others, for another thread, that lay weights out alike but in the host's memory."""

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
        scales: Tensor | None = None,
    ) -> Mixture:
        """A mixture of experts, one for each output of the router. They share a format.

        Only the chosen experts are read. A token's results add in the order of their logits.
        `scales` has a float32 factor for each expert's results, and is on the device already.
        """

    def block_shapes(self, heads: Heads, block_size: int, dtype: torch.dtype) -> BlockShapes:
        """The layout of a pool whose tensors have this dtype."""

    def state_shapes(self, shape: Recurrence, most_drafts: int) -> StateShapes:
        """The layout of slots whose runs have at most so many drafts. Only the log grows."""

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Memory for blocks, slots or adapters, with any contents."""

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

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, kind: Gate, scale: float = 1.0) -> None:
        """`out = x * kind(scale * gates)`. `out` may be `x` or `gates`.

        Inputs may be some columns of wider tensors. `gates` may have one column, for all.
        """

    def recur(
        self,
        out: Tensor,
        qkv: Tensor,
        steps: Tensor,
        weights: RecurrentWeights,
        state: StateSlots,
        batch: Batch,
    ) -> None:
        """Take the batch's runs through a recurrent layer, up to its gate and norm.

        A row of `steps` has each value head's logit, under the delta rule after each one's
        strength. It and `qkv` may be some columns of wider tensors.
        """

    def rotate_and_store(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, kv: KVBlocks, batch: Batch
    ) -> None:
        """Rotate queries in place, and write the rotated keys and the values to their blocks.

        Here and in `attend`, `qkv` may be some columns of a wider tensor. In a layer that reads
        another's KV it has queries only, and nothing is written.
        """

    def attention_planner(
        self, heads: Heads, block_size: int, window: int | None = None
    ) -> AttentionPlanner | None:
        """For layers that see no further than `window`. None if `attend` divides its own work."""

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
        """Causal attention of the queries in `qkv`, each over its last `window` keys or all.

        It reads no block that lies wholly before the window of a sequence's first query.
        """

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
