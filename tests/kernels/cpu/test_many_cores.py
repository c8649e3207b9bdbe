"""With 64 threads and the shapes of an 8B model, every costly call has work for them all.

One token's attention has a task for each KV head and span, so that needs a long context.
"""

import pytest
import torch

from tests.support.kernels import needs_integers
from warmkv.kernels.cpu import backend
from warmkv.kernels.cpu.arithmetic import Arithmetic
from warmkv.kernels.cpu.integer.blocks import INT16_PAIRS
from warmkv.kernels.cpu.spans import SPAN
from warmkv.kernels.interface import Batch, Heads, KVBlocks

THREADS, HEADS, CONTEXT = 64, Heads(32, 8, 128), 8192
INT16 = pytest.param(Arithmetic.INT16, marks=needs_integers)


@pytest.fixture
def tasks_of(monkeypatch):
    """The tasks of one of the calls that a function submits. They do not run."""

    def tasks_of(index, function, *arguments):
        calls = []
        monkeypatch.setattr(backend, "Program", calls.extend)
        monkeypatch.setattr(backend.Workers, "run", lambda *_: None)
        function(*arguments)
        return calls[index].tasks

    return tasks_of


@pytest.mark.parametrize("arithmetic", [Arithmetic.FLOAT32, INT16])
def test_the_narrowest_matrix_has_tasks_to_spare(tasks_of, arithmetic):
    linear = backend.CpuKernels(THREADS, arithmetic).linear(torch.ones(4096, 32).bfloat16())
    for rows, tasks_each in [(1, 2), (32, 4), (384, 4)]:
        out, x = torch.empty(rows, 4096), torch.empty(rows, 32)
        assert tasks_of(-1, linear.multiply, out, x) >= tasks_each * THREADS


def attention_tasks(tasks_of, dtype, *queries):
    """Those of the first call, for sequences with so many tokens each in the step."""
    kernels, ids = backend.CpuKernels(THREADS), torch.zeros(sum(queries), dtype=torch.int32)
    shapes = kernels.block_shapes(HEADS, 16, dtype)
    blocks = KVBlocks(*(torch.empty(1, *shape, dtype=dtype) for shape in shapes), 16)
    table = torch.zeros(len(queries), CONTEXT // 16, dtype=torch.int32)
    batch, out = Batch(ids, ids, ids, ids, table, max(queries)), torch.empty(len(ids), 4096)
    return tasks_of(0, kernels.attend, out, out, HEADS, blocks, batch, None)


@needs_integers
@pytest.mark.parametrize("tokens", [1, 4, 32, 384])
def test_integer_attention_has_tasks_to_spare_even_for_one_token(tasks_of, tokens):
    with_work = tokens * HEADS.kv * CONTEXT // SPAN  # at most
    assert 3 * THREADS <= attention_tasks(tasks_of, INT16_PAIRS, tokens) <= with_work


@needs_integers
def test_decodes_beside_a_prompt_get_as_many_tasks_as_alone(tasks_of):
    alone = attention_tasks(tasks_of, INT16_PAIRS, *[1] * 12)
    assert attention_tasks(tasks_of, INT16_PAIRS, *[1] * 12, 372) == alone >= 3 * THREADS


def test_float_attention_shares_out_one_token_s_query_heads(tasks_of):
    assert attention_tasks(tasks_of, torch.float16, 1) == HEADS.query
