import random

import pytest

from tests.support.replicas import CPU_RATES
from warmkv.engine.scheduler.rates import RateEstimator, Rates, Work


def observe_steps(estimator, rates, count, *, prefill_share=0.3, noise=0.0):
    draw = random.Random(count)
    for _ in range(count):
        tokens = draw.randrange(2, 1024) if draw.random() < prefill_share else 0
        decodes = draw.randrange(1, 32)
        context = decodes * draw.randrange(100, 8000)
        work = Work(1, tokens, tokens * draw.randrange(tokens, 16_000), decodes, context)
        estimator.observe(work, rates.seconds(work) * draw.uniform(1 - noise, 1 + noise))
        estimator.rates()


def assert_predicts(estimator, rates, tolerance):
    fitted = estimator.rates()
    assert min(fitted) >= 0
    for start, stop in (0, 500), (8000, 16_000):
        assert fitted.prefill_s(start, stop) == pytest.approx(
            rates.prefill_s(start, stop), tolerance
        )
    assert fitted.decode_s(4000) == pytest.approx(rates.decode_s(4000), tolerance)


@pytest.mark.parametrize("rates", [CPU_RATES, Rates()], ids=["cpu", "gpu"])
def test_rates_are_learnt_from_noisy_mixed_steps_despite_a_stall(rates):
    estimator = RateEstimator()
    observe_steps(estimator, rates, 400, noise=0.15)
    estimator.observe(Work(1, 100, 5000, 0, 0), 600.0)
    observe_steps(estimator, rates, 100, noise=0.15)
    assert_predicts(estimator, rates, 0.15)


def test_a_long_run_of_decoding_does_not_erase_the_prefill_rate():
    estimator = RateEstimator()
    observe_steps(estimator, CPU_RATES, 60)
    observe_steps(estimator, CPU_RATES, 2000, prefill_share=0)
    assert_predicts(estimator, CPU_RATES, 0.1)


def test_rates_follow_a_replica_that_slows_down():
    estimator, slower = RateEstimator(), Rates(*(3 * rate for rate in CPU_RATES))
    observe_steps(estimator, CPU_RATES, 500)
    observe_steps(estimator, slower, 600)
    assert_predicts(estimator, slower, 0.1)


def test_one_short_request_gives_a_usable_rate_for_a_long_prompt():
    estimator = RateEstimator()
    assert estimator.rates() is None
    for work in Work(1, 40, 800, 0, 0), *(Work(1, 0, 0, 1, 40 + at) for at in range(8)):
        estimator.observe(work, CPU_RATES.seconds(work))
    assert estimator.rates().prefill_s(0, 4000) == pytest.approx(CPU_RATES.prefill_s(0, 4000), 0.3)
