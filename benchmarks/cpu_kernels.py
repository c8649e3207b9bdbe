"""Times the CPU kernels, as shares of this machine's bandwidth and float32 multiply-add rate.

Usage: python benchmarks/cpu_kernels.py [--threads N] [--arithmetic float32] [--formats int4 ...]
"""

import argparse

import torch

from warmkv.doctor.cpu_ceilings import STREAMED_BYTES, best_seconds, measure_ceilings
from warmkv.doctor.steps import Ceilings
from warmkv.engine.defaults import available_cores
from warmkv.kernels.cpu.arithmetic import Arithmetic, fastest
from warmkv.kernels.cpu.backend import CpuKernels
from warmkv.kernels.cpu.integer.blocks import INT16_PAIRS
from warmkv.kernels.cpu.target import CPU_NAME
from warmkv.kernels.interface import Batch, Heads, KVBlocks, Rotation
from warmkv.kernels.weights import Quantized, Weight

SHAPES = [(960, 576), (576, 1536), (4096, 4096)]  # outputs, inputs
FORMATS = ["bfloat16", "float16", "float32", "int8", "w8a8", "int4"]
BLOCK_SIZE = 16


def report(name: str, seconds: float, size: float, flops: float, limits: Ceilings) -> None:
    bandwidth, rate = size / seconds, flops / seconds
    print(
        f"{name:44} {bandwidth / 1e9:6.1f} GB/s {bandwidth / limits.bytes_per_s:5.0%}"
        f" {rate / 1e9:7.1f} GFLOP/s {rate / limits.flops_per_s:5.0%}"
    )


def random_weight(form: str, outputs: int, inputs: int) -> Weight:
    if "float" in form:
        return torch.randn(outputs, inputs).to(getattr(torch, form))
    bits = 4 if form == "int4" else 8
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    groups = codes[:, ::128]
    return Quantized(codes, groups.half(), groups, bits, 128, allows_int8_inputs=form == "w8a8")


def bytes_held(weight: Weight, arithmetic: Arithmetic) -> float:
    """Without any scales."""
    if isinstance(weight, Quantized):
        return weight.codes.numel() * weight.bits / 8
    return weight.nbytes if arithmetic is Arithmetic.FLOAT32 else weight.numel() * 12 / 8


def time_linear(
    kernels: CpuKernels, form: str, outputs: int, inputs: int, limits: Ceilings
) -> None:
    weight = random_weight(form, outputs, inputs)
    size = bytes_held(weight, kernels.arithmetic)
    layers = [kernels.linear(weight) for _ in range(int(STREAMED_BYTES / size) + 1)]
    for rows in (1, 32, 384):
        x, out = torch.randn(rows, inputs), torch.empty(rows, outputs)

        def multiply(x: torch.Tensor = x, out: torch.Tensor = out) -> None:
            for layer in layers:
                layer.multiply(out, x)

        seconds = best_seconds(kernels.record(multiply), 7 if rows < 100 else 2) / len(layers)
        name = f"linear {form} {outputs}x{inputs}, {rows} rows"
        report(name, seconds, size, 2 * rows * outputs * inputs, limits)


def time_attention(
    kernels: CpuKernels, sequences: int, tokens: int, context: int, limits: Ceilings
) -> None:
    heads, count = Heads(query=9, kv=3, size=64), sequences * context // BLOCK_SIZE
    width = (heads.query + 2 * heads.kv) * heads.size
    dtype = torch.float16 if kernels.arithmetic is Arithmetic.FLOAT32 else INT16_PAIRS
    shapes = kernels.block_shapes(heads, BLOCK_SIZE, dtype)
    keys, values = (kernels.allocate((30, count, *shape), dtype) for shape in shapes)
    layers = [KVBlocks(*pair, BLOCK_SIZE) for pair in zip(keys, values, strict=True)]
    size = keys[0].nbytes + values[0].nbytes
    block_table = torch.randperm(count).view(sequences, -1).int()

    def last(tokens: int) -> Batch:
        return Batch(
            token_ids=torch.zeros(sequences * tokens, dtype=torch.int32),
            positions=torch.arange(context - tokens, context).repeat(sequences).int(),
            sequence_ids=torch.arange(sequences).repeat_interleave(tokens).int(),
            query_starts=torch.arange(sequences + 1).int() * tokens,
            block_table=block_table,
            longest_query=tokens,
        )

    rotation = Rotation(torch.rand(context, heads.size))
    for blocks in layers:
        prompts = torch.randn(sequences * context, width)
        kernels.rotate_and_store(prompts, heads, rotation, blocks, last(context))
    batch = last(tokens)
    qkv = torch.randn(sequences * tokens, width)
    out = torch.empty(sequences * tokens, heads.query * heads.size)

    def attend() -> None:
        for blocks in layers:
            kernels.attend(out, qkv, heads, blocks, batch, None)

    seconds = best_seconds(kernels.record(attend), 7) / len(layers)
    flops = 4 * out.numel() * (context - (tokens - 1) / 2)
    report(
        f"attention {sequences} x {tokens} tokens, context {context}", seconds, size, flops, limits
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--arithmetic", type=Arithmetic, default=fastest(allows_int8=True))
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=["bfloat16"])
    arguments = parser.parse_args()
    limits = measure_ceilings(arguments.threads)
    report(f"limits of {arguments.threads} {CPU_NAME} cores", 1, *limits, limits)
    kernels = CpuKernels(arguments.threads, arguments.arithmetic)
    for form in arguments.formats:
        for shape in SHAPES:
            time_linear(kernels, form, *shape, limits)
    for case in [(1, 1, 8000), (32, 1, 192), (16, 1, 1024), (1, 384, 384), (1, 384, 2048)]:
        time_attention(kernels, *case, limits)


if __name__ == "__main__":
    main()
