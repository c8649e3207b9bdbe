"""Ways to call the CPU kernels that show stray reads and writes."""

import itertools

import pytest
import torch

from warmkv.kernels.cpu.target import HAS_INTEGER_DOT
from warmkv.kernels.interface import Activation, Batch, KVBlocks, Routing

needs_integers = pytest.mark.skipif(not HAS_INTEGER_DOT, reason="this CPU computes in float32 only")


def filled(call, rows, columns, *arguments):
    """What `call(out, *arguments)` writes. It must write nothing past the end."""
    memory = torch.full((rows + 1, columns), torch.nan)
    call(memory[:rows], *arguments)
    assert memory[rows].isnan().all()
    return memory[:rows]


def blocks_of_nan(kernels, heads, count, block_size, dtype):
    """With all bits set, every type of float is NaN, the scales among integers included."""
    shapes = kernels.block_shapes(heads, block_size, dtype)
    parts = [torch.empty(count, *shape, dtype=dtype) for shape in shapes]
    for part in parts:
        part.view(torch.uint8).fill_(255)
    return KVBlocks(*parts, block_size)


def attend_in_steps(kernels, sequences, steps, heads, rotation, block_size, dtype, window):
    """Feed each sequence's qkv rows in `steps` of so many tokens, into shuffled blocks of NaN."""
    most_blocks = -(-max(map(len, sequences)) // block_size)
    table = torch.randperm(len(sequences) * most_blocks, dtype=torch.int32).view(len(sequences), -1)
    blocks = blocks_of_nan(kernels, heads, table.numel(), block_size, dtype)
    outputs, done = [[] for _ in sequences], 0
    for step in itertools.cycle(steps):
        live = [index for index, rows in enumerate(sequences) if len(rows) > done]
        if not live:
            break
        parts = [sequences[index][done : done + step] for index in live]
        counts, qkv = torch.tensor([len(part) for part in parts]), torch.cat(parts)
        batch = Batch(
            token_ids=torch.zeros(len(qkv), dtype=torch.int32),
            positions=torch.cat([done + torch.arange(count) for count in counts]).int(),
            sequence_ids=torch.repeat_interleave(counts).int(),
            query_starts=torch.cat([torch.zeros(1), counts.cumsum(0)]).int(),
            block_table=table[live],
            longest_query=int(counts.max()),
        )
        kernels.rotate_and_store(qkv, heads, rotation, blocks, batch)
        out = filled(
            kernels.attend, len(qkv), heads.query * heads.size, qkv, heads, blocks, batch, window
        )
        for index, rows in zip(live, out.split(counts.tolist()), strict=True):
            outputs[index].append(rows)
        done += step
    return torch.cat([torch.cat(parts) for parts in outputs])


def nan_experts_case(kernels):
    """All logits tie, so the first two experts win. The others are NaN, as is the second token."""
    weights = [
        [(torch.full((rows, 32), it), None) for it in (0.1, 0.1, torch.nan, torch.nan)]
        for rows in (64, 32)
    ]
    experts = kernels.experts((torch.zeros(4, 32), None), *weights, Routing(2), Activation.SILU)
    x = torch.tensor([[1.0], [torch.nan], [0.5]]).repeat(1, 32).to(kernels.device, kernels.dtype)
    experts.multiply(x, x)
    return x
