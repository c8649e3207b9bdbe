"""What is drafted, and how much. The model is a stand-in, whose answers never repeat."""

from array import array
from dataclasses import replace

import numpy as np
import pytest

from tests.support.drafts import FREE_STEPS, Oracle, accepted, drafted, speculate
from tests.support.engines import make_request
from tests.support.monitoring import reading_of
from tests.support.stand_in import StandInDriver, StandInRunner, distinct_tokens, expected_answer
from warmkv.deployments.metrics.engine import EngineMetrics
from warmkv.engine.scheduler.rates import Work
from warmkv.engine.speculation import lookup
from warmkv.engine.speculation.acceptance import Guess, Kind
from warmkv.engine.speculation.budget import StepCosts
from warmkv.engine.speculation.draft import MAX_DRAFT_TOKENS
from warmkv.engine.speculation.lookup import LookupSource, longest_match
from warmkv.engine.speculation.model import ModelSource

CPU_COSTS = StepCosts(weights_s=0.025, row_s=0.005)


class Serving(StandInDriver):
    def __init__(self, blocks=256, **options):
        super().__init__(blocks, 8, **{"max_sequences": 64} | options)
        self.answers = {}

    def ask(self, prompt=None, max_tokens=50, **fields):
        request = make_request(prompt or distinct_tokens(20), max_tokens=max_tokens, **fields)
        answer, _ = expected_answer(request, self.scheduler.limits)
        self.answers[request.id] = [token for token, _ in answer]
        return request

    def serve(self, *requests):
        """Returns the plans. The answers must be right."""
        plans = []
        for request in requests:
            self.scheduler.add(request)
        while self.engine.has_work:
            plans.append(self.step().plan)
        self.finish(*requests)
        return plans


@pytest.mark.parametrize(
    ("text", "suffix", "match"),
    [
        ([1, 2, 3, 9, 2, 4, 1, 2], [1, 2], (2, [3, 9, 2, 4, 1, 2])),
        ([2, 3, 2, 4, 2], [7, 2], (1, [4, 2])),
        ([2, 5, 1], [1, 2], (1, [5, 1])),
        ([1, 2, -1, 8, 2, 6, -1, 7], [1, 2], (1, [6])),
        ([1, 3, 2], [2], (0, [])),
    ],
    ids=["the longest", "the latest", "no wrapping round", "within one text", "none"],
)
def test_lookup_finds(text, suffix, match):
    assert longest_match(np.array(text, np.intc), np.array(suffix, np.intc)) == match


def test_a_right_prediction_saves_most_steps_even_after_a_wrong_part():
    serving = Serving()
    speculate(serving.engine, LookupSource(keeps_history=True), costs=CPU_COSTS)
    request = serving.ask(max_tokens=100)
    answer = serving.answers[request.id]
    prediction = array("i", [*answer[:40], 1, 2, 3, *answer[45:]])
    plans = serving.serve(replace(request, prediction=prediction))
    assert len(plans) < 35
    assert 0 < len(accepted(plans)) < len(drafted(plans))


@pytest.mark.parametrize(
    ("first", "second", "caching", "is_found"),
    [
        ("a", "a", True, True),
        ("a", "b", True, False),
        ("", "", True, False),
        ("a", "a", False, False),
    ],
)
def test_an_earlier_answer_is_looked_up_only_in_its_own_cached_namespace(
    first, second, caching, is_found
):
    serving, prompt = Serving(caching=caching), distinct_tokens(20)
    speculate(serving.engine, LookupSource(keeps_history=caching))
    serving.serve(serving.ask(prompt, namespace=first))
    assert bool(drafted(serving.serve(serving.ask(prompt, namespace=second)))) == is_found


def test_histories_are_bounded(monkeypatch):
    monkeypatch.setattr(lookup, "HISTORY_TOKENS", 100)
    monkeypatch.setattr(lookup, "HISTORY_NAMESPACES", 2)
    serving, source = Serving(), LookupSource(keeps_history=True)
    speculate(serving.engine, source)
    for namespace in "aabbac":
        serving.serve(serving.ask(namespace=namespace))
    assert {name: len(it) for name, it in source._histories.items()} == {"a": 100, "c": 71}
    assert not serving.scheduler.speculator._latest


def test_drafts_shrink_as_the_batch_grows_and_end_when_it_is_bound_by_arithmetic():
    longest = []
    for users in (1, 32):
        serving = Serving(blocks=512)
        speculate(serving.engine, Oracle(serving.answers), costs=CPU_COSTS)
        plans = serving.serve(*(serving.ask([user]) for user in range(users)))
        longest.append(max(len(chunk.draft) for plan in plans for chunk in plan))
    assert longest == [MAX_DRAFT_TOKENS, 0]


def test_a_long_context_makes_a_row_dearer():
    rows = []
    for context_s in (0, 1e-4):
        serving = Serving()
        costs = CPU_COSTS._replace(context_s=context_s)
        speculate(serving.engine, Guesser(serving.answers, right_from=50), costs=costs)
        rows.append(len(drafted(serving.serve(serving.ask(distinct_tokens(1000))))))
    assert rows[0] > 3 * rows[1]


@pytest.mark.parametrize(("users", "least", "most"), [(1, 45, 50), (32, 1, 3)])
def test_fruitless_searches_take_a_small_share_of_fast_steps(users, least, most):
    serving, searches = Serving(blocks=512), []
    source = Oracle({}, lambda token, at: searches.append(at))
    speculate(serving.engine, source, costs=StepCosts(weights_s=0.006, row_s=0))
    serving.serve(*(serving.ask([user]) for user in range(users)))
    assert least <= len(searches) / users <= most


class Guesser:
    """Is sure of every guess, and right only from some position on."""

    def __init__(self, answers, right_from):
        self.answers, self.right_from = answers, right_from

    def propose(self, drafts, budget):
        for draft in drafts:
            request = draft.sequence.request
            at = draft.stop - len(request.prompt)
            token = self.answers[request.id][at] + (at < self.right_from)
            draft.consider([Guess(token, Kind("lookup", 0.9))])

    def finish(self, sequence):
        pass


def test_a_source_that_fails_is_given_up_and_taken_back_when_it_recovers():
    serving = Serving()
    speculate(serving.engine, Guesser(serving.answers, right_from=100), costs=CPU_COSTS)
    plans = serving.serve(serving.ask(max_tokens=200))
    assert drafted(plans[:5])
    assert not drafted(plans[60:100])
    assert len(plans) < 150


def test_a_draft_never_preempts_and_never_delays_a_prompt():
    serving = Serving(blocks=6, max_step_tokens=16)
    speculate(serving.engine, Oracle(serving.answers, lambda token, _: token + 1))
    plans = serving.serve(*(serving.ask(distinct_tokens(9), max_tokens=15) for _ in range(2)))
    assert drafted(plans)
    assert serving.scheduler.preemptions == 0
    assert not drafted(plan for plan in plans if any(it.stop - it.start > 1 for it in plan))


def test_steps_overlap_again_once_nothing_is_drafted():
    serving = Serving(overlaps=True)
    source = Oracle(serving.answers, lambda token, at: token if at < 30 else None)
    speculate(serving.engine, source)
    serving.scheduler.add(request := serving.ask())
    serving.step_until(lambda: len(serving.tokens(request)) >= 30)
    assert serving.runner.computed_tokens <= 20 + 31
    serving.step()
    while len(serving.tokens(request)) < 48:
        serving.step()
        assert serving.engine.in_flight
    serving.finish(request)


def with_a_twin(serving):
    """A draft model that is always right. Returns its runner."""
    kv, limits = serving.kv, serving.scheduler.limits
    twin = StandInRunner(kv.num_blocks, kv.block_size, limits.vocab_size, overlaps=False)
    speculate(serving.engine, ModelSource(kv, twin, limits, FREE_STEPS, 64))
    return twin


def test_a_draft_model_gets_cache_hits_and_catches_up_on_what_it_never_saw():
    serving, prompt = Serving(), distinct_tokens(200)
    twin = with_a_twin(serving)
    serving.serve(serving.ask(prompt, max_tokens=1))
    assert twin.computed_tokens == 0

    plans = serving.serve(serving.ask([*prompt, 1], max_tokens=20))
    assert accepted(plans) == drafted(plans) != []
    assert twin.computed_tokens > 200

    twin.computed_tokens = 0
    plans = serving.serve(serving.ask([*prompt, 2], max_tokens=20))
    assert accepted(plans) == drafted(plans) != []
    assert twin.computed_tokens <= 21


@pytest.mark.parametrize("failure", ["launch", "wait", "row"])
def test_a_failure_of_the_draft_model_fails_no_request(failure):
    serving = Serving()
    twin = with_a_twin(serving)
    twin.next_failure = failure
    plans = serving.serve(serving.ask())
    assert twin.doomed
    assert accepted(plans) == drafted(plans) != []


def test_drafts_are_counted_by_source_and_are_no_prefill_to_the_router():
    serving = Serving()
    speculate(serving.engine, Oracle(serving.answers, lambda token, at: token + (at % 5 == 0)))
    metrics, plans = EngineMetrics(serving.scheduler), serving.serve(serving.ask())
    for plan in plans:
        metrics.observe(plan, seconds=0)
    reading = reading_of(metrics.collect())
    assert reading.total("drafted_tokens_total", source="lookup") == len(drafted(plans))
    assert reading.total("accepted_tokens_total", source="lookup") == 50 - len(plans) > 30
    assert reading.total("sampled_tokens_total") == 50
    assert reading.total("step_batch_size_sum") == len(plans)
    assert sum(Work.of(plan).prefill_tokens for plan in plans) == 20
