import random

import pytest

from warmkv.engine.kv.summary import MAX_SUMMARY_BYTES, CacheSummary


def chains(count, length, seed=0):
    draw = random.Random(seed)
    return [[draw.getrandbits(64) for _ in range(length)] for _ in range(count)]


@pytest.mark.parametrize(
    ("blocks", "max_bytes", "max_mean_excess"),
    [(65_536, 132_000, 0.03), (262_144, MAX_SUMMARY_BYTES, 0.1)],
)
def test_a_large_pool_has_a_small_summary_that_never_understates_and_barely_overstates(
    blocks, max_bytes, max_mean_excess
):
    prompts = chains(blocks // 128, 400)
    held = [index % 257 for index in range(len(prompts))]
    summary = CacheSummary.of(*(prompt[:end] for prompt, end in zip(prompts, held, strict=True)))

    excess = [summary.match(prompt) - end for prompt, end in zip(prompts, held, strict=True)]

    assert len(summary.words) <= max_bytes
    assert 0 <= min(excess) <= max(excess) <= 5
    assert sum(excess) / len(excess) < max_mean_excess


@pytest.mark.parametrize("stray", range(10, 64))
def test_one_false_positive_far_down_a_prompt_is_no_match(stray):
    (prompt,) = chains(1, 64)
    assert CacheSummary.of(prompt[:3], [prompt[stray]]).match(prompt) == 3


def test_nothing_matches_an_empty_summary_and_an_empty_chain_matches_nothing():
    (prompt,) = chains(1, 8)
    assert CacheSummary.of().match(prompt) == CacheSummary.of(prompt).match([]) == 0


def test_the_text_by_which_ray_compares_reports_is_short_and_follows_the_contents():
    one, other = chains(2, 4096)
    text = repr(CacheSummary.of(one))
    assert text == repr(CacheSummary.of(one)) != repr(CacheSummary.of(other))
    assert len(text) < 100
