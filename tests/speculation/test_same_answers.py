"""With real kernels and the real sampler, an answer is the same with any drafts and with none."""

import shutil
from dataclasses import replace

import pytest
import torch

from tests.support.api import WEATHER
from tests.support.chat_model import END, save_chat_model
from tests.support.drafts import FREE_STEPS, Oracle, accepted, drafted, speculate
from tests.support.engines import Driver, assert_clean, build_engine, make_request
from tests.support.models import SMOL, edit_tensors
from tests.support.replies import reply_grammar
from warmkv.engine.errors import StartupError
from warmkv.engine.frontend.reply_formats import HERMES
from warmkv.engine.frontend.reply_grammar import Calls
from warmkv.engine.frontend.tokenizer import Tokenizer
from warmkv.engine.models.config import read_spec
from warmkv.engine.settings import EngineSettings
from warmkv.engine.speculation import startup
from warmkv.engine.speculation.budget import StepCosts
from warmkv.engine.speculation.grammar import GrammarSource

PROMPT = [1, 270, 280, 290, 300]
SAMPLED = {"temperature": 1.3, "seed": 5}
PARAMS = {
    "greedy": {},
    "filtered": SAMPLED | {"top_k": 40, "top_p": 0.9, "min_p": 0.01},
    "another choice": SAMPLED | {"choice": 1},
    "repetition": {"repetition_penalty": 1.5, "logit_bias": {9: 7, 10: 7}},
    "presence": {"presence_penalty": 1, "frequency_penalty": 0.5, "logit_bias": {9: 7, 10: 7}},
    "stop": SAMPLED | {"stop_token_ids": [9], "logit_bias": {9: 50}, "min_tokens": 11},
    "scored": {"prompt_logprobs": 2},
}
SPOILERS = {
    "right": lambda token, at: token,
    "some wrong": lambda token, at: token ^ (at % 4 == 3),
    "end tokens": lambda token, at: END if at % 7 == 6 else token,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat_model"))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(read_spec(EngineSettings(model=str(folder))))


@pytest.fixture(scope="module", params=["auto", "float32"])
def engine(folder, request):
    return build_engine(folder, compute_dtype=request.param, block_size=4, kv_cache_tokens=128)


def serve(engine, requests, constraint=lambda: None):
    """Returns each request's updates, but for their cache hits, and the plans."""
    driver, plans = Driver(engine), []
    for request in requests:
        engine.scheduler.add(request, constraint())
    while engine.has_work:
        plans.append(driver.step().plan)
    assert_clean(engine)
    return [[replace(it, cached_tokens=0) for it in driver.updates[r.id]] for r in requests], plans


def without_drafts(engine, requests, *constraint):
    updates, _ = serve(speculate(engine), requests, *constraint)
    tokens = {it[0].request_id: [update.token for update in it] for it in updates}
    return updates, tokens


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_under_every_sampling_rule_alone_and_through_preemption(engine, spoiler):
    requests = [make_request(PROMPT, max_tokens=40, logprobs=3, **it) for it in PARAMS.values()]
    expected, tokens = without_drafts(engine, requests)
    assert {it[-1].finish_reason for it in expected} == {"stop", "length"}
    speculate(engine, Oracle(tokens, SPOILERS[spoiler]))
    for request, updates in zip(requests, expected, strict=True):
        found, plans = serve(engine, [request])
        assert found == [updates]
        assert len(accepted(plans)) > len(updates) / 2
    preemptions = engine.scheduler.preemptions
    assert serve(engine, requests)[0] == expected
    assert engine.scheduler.preemptions > preemptions


@pytest.mark.parametrize("spoiler", [None, *SPOILERS])
def test_under_a_grammar(engine, tokenizer, spoiler):
    calls = Calls(HERMES, {"weather": WEATHER["function"]["parameters"]}, False)
    grammar = reply_grammar(tokenizer, None, calls)
    asked = {"max_tokens": 100, "temperature": 2, "logprobs": 1}
    requests = [make_request(PROMPT, seed=it, ignore_eos=it > 1, **asked) for it in range(3)]
    expected, tokens = without_drafts(engine, requests, lambda: tokenizer.grammars(grammar))
    assert expected[0][-1].finish_reason == "stop"
    speculate(engine, Oracle(tokens, SPOILERS[spoiler]) if spoiler else GrammarSource())
    found, plans = serve(engine, requests, lambda: tokenizer.grammars(grammar))
    assert found == expected
    assert len(accepted(plans)) > 30
    assert spoiler or accepted(plans) == drafted(plans)


class FailsAfter:
    def __init__(self, token):
        self.token = token

    def allowed_tokens(self, output, draft):
        if self.token in (*output, *draft):
            raise ValueError("The grammar gave up.")
        return b"\xff" * 64


@pytest.mark.parametrize("compute_dtype", ["auto", "float32"])
def test_a_rejected_tokens_nan_and_grammar_error_affect_nothing(folder, tmp_path, compute_dtype):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    poison = 8
    edit_tensors(tmp_path, lambda it: it["model.embed_tokens.weight"][poison].fill_(torch.inf))
    engine = build_engine(tmp_path, compute_dtype=compute_dtype)
    assert serve(engine, [make_request([poison])])[0][0][-1].finish_reason == "error"

    requests = [make_request(PROMPT, max_tokens=40, logprobs=1, logit_bias={poison: -100})]
    expected, tokens = without_drafts(engine, requests)
    speculate(engine, Oracle(tokens, lambda token, at: poison if at % 3 == 2 else token))
    for constraint in (None, FailsAfter(poison)):
        found, plans = serve(engine, requests, lambda constraint=constraint: constraint)
        assert found == expected
        assert sum(chunk.draft[-1] == poison for chunk in drafted(plans)) > 10


def test_a_draft_model_draws_with_the_targets_random_numbers(folder, monkeypatch):
    """So a copy of the target is always right, at any temperature."""
    costs = iter([FREE_STEPS, StepCosts(1, 0)])
    monkeypatch.setattr(startup, "measure", lambda runner: next(costs))
    engine = build_engine(folder, draft_model=str(folder))
    engine.scheduler.speculator._sources[:-1] = []
    requests = [make_request(PROMPT, max_tokens=30, logprobs=1, **it) for it in PARAMS.values()]
    found, plans = serve(engine, requests)
    assert accepted(plans) == drafted(plans)
    assert len({chunk.sequence for chunk in accepted(plans)}) == len(requests)
    assert found == without_drafts(engine, requests)[0]


@pytest.mark.parametrize(
    ("draft_model", "message"),
    [(SMOL, "has another vocabulary"), ("./no/such/folder", "Setting 'draft_model'")],
)
def test_an_unfit_draft_model_stops_the_start(folder, draft_model, message):
    with pytest.raises(StartupError, match=message):
        build_engine(folder, draft_model=draft_model)


def test_speculation_is_on_unless_it_is_switched_off(folder):
    assert build_engine(folder).scheduler.speculator
    assert not build_engine(folder, enable_speculation=False).scheduler.speculator
