"""Each mask follows from the answer so far: a draft, or a new replica, gets the same."""

from array import array
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.support.engines import make_request
from warmkv.engine.frontend import score_cache
from warmkv.engine.frontend.score_cache import ScoreCache
from warmkv.engine.frontend.token_rules import constraint_of
from warmkv.engine.scheduler.request import ThinkingBudget, TokenLimits, TokenRules, Update

BYTES = SimpleNamespace(vocabulary=SimpleNamespace(decode_bytes=bytes))  # a token is a byte
BUDGET = ThinkingBudget(4, b"(", b"))", tuple(b"))"), ())


def allowed(constraint, output, draft=b""):
    bits = int.from_bytes(
        constraint.allowed_tokens(array("i", list(output)), tuple(draft)), "little"
    )
    return {token for token in range(256) if bits >> token & 1}


@pytest.mark.parametrize(
    ("answer", "forced_at"),
    [("(abc))de", [4, 5]), ("(abé))d", [5, 6]), ("(a))bcde", []), ("abcdefg", [])],
)
def test_a_budget_closes_only_open_reasoning_and_only_between_characters(answer, forced_at):
    def fresh():
        request = replace(make_request([1]), rules=TokenRules(thinking=BUDGET))
        return constraint_of(request, BYTES, TokenLimits(256, 99))

    text, following = answer.encode(), fresh()
    for length in range(len(text) + 1):
        allowed(following, text[:length], b"\xc3zzzzz")  # a draft that is then rejected
        for drafted in range(len(text) - length + 1):
            expected = {ord(")")} if length + drafted in forced_at else set(range(256))
            assert allowed(following, text[:length], text[length:][:drafted]) == expected
            assert allowed(fresh(), text[: length + drafted]) == expected


def score(cache, prompt, *, fails=False, **fields):
    """How many logprobs it did not need from the engine."""
    request = make_request(prompt, prompt_logprobs=0, **fields)
    scoring = cache.begin(request)
    known = scoring.remainder(request).known_scores
    update = Update("", 0, prompt_logprobs=None if fails else prompt[1 + known :])
    cache.end(scoring, update)
    assert fails or update.prompt_logprobs == prompt[1:]
    return known


def test_forgetting_a_tenants_scores_is_not_whole_while_one_is_being_scored():
    cache, context = ScoreCache(), list(range(40))
    scoring = cache.begin(make_request(context, prompt_logprobs=0))
    assert [cache.forget(""), cache.forget("other")] == [False, True]
    cache.end(scoring, Update("", 0, prompt_logprobs=context[1:]))
    assert cache.forget("")
    assert (cache._size, score(cache, context)) == (0, 0)


def test_scores_are_shared_within_a_namespace_and_bounded(monkeypatch):
    monkeypatch.setattr(score_cache, "MAX_CACHED_LOGPROBS", 100)
    cache, context = ScoreCache(), list(range(40))
    assert [score(cache, context, fails=True), score(cache, context)] == [0, 0]
    assert score(cache, [*context[:35], 0]) == 34
    assert score(cache, context, namespace="other") == 0
    for first in range(1, 4):
        score(cache, [first] * 40)
    assert score(cache, context) == 0
    assert len(cache._by_prefix) <= 2 * 3
