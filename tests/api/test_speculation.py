"""Through HTTP, a prediction changes nothing but the number of steps."""

import pytest

from tests.support.drafts import speculate
from warmkv.engine.speculation.lookup import LookupSource

LETTERS = {str(token): 100 for token in range(265, 291)}  # no two of which merge, but for "ab"
ASKED = {"seed": 3, "max_tokens": 60, "logit_bias": LETTERS, "logprobs": True, "top_logprobs": 2}


@pytest.fixture
def steps(tiny, monkeypatch):
    """Gets each plan. Lookup is the one source, at costs that no clock has measured."""
    engine, plans = tiny.fleet.engine.loop.call(lambda engine: engine).result(), []
    launch = engine.runner.launch
    monkeypatch.setattr(engine.runner, "launch", lambda plan: plans.append(plan) or launch(plan))
    monkeypatch.setattr(engine.scheduler, "speculator", None)
    return engine, plans


@pytest.mark.parametrize("as_parts", [False, True])
def test_a_prediction_saves_steps_and_changes_no_text_logprob_or_usage(tiny, steps, as_parts):
    (engine, plans), text = steps, tiny.chat("Hi", **ASKED).choices[0].message.content
    content = [{"type": "text", "text": it} for it in (text[:9], text[9:])] if as_parts else text
    for fields in ({}, {"n": 2}, {"stop": text[30:34]}):
        engine.scheduler.speculator = None
        expected = tiny.chat("Hi", **ASKED, **fields)
        speculate(engine, LookupSource(keeps_history=False))
        plans.clear()
        found = tiny.chat(
            "Hi", prediction={"type": "content", "content": content}, **ASKED | fields
        )
        assert (found.choices, found.usage) == (expected.choices, expected.usage)
        assert sum(chunk.is_accepted for plan in plans for chunk in plan) > 20


def test_a_prediction_of_any_length_is_taken_and_a_malformed_one_ignored(tiny):
    body = {"prompt": "Hi", "max_tokens": 2}
    for content in ("", "many words " * 100_000):
        assert tiny.post("/v1/completions", body | {"prediction": {"content": content}})[0] == 200
    for malformed in ("text", {}, {"type": "other", "content": "a"}):
        assert tiny.post("/v1/completions", body | {"prediction": malformed})[0] == 200
