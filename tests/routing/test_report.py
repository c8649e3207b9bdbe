import pickle
import subprocess
import sys

import pytest

from tests.support.engines import make_request
from tests.support.replicas import BLOCK, ReportingReplica
from tests.support.stand_in import distinct_tokens
from warmkv.deployments.routing.report import MAX_ACKNOWLEDGED, Load
from warmkv.deployments.routing.scaling import Signals
from warmkv.engine.kv.token_chain import TokenChain
from warmkv.engine.scheduler.rates import Rates


def reported_tokens(replica, prompt):
    return replica.reporter.report().summary.match(TokenChain(prompt, BLOCK).hashes) * BLOCK


def test_a_report_shows_evictions():
    replica, old = ReportingReplica(blocks=20), distinct_tokens(160)
    replica.serve(old)
    assert reported_tokens(replica, old) == 160
    replica.serve(distinct_tokens(256))
    assert reported_tokens(replica, old) == 64


@pytest.mark.parametrize(("caching", "tokens"), [(True, 640), (False, 0)])
def test_a_report_shows_prompts_that_are_still_to_be_computed(caching, tokens):
    replica = ReportingReplica(max_sequences=1, caching=caching)
    running, waiting = distinct_tokens(640), distinct_tokens(640)
    replica.add(make_request(running))
    replica.add(make_request(waiting))
    replica.step()
    assert reported_tokens(replica, running) == reported_tokens(replica, waiting) == tokens


def test_a_prefix_that_waiting_requests_share_counts_as_work_once():
    replica, prefix = ReportingReplica(), distinct_tokens(640)
    for _ in range(5):
        replica.add(make_request(prefix + distinct_tokens(20)))
    load = replica.reporter.report().load
    assert load.prefill_s == pytest.approx(
        Rates().prefill_s(0, 660) + 4 * Rates().prefill_s(640, 660)
    )
    assert (load.sequences, load.kv_tokens) == (5, 640 + 5 * 20)


def test_after_cancellations_a_full_cache_is_no_load():
    replica = ReportingReplica(blocks=32, max_sequences=2)
    replica.serve(distinct_tokens(500))
    requests = [make_request(distinct_tokens(200)) for _ in range(6)]
    for request in requests:
        replica.add(request)
    replica.step()
    assert all(replica.reporter.signals(now=100))

    for request in requests:
        replica.engine.scheduler.abort(request.id)

    assert replica.kv.stats().cached > 16
    assert replica.reporter.report().load == Load()
    assert replica.reporter.signals(now=101) == Signals()


def test_a_step_longer_than_the_signal_period_is_counted_in_full():
    replica = ReportingReplica()
    replica.serve(distinct_tokens(250))  # a little over 1 s
    shares = [replica.reporter.signals(now).prefill_share for now in (0.5, 1, 1.5, 2)]
    assert shares == pytest.approx([1, 1, 0.075, 0])


def test_an_idle_replicas_reports_are_equal_and_bounded_after_pickling():
    replica = ReportingReplica(blocks=8)
    for _ in range(2 * MAX_ACKNOWLEDGED):
        replica.serve(distinct_tokens(20))
    sent = pickle.dumps(replica.reporter.report())
    assert pickle.loads(sent) == replica.reporter.report()
    assert len(sent) < 4096


def test_the_rules_and_the_simulator_import_neither_ray_nor_torch():
    code = "import sys, warmkv.cli.simulate; print(sorted({'ray', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
