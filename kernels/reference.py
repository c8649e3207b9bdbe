"""Every kernel in plain torch: slow, and the standard against which the others are checked."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from warmkv.kernels.interface import (
    PLAIN_BRANCH,
    PLAIN_SCORING,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    Batch,
    BlockShapes,
    Branch,
    Heads,
    KVBlocks,
    Norm,
    Projection,
    Rotation,
    Routing,
    Scoring,
)
from warmkv.kernels.weights import Quantized, Weight


class ReferenceLinear:
    def __init__(self, weight: Weight, bias: Tensor | None, device: torch.device) -> None:
        dense = weight.dequantize() if isinstance(weight, Quantized) else weight
        self.weight = dense.to(device, torch.float32, copy=True)
        self.bias = None if bias is None else bias.to(device, torch.float32, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x.float(), self.weight, self.bias)

    def multiply(self, out: Tensor, x: Tensor) -> None:
        out.copy_(self(x))

    def lookup(self, out: Tensor, token_ids: Tensor) -> None:
        out.copy_(self.weight[token_ids])


@dataclass(frozen=True)
class ReferenceGatedLinear:
    gate_up: ReferenceLinear
    activation: Activation

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        if self.activation is Activation.SILU:
            return functional.silu(gate) * up
        if self.activation is Activation.GELU:
            return functional.gelu(gate, approximate="tanh") * up
        gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)

    def multiply(self, out: Tensor, x: Tensor) -> None:
        out.copy_(self(x))


@dataclass(frozen=True)
class ReferenceExperts:
    router: ReferenceLinear
    gate_ups: list[ReferenceGatedLinear]
    downs: list[ReferenceLinear]
    routing: Routing

    def multiply(self, out: Tensor, x: Tensor) -> None:
        top_k, renormalizes = self.routing
        for token, row in enumerate(x):
            # torch may add equal rows in unlike orders. In float64 that does not break a tie.
            exact = (self.router.weight.double() @ row.double()).float()
            exact += 0 if self.router.bias is None else self.router.bias
            logits, experts = exact.sort(descending=True, stable=True)
            weights = (logits[:top_k] if renormalizes else logits).softmax(dim=0)[:top_k]
            results = [self.downs[it](self.gate_ups[it](row)) for it in experts[:top_k].tolist()]
            out[token] = weights @ torch.stack(results)


@dataclass(frozen=True)
class ReferenceKernels:
    device: torch.device = field(default=torch.device("cpu"))
    dtype: torch.dtype = torch.float32

    def linear(self, weight: Weight, bias: Tensor | None = None) -> ReferenceLinear:
        return ReferenceLinear(weight, bias, self.device)

    def gated_linear(
        self, gate_up: Weight, bias: Tensor | None = None, activation: Activation = Activation.SILU
    ) -> ReferenceGatedLinear:
        return ReferenceGatedLinear(self.linear(gate_up, bias), activation)

    def experts(
        self,
        router: Projection,
        gate_ups: Iterable[Projection],
        downs: Iterable[Projection],
        routing: Routing,
        activation: Activation,
    ) -> ReferenceExperts:
        gated = [self.gated_linear(*it, activation) for it in gate_ups]
        return ReferenceExperts(
            self.linear(*router), gated, [self.linear(*it) for it in downs], routing
        )

    def block_shapes(self, heads: Heads, block_size: int, dtype: torch.dtype) -> BlockShapes:
        return (block_size, heads.kv, heads.size), (block_size, heads.kv, heads.size)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def add_norm(
        self,
        out: Tensor,
        residual: Tensor,
        delta: Tensor | None,
        norm: Norm | None,
        branch: Branch = PLAIN_BRANCH,
    ) -> None:
        if delta is not None:
            residual += _rms_norm(delta.float(), branch.norm) * branch.scale
        out.copy_(_rms_norm(residual.float(), norm))

    def normalize(self, x: Tensor, norm: Norm) -> None:
        x.copy_(_rms_norm(x.float(), norm))

    def rotate_and_store(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, kv: KVBlocks, batch: Batch
    ) -> None:
        query, key, value = _split(qkv, heads)
        angles = rotation.table[batch.positions, None]
        block = batch.block_table[batch.sequence_ids, batch.positions // kv.block_size]
        slot = batch.positions % kv.block_size
        query.copy_(_rotate(query, angles, rotation.query_norm))
        kv.keys[block, slot] = _rotate(key, angles, rotation.key_norm).to(kv.keys.dtype)
        kv.values[block, slot] = value.to(kv.values.dtype)

    def attention_planner(self, heads: Heads, block_size: int) -> None:
        return None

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
        queries = _split(qkv, heads)[0].float()
        starts = batch.query_starts.tolist()
        for table, start, stop in zip(batch.block_table, starts, starts[1:], strict=False):
            context = torch.arange(int(batch.positions[stop - 1]) + 1, device=self.device)
            block, slot = table[context // kv.block_size], context % kv.block_size
            keys, values = (
                cache[block, slot].float().repeat_interleave(heads.query // heads.kv, dim=1)
                for cache in (kv.keys, kv.values)
            )
            scores = torch.einsum("qhd,khd->hqk", queries[start:stop], keys)
            scores *= scoring.scale_for(heads.size)
            if scoring.soft_cap:
                self.soft_cap(scores, scoring.soft_cap)
            distance = batch.positions[start:stop, None] - context
            scores.masked_fill_((distance < 0) | (distance >= (window or len(context))), -torch.inf)
            if scoring.sinks is not None:
                sinks = scoring.sinks[:, None, None].expand(-1, stop - start, 1)
                scores = torch.cat([scores, sinks], dim=-1)
            weights = scores.softmax(dim=-1)[..., : len(context)]
            out[start:stop] = torch.einsum("hqk,khd->qhd", weights, values).flatten(1)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def sample(self, tokens: Tensor, logits: Tensor, controls: Tensor) -> None:
        for row, settings in enumerate(controls.tolist()):
            tokens[row] = _sample_row(logits[row].double(), *settings)

    def log_sum_exp(self, out: Tensor, logits: Tensor) -> None:
        torch.logsumexp(logits, dim=1, out=out)

    def prepare(self, calls: Callable[[], None]) -> Callable[[], None]:
        return calls

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return calls


def _split(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    """Views of the queries, keys and values, each `[tokens, heads, size]`."""
    return qkv.view(len(qkv), -1, heads.size).tensor_split([heads.query, -heads.kv], dim=1)


def _rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.epsilon) * norm.weight


def _rotate(x: Tensor, angles: Tensor, norm: Norm | None) -> Tensor:
    cos, sin = angles.tensor_split(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = _rms_norm(x.float(), norm).tensor_split([half, 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _sample_row(
    logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float, uniform: float
) -> int:
    if not logits.max().isfinite():
        return len(logits)
    if temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / temperature).exp()
    ranked = weights.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[int(top_k) - 1]]
    mass = ranked.cumsum(dim=0)
    lightest = ranked[torch.searchsorted(mass, top_p * mass[-1])]
    running = weights.where((weights >= lightest) & (weights >= min_p), 0).cumsum(dim=0)
    return int(torch.searchsorted(running, uniform * running[-1], right=True))
