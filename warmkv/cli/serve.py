"""`warmkv serve`: the application of serve_config.yaml, on a Ray cluster of its own."""

import argparse
import asyncio
import contextlib
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path
from typing import Any

import psutil

from warmkv.cli import vllm_flags, vllm_spellings
from warmkv.cli.flags import add_setting_flags, given_settings
from warmkv.cli.serve_config import ServeConfig
from warmkv.deployments import haproxy
from warmkv.deployments.api.keys import ApiKeys
from warmkv.deployments.api.operators import OperatorKey
from warmkv.deployments.readiness import POLL_S, ready_line
from warmkv.deployments.settings import RAY_ENVIRONMENT, ServerSettings
from warmkv.engine.errors import StartupError
from warmkv.gc_pause import collector_paused

CONTROLLER_PATIENCE_S = 120.0  # loading a large model can stall the whole machine

PRIVATE_CLUSTER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps the node on 127.0.0.1
    "RAY_worker_niceness": "0",  # by default, any other busy process starves the replicas
    "RAY_SERVE_LOG_TO_STDERR": "0",  # Serve's own lines go only to its files
    "RAY_enable_worker_prestart": "0",  # Serve would use none of those workers
    # Without Ray's dashboard nobody reads these, and they take time from the kernels.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # or it lists the log folder ten times a second
    # One node has no others to tell of its resources.
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
}
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

respell = vllm_spellings.respell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, help="A Serve config, which other flags override.")
    parser.add_argument("--host", help="Where to listen. Default: 127.0.0.1.")
    parser.add_argument("--port", type=int, help="Default: 8000.")
    others = [it.name for it in fields(ServerSettings) if it.name != "served_model_name"]
    add_setting_flags(parser, ServerSettings, only=others)
    vllm_flags.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    config = ServeConfig.read(arguments.config) if arguments.config else ServeConfig()
    (app,), http = config.applications, config.http_options
    os.environ |= config.controller_options.runtime_env.env_vars | app.runtime_env.env_vars
    settings = parse_settings(arguments, app.args)
    host = http.host if arguments.host is None else arguments.host
    port = http.port if arguments.port is None else arguments.port
    OperatorKey(ApiKeys.load(settings))  # so that a bad file or key is reported at once
    address = _check_address(host, port)
    for name, value in (RAY_ENVIRONMENT | PRIVATE_CLUSTER).items():
        os.environ.setdefault(name, value)

    models = settings.each_model()
    print(f"Starting {', '.join(it.model for it in models)}.", flush=True)
    with haproxy.front(address) as front, own_processes():
        with collector_paused():
            names = _start(settings, config, front, port)
        print(ready_line(", ".join(names), host, port), flush=True)
        try:
            threading.Event().wait()
        except KeyboardInterrupt:
            from warmkv.cli.drain import drain  # it imports Ray

            asyncio.run(drain(app.name, has_store=any(it.kv_store_dir for it in models)))


def parse_settings(arguments: argparse.Namespace, configured: dict[str, Any]) -> ServerSettings:
    given = given_settings(arguments, ServerSettings)
    translated = vllm_flags.settings_from(arguments, configured | given)
    return ServerSettings.parse(configured | translated | given)


def _check_address(host: str, port: int) -> str:
    """Returns the IP address that `host` stands for."""
    if not 0 < port < 2**16:
        raise StartupError(f"--port must be from 1 to 65535, not {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as trial:
            return str(trial.getsockname()[0])
    except OSError as error:
        raise StartupError(f"Cannot listen on {host} port {port}: {error.strerror}.") from error


def _start(
    settings: ServerSettings, config: ServeConfig, front: haproxy.Front, port: int
) -> list[str]:
    """Returns the names of the models that have started."""
    import ray
    from ray import serve

    # huggingface_hub reads its variables as it is imported, so these wait until `run` has set them.
    from warmkv.deployments.app import assemble
    from warmkv.deployments.planner import read_specs
    from warmkv.deployments.resources import is_on_gpus

    logging.getLogger("ray.serve").disabled = True  # in this process it only narrates
    # Reading the spec imports transformers, which takes as long as Ray's start.
    with ThreadPoolExecutor(1) as reader:
        specs = reader.submit(read_specs, settings)
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.WARNING,
            runtime_env=front.runtime_env,
        )
        _interrupt_on_signals()  # Ray has put in a handler of its own
        if specs.done():
            specs.result()
        http = {"host": front.serve_host, "port": port}
        serve.start(http_options=http, logging_config=config.logging_config)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    fewest = [it.min_replicas for it in settings.each_model() if is_on_gpus(it, gpus)]
    if fewest and gpus < (needed := max(1, sum(fewest))):
        raise StartupError(f"Each replica needs a GPU: {needed} wanted, {gpus} found.")
    app = config.applications[0].name
    target = serve.RunTarget(assemble(settings, specs.result()), name=app)
    serve.run_many(
        [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )
    return asyncio.run(_until_running(app))


async def _until_running(app: str) -> list[str]:
    """Waits for each model to run or fail once, where Serve itself would try again and again."""
    from warmkv.deployments.messages import ChannelError
    from warmkv.deployments.plan import Plan
    from warmkv.deployments.planner import none_can_start
    from warmkv.deployments.ray_compat import INGRESS, deployment_states, ingress_user_config

    answered_at = time.monotonic()
    while True:
        await asyncio.sleep(POLL_S)
        try:
            states = await deployment_states(app)
            plan = Plan.from_user_config(await ingress_user_config(app))
        except ChannelError as error:
            if time.monotonic() - answered_at > CONTROLLER_PATIENCE_S:
                raise StartupError(str(error)) from error
            continue
        answered_at = time.monotonic()
        if not (plan and INGRESS in states):
            continue
        if cause := states[INGRESS].failure:
            raise StartupError(cause)
        failures = {
            it.name: cause for it in plan.models if (cause := states[it.deployment].failure)
        }
        if len(failures) == len(plan.models):
            raise none_can_start({**plan.failures, **failures})
        if all(it.failure or len(it.running) >= it.wanted for it in states.values()):
            for name, cause in failures.items():
                print(f"Model {name!r} cannot start. {cause}", flush=True)
            return [model.name for model in plan.models if model.name not in failures]


@contextlib.contextmanager
def own_processes() -> Iterator[None]:
    """End every process that the block started, however it is left."""
    _interrupt_on_signals()
    try:
        yield
    finally:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        import ray

        # Ray ends its daemons, but leaves their workers to notice that by themselves.
        descendants = psutil.Process().children(recursive=True)
        ray.shutdown()
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _interrupt_on_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
