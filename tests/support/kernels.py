"""Ways to call the CPU kernels that show stray reads and writes."""

import itertools

import pytest
import torch

from warmkv.kernels.cpu.target import HAS_INTEGER_DOT
from warmkv.kernels.interface import Batch, Pages

needs_integers = pytest.mark.skipif(not HAS_INTEGER_DOT, reason="this CPU computes in float32 only")


def filled(call, rows, columns, *arguments):
    """What `call(out, *arguments)` writes. It must write nothing past the end."""
    memory = torch.full((rows + 1, columns), torch.nan)
    call(memory[:rows], *arguments)
    assert memory[rows].isnan().all()
    return memory[:rows]


def pages_of_nan(kernels, heads, count, page_size, dtype):
    """With all bits set, every type of float is NaN, the scales among integers included."""
    shapes = kernels.page_shapes(heads, page_size, dtype)
    parts = [torch.empty(count, *shape, dtype=dtype) for shape in shapes]
    for part in parts:
        part.view(torch.uint8).fill_(255)
    return Pages(*parts, page_size)


def attend_in_steps(kernels, sequences, steps, heads, rotation, page_size, dtype, window):
    """Feed each sequence's qkv rows in `steps` of so many tokens, into shuffled pages of NaN."""
    most_pages = -(-max(map(len, sequences)) // page_size)
    table = torch.randperm(len(sequences) * most_pages, dtype=torch.int32).view(len(sequences), -1)
    pages = pages_of_nan(kernels, heads, table.numel(), page_size, dtype)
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
            page_table=table[live],
            longest_query=int(counts.max()),
        )
        kernels.rotate_and_store(qkv, heads, rotation, pages, batch)
        out = filled(
            kernels.attend, len(qkv), heads.query * heads.size, qkv, heads, pages, batch, window
        )
        for index, rows in zip(live, out.split(counts.tolist()), strict=True):
            outputs[index].append(rows)
        done += step
    return torch.cat([torch.cat(parts) for parts in outputs])
