"""A real Prometheus watches two ingresses and two replicas through load and failures."""

import os
import re
import signal
from collections import Counter
from urllib.request import urlopen

import pytest

from tests.support import fleet
from tests.support.cluster import ROOT, wait_until
from tests.support.monitoring import (
    alert_rules,
    dashboards,
    needs_prometheus,
    panels,
    promtool,
    run_prometheus,
    scrape,
)
from tests.support.streams import Stream, new_prompt
from warmkv.cli.main import main
from warmkv.engine.kv.token_chain import TokenChain

pytestmark = [pytest.mark.cluster, needs_prometheus]

QUEUE = 12


def reports_show_no_load_and_no_store():
    return all(
        report.load.sequences == 0 and not any(report.stored.summary.words)
        for ingress in fleet.running("Ingress").values()
        for report in ingress.get("fleet.placer._reports").values()
    )


class Story:
    """Provokes all that the dashboards show, and adds up what the clients are told."""

    def __init__(self, server, prometheus, store):
        self.server, self.prometheus, self.store = server, prometheus, store
        self.told = Counter()

    def start(self, prompt, max_tokens=2, **fields):
        return Stream(self.server, prompt=prompt, max_tokens=max_tokens, **fields)

    def finish(self, *streams):
        for stream in streams:
            usage = stream.finish()[2]
            self.told["request_success_total"] += 1
            self.told["prompt_tokens_total"] += usage["prompt_tokens"]
            self.told["generation_tokens_total"] += usage["completion_tokens"]
            cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
            self.told["prompt_tokens_cached_total"] += cached_tokens

    def pace(self, step_s):
        for replica in fleet.running().values():
            replica.set("step_s", step_s)

    def wait_for_a_scrape(self):
        count = self.told["request_success_total"]
        self.prometheus.wait_for(f"sum(warmkv_request_success_total) == {count}")

    def scrape_with(self, name, total, **labels):
        """A page lacks any process that was slow to answer."""

        def attempt():
            page = scrape(self.server)
            return page if page.total(name, **labels) == total else None

        return wait_until(attempt, f"a page has {name} {total}")

    def overflow_the_slots_and_the_pools(self):
        early, stored = new_prompt(257), new_prompt(257)
        self.finish(self.start(early))
        self.finish(self.start(stored))
        self.pace(0.5)
        streams = [self.start(new_prompt(480), max_tokens=100) for _ in range(QUEUE)]
        self.prometheus.wait_for("min(warmkv_num_requests_waiting) > 0")
        self.prometheus.wait_for("min(warmkv_replica_pressure) > 1")
        # Every slot is taken, so these overflow the queue of at least one ingress.
        crowd = [self.start(new_prompt(10)) for _ in range(2 * QUEUE + 1)]
        self.prometheus.wait_for('warmkv_http_responses_total{status="429"} > 0')
        self.pace(0.002)
        self.finish(*streams, *(stream for stream in crowd if stream.response.status != 429))
        self.finish(self.start(stored))
        self.prometheus.wait_for('warmkv_prefix_cache_tier_hits_total{tier="store"} > 0')
        (folder,) = self.store.iterdir()
        folder.rename(self.store / "lost")
        wait_until(reports_show_no_load_and_no_store, "the routers' reports are up to date")
        self.finish(self.start(early))
        self.finish(*(self.start(early) for _ in range(4)))
        self.finish(self.start(new_prompt(10), max_tokens=50, logit_bias={9: 100}))  # so, drafts

    def occupy(self, replica):
        """Start slow streams until one runs on `replica`."""
        self.pace(0.5)
        streams = []
        while not streams or streams[-1].replica != replica.name:
            streams.append(self.start(new_prompt(10), max_tokens=100))
        return streams

    def fail_an_audit(self, replica):
        streams = self.occupy(replica)
        replica.on_engine(fleet.leak_a_block)
        wait_until(lambda: replica.address not in fleet.state().running, "it is removed")
        self.pace(0.002)
        self.finish(*streams)
        # Its replacement takes blocks from the other.
        self.prometheus.wait_for('warmkv_kv_moved_blocks_total{direction="received"} > 0')

    def freeze_and_kill(self, replica):
        streams, pid = self.occupy(replica), replica.place()["pid"]
        replica.freeze()
        self.stuck = replica.name
        self.with_a_stuck_loop = self.scrape_with("replica_up", 1, replica=replica.name)
        os.kill(pid, signal.SIGSTOP)
        try:
            self.prometheus.wait_for(
                f'ALERTS{{alertname="WarmKVScrapeFailed", replica="{replica.name}"}}'
            )
        finally:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: replica.address not in fleet.state().running, "it is removed")
        self.pace(0.002)
        self.finish(*streams)


@pytest.fixture(scope="module")
def story(deployer, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    server = deployer.deploy(
        kv_store_dir=str(store),
        kv_store_gb_per_day=0.004,  # for the first prompts only
        device="cpu",
        min_replicas=2,
        max_replicas=2,
        ingress_replicas=2,
        kv_cache_tokens=2048,
        max_num_seqs=4,
        max_queued_requests=QUEUE,
        queue_timeout_s=240,
    )
    wait_until(lambda: len(fleet.state("Ingress").replicas) == 2, "older ingresses have left")
    target = server.url.removeprefix("http://")
    with run_prometheus(target, tmp_path_factory.mktemp("prometheus")) as prometheus:
        prometheus.wait_for("sum(warmkv_replica_up) == 2 and sum(warmkv_ingress_up) == 2")
        story = Story(server, prometheus, store)
        story.overflow_the_slots_and_the_pools()
        first, second = fleet.running().values()
        story.fail_an_audit(first)
        story.freeze_and_kill(second)
        wait_until(lambda: len(fleet.running()) == 2, "both have been replaced")
        story.wait_for_a_scrape()
        yield story


def fill_in(query, story):
    variables = {"$__rate_interval": "10m", "$__range": "10m", "$model": "tiny", "$replica": ".*"}
    for name, value in (variables | {"$instance": story.server.url.split("//")[1]}).items():
        query = query.replace(name, value)
    return query


def test_every_panel_shows_what_was_provoked(story):
    blank = [
        (panel["title"], target["expr"])
        for panel in panels()
        for target in panel["targets"]
        if not any(value > 0 for value in story.prometheus.ever(fill_in(target["expr"], story)))
    ]
    assert not blank


def test_the_dashboards_variables_have_choices(story):
    for board in dashboards():
        _, *choosers = board["templating"]["list"]
        for chooser in choosers:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", chooser["query"]).groups()
            assert story.prometheus.get(
                f"label/{label}/values", **{"match[]": fill_in(series, story)}
            )


def test_totals_equal_what_clients_were_told_though_every_replica_was_lost(story):
    assert story.told["prompt_tokens_cached_total"]
    for name, told in story.told.items():
        story.prometheus.wait_for(f"sum(warmkv_{name}) == {told}")
    story.prometheus.wait_for("count(warmkv_generation_tokens_total > 0) == 2")


def test_no_counter_ever_fell_whichever_ingress_answered(story):
    names = story.prometheus.get("label/__name__/values")
    counters = [it for it in names if re.fullmatch("warmkv_.*_(total|count|sum)", it)]
    assert len(counters) > 20
    assert not [it for it in counters if any(story.prometheus.now(f"resets({it}[1h])"))]


def test_a_prefix_that_was_pushed_out_is_missed_as_evicted(story):
    page = story.scrape_with("ingress_up", 2)
    # A summary's false positive may book one block as another replica's.
    assert page.total("prefix_cache_missed_tokens_total", cause="evicted") >= 256 - 16


def test_each_ingress_knows_the_prefixes_that_the_other_has_served(story):
    prompt = new_prompt(64)
    story.finish(story.start(prompt))
    hashes, ingresses = TokenChain(prompt, 16).hashes, fleet.running("Ingress").values()
    wait_until(lambda: [it.known_blocks(hashes) for it in ingresses] == [4, 4], "both know it")


def test_a_replica_with_a_stuck_step_loop_still_shows_its_requests(story):
    assert story.with_a_stuck_loop.total("num_requests_running", replica=story.stuck) >= 1


def test_one_failed_audit_counts_once_and_fires_its_alert(story):
    assert max(story.prometheus.ever("sum(warmkv_failed_audits_total)")) == 1
    story.prometheus.wait_for('ALERTS{alertname="WarmKVAuditFailed", alertstate="firing"}')
    assert story.prometheus.ever('ALERTS{alertname="WarmKVRefusingRequests"}')


def test_promtool_accepts_the_page_and_the_manual_and_alerts_match_it(story):
    with urlopen(f"{story.server.url}/metrics", timeout=60) as response:
        page = response.read().decode()
    promtool("check", "metrics", stdin=page)
    manual = (ROOT / "docs/monitoring.md").read_text()
    listed = re.findall(r"^\| `warmkv_(\w+)", manual, re.MULTILINE)
    listed = [it for it in listed if "snapshot" not in it]  # only a hybrid model has those
    assert sorted(listed) == sorted(re.findall(r"# TYPE warmkv_(\w+)", page))
    alerted = re.findall(r"warmkv_\w+", " ".join(rule["expr"] for rule in alert_rules()))
    assert set(alerted) <= set(re.findall(r"^warmkv_\w+", page, re.MULTILINE))


def test_status_shows_each_replica(story, capsys):
    running = fleet.running()
    assert running

    def shows_all():  # a replica that answers late is shown without its device
        assert main(["status", f"{story.server.url}/v1"]) == 0
        shown = capsys.readouterr().out
        return all(re.search(rf"{name} +cpu", shown) for name in running)

    wait_until(shows_all, "the status has every replica")
