"""Real models' shapes, with random weights."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from warmkv.engine.models.checkpoint import Checkpoint
from warmkv.engine.models.spec import ModelSpec, Rope
from warmkv.kernels.interface import Projection
from warmkv.kernels.weights import Quantized, Weight

GROUP_SIZE = 128

LLAMA = ModelSpec(
    checkpoint=Checkpoint("Llama-3.1-8B", None),
    dtype="bfloat16",
    vocab_size=128256,
    context_limit=131072,
    end_tokens=frozenset(),
    layers=32,
    hidden_size=4096,
    intermediate_size=14336,
    query_heads=32,
    kv_heads=8,
    head_size=128,
    norm_epsilon=1e-5,
    rope=Rope(5e5, 128),
    tied_embeddings=False,
)
QWEN = replace(
    LLAMA,
    checkpoint=Checkpoint("Qwen3-0.6B", None),
    vocab_size=151936,
    context_limit=40960,
    layers=28,
    hidden_size=1024,
    intermediate_size=3072,
    query_heads=16,
    tied_embeddings=True,
    qk_norm="head",
)
SMOL = replace(
    LLAMA,
    checkpoint=Checkpoint("SmolLM2-360M", None),
    vocab_size=49152,
    context_limit=8192,
    hidden_size=960,
    intermediate_size=2560,
    query_heads=15,
    kv_heads=5,
    head_size=64,
    rope=Rope(1e5, 64),
    tied_embeddings=True,
)


class RandomWeights:
    """The same each time, and made on the device. `bits` are those of the layers' matrices."""

    def __init__(
        self, device: torch.device, bits: int = 16, scale_dtype: torch.dtype = torch.bfloat16
    ) -> None:
        self._device, self._bits, self._scale_dtype = device, bits, scale_dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return True

    def vector(self, name: str, *shape: int) -> Tensor:
        return torch.ones(shape)

    def matrix(self, outputs: dict[str, int], inputs: int, *, is_precise: bool = False) -> Weight:
        shape, device, bits = (sum(outputs.values()), inputs), self._device, self._bits
        if bits == 16 or is_precise or not next(iter(outputs)).startswith("model.layers."):
            dense, bound = torch.empty(shape, dtype=torch.bfloat16, device=device), 3 / inputs
            return dense.uniform_(-(bound**0.5), bound**0.5, generator=self._generator)
        groups = shape[0], -(-inputs // GROUP_SIZE)
        codes = torch.empty(shape, dtype=torch.uint8, device=device)
        codes.random_(1, 2**bits, generator=self._generator)
        scales = torch.full(groups, 4 / 2**bits / inputs**0.5, device=device).to(self._scale_dtype)
        zeros = torch.full(groups, 2**bits // 2, dtype=torch.uint8, device=device)
        return Quantized(codes, scales, zeros, bits, GROUP_SIZE)

    def stacked_experts(
        self, module: str, shape: tuple[int, int, int], *, has_bias: bool
    ) -> Iterator[Projection]:
        count, outputs, inputs = shape
        for _ in range(count):
            yield self.matrix({module: outputs}, inputs), torch.zeros(outputs) if has_bias else None

    def skip(self, prefixes: Iterable[str]) -> None:
        pass

    def finish(self) -> None:
        pass
