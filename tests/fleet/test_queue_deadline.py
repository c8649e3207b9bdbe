"""Which waiting requests a replica may refuse when their deadline has passed."""

from dataclasses import replace

from tests.support.engines import make_request
from warmkv.deployments.replica.deployment import has_not_begun
from warmkv.engine.kv.block_pool import BlockPool
from warmkv.engine.scheduler.request import TokenLimits
from warmkv.engine.scheduler.scheduler import Scheduler


def test_only_a_request_with_no_part_of_its_answer_under_way_is_refused():
    scheduler = Scheduler(BlockPool(8, 4), TokenLimits(9, 32), max_sequences=1, max_step_tokens=8)
    running, sibling, stranger, resumed = requests = [
        replace(make_request([1, 2], output=output), response=response)
        for response, output in [("a", ()), ("a", ()), ("b", ()), ("c", [3])]
    ]
    for request in requests:
        scheduler.add(request)
    scheduler.schedule()
    assert [request for request in requests if has_not_begun(scheduler, request)] == [stranger]
    scheduler.abort(running.id)
    assert has_not_begun(scheduler, sibling)
    assert not has_not_begun(scheduler, resumed)
