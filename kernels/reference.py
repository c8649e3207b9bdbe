"""Every kernel in plain torch: slow, and the standard against which the others are checked."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from warmkv.kernels.adapters import NO_SLOT, PANEL, AdapterFormat, LowRank, panels
from warmkv.kernels.dimensions import Recurrence
from warmkv.kernels.interface import (
    LENGTH_EPSILON,
    PLAIN_BRANCH,
    PLAIN_SCORING,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    Batch,
    BlockShapes,
    Branch,
    Gate,
    Heads,
    KVBlocks,
    Norm,
    Projection,
    RecurrentWeights,
    Rotation,
    Routing,
    Scoring,
    StateShapes,
    StateSlots,
)
from warmkv.kernels.weights import Quantized, Weight, tensors_among


class ReferenceLinear:
    def __init__(self, weight: Weight, bias: Tensor | None, device: torch.device) -> None:
        dense = weight.dequantize() if isinstance(weight, Quantized) else weight
        self.weight = dense.to(device, torch.float32, copy=True)
        self.bias = None if bias is None else bias.to(device, torch.float32, copy=True)
        self.tensors = tensors_among(self.weight, self.bias)

    def __call__(self, x: Tensor, term: LowRank | None = None) -> Tensor:
        result = functional.linear(x.float(), self.weight, self.bias)
        if term:
            _add_low_rank(result, x.float(), term)
        return result

    def multiply(self, out: Tensor, x: Tensor, term: LowRank | None = None) -> None:
        out.copy_(self(x, term))

    def lookup(self, out: Tensor, token_ids: Tensor) -> None:
        out.copy_(self.weight[token_ids])


@dataclass(frozen=True)
class ReferenceGatedLinear:
    gate_up: ReferenceLinear
    activation: Activation

    @property
    def tensors(self) -> list[Tensor]:
        return self.gate_up.tensors

    def __call__(self, x: Tensor, term: LowRank | None = None) -> Tensor:
        gate, up = self.gate_up(x, term).chunk(2, dim=-1)
        if self.activation is Activation.SILU:
            return functional.silu(gate) * up
        if self.activation is Activation.GELU:
            return functional.gelu(gate, approximate="tanh") * up
        gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)

    def multiply(self, out: Tensor, x: Tensor, term: LowRank | None = None) -> None:
        out.copy_(self(x, term))


@dataclass(frozen=True)
class ReferenceExperts:
    router: ReferenceLinear
    gate_ups: list[ReferenceGatedLinear]
    downs: list[ReferenceLinear]
    routing: Routing
    scales: Tensor | None

    @property
    def tensors(self) -> list[Tensor]:
        parts = [self.router, *(it.gate_up for it in self.gate_ups), *self.downs]
        return [tensor for part in parts for tensor in part.tensors]

    def multiply(self, out: Tensor, x: Tensor, routed: Tensor | None = None) -> None:
        routed = x if routed is None else routed
        top_k, renormalizes = self.routing
        for token, row in enumerate(x):
            # torch may add equal rows in unlike orders. In float64 that does not break a tie.
            exact = (self.router.weight.double() @ routed[token].double()).float()
            exact += 0 if self.router.bias is None else self.router.bias
            logits, experts = exact.sort(descending=True, stable=True)
            weights = (logits[:top_k] if renormalizes else logits).softmax(dim=0)[:top_k]
            weights = weights * (1 if self.scales is None else self.scales[experts[:top_k]])
            results = [self.downs[it](self.gate_ups[it](row)) for it in experts[:top_k].tolist()]
            out[token] = weights @ torch.stack(results)


@dataclass(frozen=True)
class ReferenceKernels:
    device: torch.device = field(default=torch.device("cpu"))
    dtype: torch.dtype = torch.float32
    adapter_format = AdapterFormat(torch.float32, block_tokens=1)

    def on_host(self) -> "ReferenceKernels":
        return ReferenceKernels(dtype=self.dtype)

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
        scales: Tensor | None = None,
    ) -> ReferenceExperts:
        gated = [self.gated_linear(*it, activation) for it in gate_ups]
        return ReferenceExperts(
            self.linear(*router), gated, [self.linear(*it) for it in downs], routing, scales
        )

    def block_shapes(self, heads: Heads, block_size: int, dtype: torch.dtype) -> BlockShapes:
        return (block_size, heads.kv, heads.size), (block_size, heads.kv, heads.size)

    def state_shapes(self, shape: Recurrence, most_drafts: int) -> StateShapes:
        return StateShapes(
            (shape.taps - 1, shape.channels),
            (shape.value_heads, shape.key_size, shape.value_size),
            (most_drafts, shape.channels + 2 * shape.value_heads),
        )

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
            residual *= 1 if branch.gain is None else branch.gain
        out.copy_(_rms_norm(residual.float(), norm))

    def normalize(self, x: Tensor, norm: Norm) -> None:
        x.copy_(_rms_norm(x.float(), norm))

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, kind: Gate, scale: float = 1.0) -> None:
        gates = scale * gates.float()
        if kind is Gate.GELU:
            out.copy_(x * functional.gelu(gates, approximate="tanh"))
        else:
            out.copy_(x * (functional.silu(gates) if kind is Gate.SILU else gates.sigmoid()))

    def recur(
        self,
        out: Tensor,
        qkv: Tensor,
        steps: Tensor,
        weights: RecurrentWeights,
        state: StateSlots,
        batch: Batch,
    ) -> None:
        assert batch.runs is not None
        inputs = torch.cat([qkv, steps], dim=1).float()
        for slot, first, replayed, certain, drafts in batch.runs.tolist():
            history, matrices, log = (it[slot] for it in state)
            tokens, log = inputs[first : first + certain + drafts], log[:, : inputs.shape[1]]
            if len(tokens) and batch.positions[first] == 0:
                history.zero_()
                matrices.zero_()
            for row in log[:replayed]:
                _take_in(row, weights, history, matrices)
            for index, row in enumerate(tokens):
                if index == certain:
                    history, matrices = history.clone(), matrices.clone()
                out[first + index] = _take_in(row, weights, history, matrices)
            log[:drafts] = tokens[certain:]

    def rotate_and_store(
        self, qkv: Tensor, heads: Heads, rotation: Rotation, kv: KVBlocks, batch: Batch
    ) -> None:
        query, key, value = _split(qkv, heads)
        angles = rotation.table[batch.positions, None]
        block = batch.block_table[batch.sequence_ids, batch.positions // kv.block_size]
        slot = batch.positions % kv.block_size
        query.copy_(_rotate(query, angles, rotation.query_norm))
        if key.numel():
            value = _rms_norm(value.float(), rotation.value_norm)
            kv.keys[block, slot] = _rotate(key, angles, rotation.key_norm).to(kv.keys.dtype)
            kv.values[block, slot] = value.to(kv.values.dtype)

    def attention_planner(self, heads: Heads, block_size: int, window: int | None = None) -> None:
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
            first, last = batch.positions[[start, stop - 1]].tolist()
            seen = window or last + 1
            context = torch.arange(max(first + 1 - seen, 0), last + 1, device=self.device)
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
            scores.masked_fill_((distance < 0) | (distance >= seen), -torch.inf)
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


def _add_low_rank(out: Tensor, x: Tensor, term: LowRank) -> None:
    (pool, slots, _), inputs = term.batch, x.shape[1]
    for slot in set(slots.tolist()) - {NO_SLOT}:
        places, tokens = pool.places[slot, term.first_module :].tolist(), slots == slot
        for part, (start, rank) in zip(out.split(list(term.widths), dim=1), places, strict=False):
            if rank:
                sizes = [rank * panels(inputs), rank * panels(part.shape[1])]
                a, b = pool.weights[slot, start : start + sum(sizes)].float().split(sizes)
                b = b.view(-1, rank, PANEL).transpose(0, 1).flatten(1)[:, : part.shape[1]]
                part[tokens] += x[tokens] @ a.view(rank, -1)[:, :inputs].T @ b


def _split(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    """Views of the queries, keys and values, each `[tokens, heads, size]`."""
    by_head = qkv.unflatten(1, (-1, heads.size))
    return tuple(by_head.tensor_split([heads.query, heads.query + heads.kv], dim=1))


def _take_in(row: Tensor, weights: RecurrentWeights, history: Tensor, matrices: Tensor) -> Tensor:
    """Advance a state in place by one token's channels and steps. Returns its output."""
    shape, heads = weights.shape, weights.shape.value_heads
    taps = torch.cat([history, row[None, : shape.channels]])
    history.copy_(taps[1:])
    channels = functional.silu((taps * weights.convolution).sum(dim=0) + weights.bias)
    query, key = (
        it.view(shape.key_heads, -1, 1).repeat_interleave(heads // shape.key_heads, dim=0)
        for it in channels[: 2 * shape.keys].chunk(2)
    )
    value = channels[2 * shape.keys :].view(heads, 1, -1)
    step = functional.softplus(row[-heads:] + weights.step_bias)[:, None, None]
    matrices *= (weights.rates[:, None, None] * step).exp()
    if shape.rule == "delta":
        query, key = (it * (it.mT @ it + LENGTH_EPSILON).rsqrt() for it in (query, key))
        query, strength = query / shape.key_size**0.5, row[-2 * heads : -heads, None, None]
        matrices += key * strength.sigmoid() * (value - key.mT @ matrices)
    else:
        matrices += key * step * value
    return (query.mT @ matrices + weights.skips[:, None, None] * value).flatten()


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
