"""Writes the dashboards beside this file: `python configs/grafana/make_dashboards.py`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders import dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model

FOLDER = Path(__file__).parent / "dashboards"
SOURCE = common.DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = timeseries.Panel | stat.Panel


def server(name: str, *matchers: str) -> str:
    """A series of the chosen server."""
    selector = ", ".join(['instance="$instance"', *matchers])
    return f"warmkv_{name}{{{selector}}}"


def fleet(name: str, *matchers: str) -> str:
    """A series of its chosen models."""
    return server(name, 'model=~"$model"', *matchers)


def replicas(name: str, *matchers: str) -> str:
    """A series of their chosen replicas."""
    return fleet(name, 'replica=~"$replica"', *matchers)


def total(series: str, by: str = "") -> str:
    return f"sum by ({by}) ({series})" if by else f"sum({series})"


def rate(series: str, by: str = "") -> str:
    return total(f"rate({series}[$__rate_interval])", by)


def quantiles(buckets: str) -> dict[str, str]:
    return {f"p{it}": f"histogram_quantile(0.{it}, {rate(buckets, 'le')})" for it in (50, 90, 99)}


def mean(histogram: str) -> dict[str, str]:
    sums, counts = (rate(replicas(f"{histogram}_{it}"), "replica") for it in ("sum", "count"))
    return {"{{replica}}": f"{sums} / {counts}"}


def graph(
    title: str, description: str, unit: str, queries: Mapping[str, str], *, stacked: bool = False
) -> timeseries.Panel:
    """`queries` are by legend."""
    panel = timeseries.Panel().title(title).description(description).unit(unit).datasource(SOURCE)
    panel.span(8).height(8).min(0)
    panel.legend(options.VizLegendOptions().show_legend(True))
    panel.tooltip(options.VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI))
    if stacked:
        panel.stacking(options.StackingConfig().mode(common.StackingMode.NORMAL)).fill_opacity(40)
    for letter, (legend, query) in zip("ABCD", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend))
    return panel


def figure(
    title: str, description: str, unit: str, query: str, *, red_from: float | None = None
) -> stat.Panel:
    steps = [model.Threshold(color="green")]
    if red_from is not None:
        steps.append(model.Threshold(value=red_from, color="red"))
    panel = stat.Panel().title(title).description(description).unit(unit).datasource(SOURCE)
    panel.span(4).height(4)
    panel.thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
    panel.reduce_options(options.ReduceDataOptions().calcs(["lastNotNull"]))
    return panel.with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())


HIT_RATE = f"{rate(fleet('prompt_tokens_cached_total'))} / {rate(fleet('prompt_tokens_total'))}"
RESPONSES = "http_responses_total"

# fmt: off
OVERVIEW: dict[str, list[Panel]] = {
    "Is it healthy?": [
        figure("Replicas", "Engine replicas that take traffic.", "none",
               total(fleet("replicas", 'state="running"'))),
        figure("Silent processes", "Replicas and ingresses that missed the last scrape.", "none",
               f"sum(1 - ({fleet('replica_up')} or {server('ingress_up')}))", red_from=1),
        figure("Refused or failed", "Responses with status 429, 500 or 503.", "percentunit",
               rate(fleet(RESPONSES, 'status=~"429|5.."')) + " / " + rate(fleet(RESPONSES)),
               red_from=0.01),
        figure("Failed audits", "Replicas that found their KV pool broken, in the shown time.",
               "none", f"round(sum(increase({server('failed_audits_total')}[$__range])))",
               red_from=1),
        figure("Cache hit rate", "Prompt tokens that came from the cache.", "percentunit",
               HIT_RATE),
        figure("Output", "Tokens that the replicas produce each second.", "cps",
               rate(replicas("sampled_tokens_total"))),
    ],
    "Which model?": [
        graph("Starts as configured", "At 0, `warmkv status` names the cause.", "none",
              {"{{model}}": "1 - " + total(fleet("model_failed"), "model")}),
        graph("Replicas by model", "Those that take traffic. A model may sleep with none.", "none",
              {"{{model}}": total(fleet("replicas", 'state="running"'), "model")}, stacked=True),
        graph("Answers by model", "Responses with status 200, its adapters' included.", "reqps",
              {"{{model}}": rate(fleet(RESPONSES, 'status="200"', 'model!=""'), "model")},
              stacked=True),
        graph("Output by model", "Tokens that its replicas produce.", "cps",
              {"{{model}}": rate(replicas("sampled_tokens_total"), "model")}, stacked=True),
        graph("First token by model", "The 90th percentile.", "s", {
            "{{model}}": "histogram_quantile(0.9, " + rate(
                fleet("time_to_first_token_seconds_bucket", 'model!=""'), "model, le") + ")",
        }),
        graph("Hit rate by model", "Prompt tokens that came from the cache.", "percentunit", {
            "{{model}}": rate(fleet("prompt_tokens_cached_total", 'model!=""'), "model") + " / "
                         + rate(fleet("prompt_tokens_total"), "model"),
        }),
    ],
    "How fast?": [
        graph("Time to first token", "From a request's arrival, counted when it ends.", "s",
              quantiles(fleet("time_to_first_token_seconds_bucket"))),
        graph("Time between tokens", "As the ingress receives them, pauses included.", "s",
              quantiles(fleet("inter_token_latency_seconds_bucket"))),
        graph("Whole request", "From arrival to the end of a complete answer.", "s",
              quantiles(fleet("e2e_request_latency_seconds_bucket"))),
        graph("Queue time", "From reaching a replica to the first step there.", "s",
              quantiles(replicas("request_queue_time_seconds_bucket"))),
        graph("Step time", "The mean. Long prompts and large batches lengthen it.", "s",
              mean("step_time_seconds")),
        graph("Batch size", "The mean number of requests in a step.", "none",
              mean("step_batch_size")),
    ],
    "Does speculation pay?": [
        graph("Drafted tokens", "Guessed tokens that were verified, by source.", "cps",
              {"{{source}}": rate(replicas("drafted_tokens_total"), "source")}, stacked=True),
        graph("Accepted tokens", "Tokens that needed no step of their own.", "cps",
              {"{{source}}": rate(replicas("accepted_tokens_total"), "source")}, stacked=True),
        graph("Acceptance", "The share of drafted tokens that were right.", "percentunit", {
            "{{source}}": rate(replicas("accepted_tokens_total"), "source") + " / "
                          + rate(replicas("drafted_tokens_total"), "source"),
        }),
    ],
    "How busy?": [
        graph("Responses", "By HTTP status. 429 and 503 are refusals; at 499 the client left.",
              "reqps", {"{{status}}": rate(fleet(RESPONSES), "status") + " > 0"}, stacked=True),
        graph("Finish reasons", "Ended choices.", "reqps", {
            "{{finished_reason}}": rate(fleet("request_success_total"), "finished_reason") + " > 0",
        }, stacked=True),
        graph("Requests", "Unanswered ones lack a first token, and may still lack a replica.",
              "none", {
            "running": total(replicas("num_requests_running")),
            "waiting": total(replicas("num_requests_waiting")),
            "unanswered": total(fleet("num_requests_unanswered")),
        }),
        graph("Tokens in usage", "What clients were told, counted when a request ends.", "cps", {
            "prompt": rate(fleet("prompt_tokens_total")),
            "cached": rate(fleet("prompt_tokens_cached_total")),
            "generated": rate(fleet("generation_tokens_total")),
        }),
        graph("Tokens computed", "Prompt and output tokens that went through the model.", "cps",
              {"{{replica}}": rate(replicas("computed_tokens_total"), "replica")}, stacked=True),
        graph("Preemptions", "Requests that gave up their blocks, for room or for fairness.", "cps",
              {"{{replica}}": rate(replicas("num_preemptions_total"), "replica")}, stacked=True),
    ],
}

CACHE_AND_FLEET: dict[str, list[Panel]] = {
    "Cache": [
        graph("Hit rate", "Prompt tokens that came from the cache.", "percentunit", {
            "fleet": HIT_RATE,
            "{{replica}}": rate(replicas("prefix_cache_hits_total"), "replica") + " / "
                           + rate(replicas("prefix_cache_queries_total"), "replica"),
        }),
        graph("Why tokens were missed",
              "never_seen: nothing would help. evicted: more cache would. "
              "other_replica: the prefix was there, but that replica was too busy.", "cps",
              {"{{cause}}": rate(fleet("prefix_cache_missed_tokens_total"), "cause")},
              stacked=True),
        graph("KV blocks", "Cached blocks are no load: a full pool is the normal state.", "short",
              {"{{state}}": total(replicas("kv_blocks"), "state")}, stacked=True),
        graph("Pool in use", "The share that running requests hold.", "percentunit", {
            "{{replica}}": total(replicas("kv_blocks", 'state="in_use"'), "replica") + " / "
                           + total(replicas("kv_blocks"), "replica"),
        }),
        graph("Evictions", "Cached blocks given up for room.", "cps",
              {"{{replica}}": rate(replicas("kv_evicted_blocks_total"), "replica")}, stacked=True),
        graph("Blocks moved", "A warm start shows as sent, a hand-off as received, a pull as both.",
              "cps", {"{{direction}}": rate(replicas("kv_moved_blocks_total"), "direction")}),
    ],
    "Store": [
        graph("Hits by tier", "Prompt tokens found in a replica's pool, and loaded from its store.",
              "cps", {"{{tier}}": rate(replicas("prefix_cache_tier_hits_total"), "tier")},
              stacked=True),
        graph("Store size", "Replicas that share a folder show the same size.", "percentunit", {
            "{{replica}}": total(replicas("kv_store_bytes"), "replica") + " / "
                           + total(replicas("kv_store_quota_bytes"), "replica"),
        }),
        graph("Store traffic", "Blocks that are skipped for the budget call for a larger one.",
              "cps", {
            "{{direction}}": rate(replicas("kv_store_blocks_total"), "direction"),
            "skipped: {{cause}}": rate(replicas("kv_store_skipped_blocks_total"), "cause"),
        }),
        graph("Store read rate", "A replica loads only while this beats computing.", "Bps", {
            "{{replica}}": total(replicas("kv_store_read_bytes_per_second"), "replica"),
        }),
        graph("Store faults", "They cost only recomputation. The log has the first one's cause.",
              "cps", {"{{kind}}": rate(replicas("kv_store_errors_total"), "kind")}),
    ],
    "Routing": [
        graph("Decisions", "Where requests went, relative to the replica with their prefix.",
              "reqps", {"{{decision}}": rate(fleet("router_decisions_total"), "decision")},
              stacked=True),
        graph("Predicted and real hits", "A gap means that reports lag, or that pulls fail.",
              "cps", {
            "predicted": rate(fleet("router_predicted_hit_tokens_total")),
            "real": rate(fleet("router_real_hit_tokens_total")),
        }),
        graph("Resumed streams", "Requests that lost their replica and went on elsewhere.", "cps",
              {"resumed": rate(fleet("resumed_streams_total"))}),
    ],
    "Scaling": [
        graph("Replicas", "By state, beside the autoscaler's target and limit.", "none", {
            "{{state}}": total(fleet("replicas"), "state"),
            "wanted": total(fleet("replicas_wanted")),
            "most": total(fleet("replicas_max")),
        }),
        graph("Pressure", "The scaling signal. The fleet grows when the mean stays above 100%.",
              "percentunit", {"{{replica}}": total(replicas("replica_pressure"), "replica")}),
        graph("Balance", "Running and waiting requests in each replica.", "none", {
            "{{replica}}": total(
                replicas("num_requests_running") + " + " + replicas("num_requests_waiting"),
                "replica",
            ),
        }),
    ],
}
# fmt: on


def variable(name: str, label: str, series: str) -> dashboard.QueryVariable:
    chooser = dashboard.QueryVariable(name).label(label).datasource(SOURCE)
    chooser.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
    return chooser.query(f"label_values({series}, {name})")


def render(title: str, rows: Mapping[str, Sequence[Panel]]) -> str:
    board = dashboard.Dashboard(f"WarmKV: {title}").uid(f"warmkv-{_slug(title)}").tags(["warmkv"])
    board.time("now-1h", "now").refresh("30s").tooltip(model.DashboardCursorSync.CROSSHAIR)
    board.with_variable(
        dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    )
    board.with_variable(variable("instance", "Server", "warmkv_model_info"))
    for name, series in {"model": server("model_info"), "replica": fleet("replica_up")}.items():
        board.with_variable(
            variable(name, name.title(), series)
            .multi(True)
            .include_all(True)
            .all_value(".*")
            .current(model.VariableOption(text="All", value="$__all"))
        )
    for heading, panels in rows.items():
        board.with_row(dashboard.Row(heading))
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    for number, item in enumerate(built.panels or [], start=1):
        item.id_val = number
    return JSONEncoder(sort_keys=True, indent=2).encode(built) + "\n"


def render_all() -> dict[str, str]:
    """By file name."""
    boards = {"overview": OVERVIEW, "cache and fleet": CACHE_AND_FLEET}
    return {f"{_slug(title)}.json": render(title, rows) for title, rows in boards.items()}


def _slug(title: str) -> str:
    return title.replace(" ", "-")


if __name__ == "__main__":
    for file_name, text in render_all().items():
        (FOLDER / file_name).write_text(text)
