"""The host's division of attention. Every token must read each of its keys once, in order."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmkv.kernels.cuda import attention_plan
from warmkv.kernels.cuda.attention_plan import HEADER, NO_PARTIAL, Planner, most_partials

BLOCK, TILE = 16, 64
DEFAULT = Planner(8, BLOCK, TILE, narrow_tokens=4, wide_tokens=32, exact=False)
EXACT = Planner(8, BLOCK, TILE, narrow_tokens=8, wide_tokens=8, exact=True)
SPLIT_EDGES = [TILE * split * (split + 1) // 2 for split in range(80)]
each_planner = pytest.mark.parametrize("planner", [DEFAULT, EXACT], ids=["default", "exact"])


def lay_out(sequences):
    """Each is `(start, stop, parts)`. A part is a name and an end: equal names share blocks."""
    width = max(stop for _, stop, _ in sequences) // BLOCK + 1
    table = np.arange(len(sequences) * width).reshape(-1, width) + 10**6
    for row, (_, _, parts) in zip(table, sequences, strict=True):
        for name, end in reversed(parts):
            row[: end // BLOCK] = name * 10**4 + np.arange(width)[: end // BLOCK]
    positions = np.concatenate([np.arange(start, stop) for start, stop, _ in sequences])
    starts = np.cumsum([0, *(stop - start for start, stop, _ in sequences)])
    return tuple(it.astype(np.int32) for it in (positions, starts, table))


def checked_tasks(planner, sequences):
    """The tasks as `(tokens, keys)`, once the plan has been followed as the kernels would."""
    positions, starts, table = lay_out(sequences)
    plan, tokens = planner.plan(positions, starts, table), len(positions)
    assert len(plan) <= planner.plan_length(tokens)
    narrow, wide, merges = (
        plan[start : start + count * width].reshape(count, width).tolist()
        for (start, count), width in zip(plan[:HEADER].reshape(-1, 2), (6, 6, 2), strict=True)
    )
    assert all(0 < task[1] <= planner.narrow_tokens for task in narrow)
    assert all(planner.narrow_tokens < task[1] <= planner.wide_tokens for task in wide)
    row_of, reads = np.repeat(np.arange(len(table)), np.diff(starts)), defaultdict(list)
    for first, count, row, start, stop, partial in narrow + wide:
        members, blocks = (
            plan[HEADER + tokens + first :][:count],
            slice(start // 16, -(-stop // 16)),
        )
        assert (table[row_of[members], blocks] == table[row, blocks]).all()
        assert start % TILE == 0
        assert start < stop <= positions[members].max() + 1
        if planner.exact and start and (partial != NO_PARTIAL or stop <= planner.window):
            assert stop <= SPLIT_EDGES[SPLIT_EDGES.index(start) + 1]
        for token in members.tolist():
            reads[token].append((partial, start, stop))
    merged, taken = dict(merges), []
    for token, position in enumerate(positions):
        partials, firsts, stops = zip(*sorted(reads[token]), strict=True)
        assert partials == (tuple(range(merged[token])) if token in merged else (NO_PARTIAL,))
        assert firsts[0] <= max(position + 1 - planner.window, 0)
        assert firsts[1:] == stops[:-1]
        assert stops[-1] > position
        taken += range(plan[HEADER + token], plan[HEADER + token] + merged.get(token, 0))
    assert all(a < b < most_partials(exact=planner.exact) for a, b in pairwise(taken))
    return [(task[1], task[4] - task[3]) for task in narrow + wide]


@st.composite
def sequence(draw):
    start = draw(st.sampled_from([0, 255, 256, 1024]) | st.integers(0, 9000))
    ends = sorted(draw(st.lists(st.sampled_from([256, 272, 1024, 8000]), max_size=2)))
    parts = [(2 * depth + draw(st.integers(0, 1)), end) for depth, end in enumerate(ends)]
    return start, start + draw(st.just(1) | st.integers(1, 100)), parts


@each_planner
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    sequences=st.lists(sequence(), min_size=1, max_size=40), window=st.sampled_from([1, 300, 1024])
)
def test_every_token_reads_each_of_its_keys_once(planner, sequences, window):
    checked_tasks(planner, sequences)
    checked_tasks(replace(planner, window=window), sequences[:8])


@each_planner
def test_under_a_window_no_task_lies_before_it_and_only_short_sequences_share(planner):
    windowed = replace(planner, window=1024)
    long = checked_tasks(windowed, [(32768, 32769, [(0, 32768)])] * 2)
    assert {tokens for tokens, _ in long} == {1}
    assert sum(keys for _, keys in long) <= 2 * (1024 + 32 * TILE)
    assert max(checked_tasks(windowed, [(1000, 1001, [(0, 960)])] * 2))[0] == 2


@each_planner
@pytest.mark.parametrize("decodes", [0, 100])
def test_a_short_turn_on_a_long_prefix_fills_a_gpu(planner, decodes):
    tasks = checked_tasks(planner, [*[(200, 201, [])] * decodes, (32768, 32868, [])])
    assert max(keys for _, keys in tasks) <= 32868 / 12


@each_planner
@pytest.mark.parametrize(("prefix", "turn"), [(32768, 200), (32768, 400), (131072, 100)])
def test_so_does_a_longer_turn_or_prefix(planner, prefix, turn):
    tasks = checked_tasks(planner, [(prefix, prefix + turn, [])])
    assert len(tasks) * planner.kv_heads >= 0.75 * attention_plan.WANTED_PROGRAMS


@each_planner
def test_a_large_prefill_is_not_cut(planner):
    assert len(checked_tasks(planner, [(0, 4096, [])])) == 4096 / planner.wide_tokens


@each_planner
@pytest.mark.parametrize(("sequences", "prefix"), [(8, 8192), (256, 32768)])
def test_a_shared_prefix_is_read_once_for_a_tile_of_sequences(planner, sequences, prefix):
    tasks = checked_tasks(planner, [(prefix + 9, prefix + 10, [(0, prefix)])] * sequences)
    tiles = -(-sequences // planner.wide_tokens)
    unshared = prefix + 10 - max(edge for edge in SPLIT_EDGES if edge <= prefix)
    own = unshared if planner.exact else 10
    assert sum(keys for _, keys in tasks) == tiles * (prefix + 10 - own) + sequences * own


def test_documents_behind_one_system_prompt_are_each_read_once():
    sequences = [(8192, 8193, [(0, 512), (1 + row % 3, 8192)]) for row in range(15)]
    assert sum(keys for _, keys in checked_tasks(DEFAULT, sequences)) == 3 * 8192 + 15


@each_planner
def test_with_no_room_for_partial_results_nothing_is_cut(planner, monkeypatch):
    monkeypatch.setattr(attention_plan, "MOST_PARTIALS", 1)
    assert checked_tasks(planner, [(8192, 8193, [(0, 8192)])] * 2) == [(1, 8193)] * 2
