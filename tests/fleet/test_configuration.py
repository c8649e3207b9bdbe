"""The server's settings, the shipped config, and how a cluster is divided between replicas."""

import asyncio
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray.serve
import yaml
from ray._common.constants import HEAD_NODE_RESOURCE_NAME

from tests.support.cluster import ROOT
from tests.support.plans import SPEC
from warmkv.deployments import app, node_probe, ray_compat, resources
from warmkv.deployments.api.settings import API_KEYS_VARIABLE
from warmkv.deployments.ingress.deployment import warn_if_open
from warmkv.deployments.messages import ChannelError
from warmkv.deployments.settings import RAY_ENVIRONMENT, ServerSettings
from warmkv.engine.errors import StartupError
from warmkv.kernels.cuda.flash_probe import NOT_INSTALLED, Fault


@pytest.fixture(autouse=True)
def eight_physical_cores(monkeypatch):
    monkeypatch.setattr(resources, "available_cores", lambda: 8)


def divide(nodes, **settings):
    return resources.divide(ServerSettings(**settings), SPEC, nodes, lambda: NOT_INSTALLED)


def test_the_shipped_config_and_the_command_start_the_same_server():
    config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    (application,) = config["applications"]
    assert ServerSettings.parse(application["args"]) == ServerSettings()
    assert config["http_options"]["host"] == "127.0.0.1"
    for part in (application, config["controller_options"]):
        assert part["runtime_env"] == {"env_vars": RAY_ENVIRONMENT}


def test_a_laptop_gets_one_replica_on_its_physical_cores():
    settings, reservation = divide([{"CPU": 16}])
    assert (settings.device, settings.max_replicas, settings.threads) == ("cpu", 1, 8)
    assert reservation == {"num_cpus": 8, "num_gpus": 0}  # its replacement can start beside it


@pytest.mark.parametrize("replicas", [2, 3, 8, 16, 17, 50])
def test_replicas_on_one_machine_divide_its_cores_and_memory_and_all_fit(replicas):
    settings, reservation = divide([{"CPU": 16}], max_replicas=replicas, kv_cache_fraction=0.5)
    assert settings.threads == max(1, 8 // replicas)
    assert settings.kv_cache_fraction == 0.5 / replicas
    assert 0 < reservation["num_cpus"] * replicas <= 16


def test_a_head_node_without_cpus_takes_no_share():
    settings, reservation = divide([{}, {"CPU": 32}, {"CPU": 32}], min_replicas=4)
    assert (settings.max_replicas, settings.threads, reservation["num_cpus"]) == (4, 16, 16)


def test_a_huge_node_gets_the_most_threads_that_are_allowed():
    assert divide([{}, {"CPU": 384}])[0].threads == 256


def test_gpus_set_the_device_and_the_most_replicas_unless_the_cpu_is_asked_for():
    nodes = [{"CPU": 8}, {"CPU": 8, "GPU": 4}, {"CPU": 8, "GPU": 2}]
    settings, reservation = divide(nodes)
    assert (settings.device, settings.max_replicas, reservation["num_gpus"]) == ("cuda", 6, 1)
    settings, reservation = divide(nodes, device="cpu")
    assert (settings.device, settings.max_replicas, reservation["num_gpus"]) == ("cpu", 1, 0)


def test_asking_for_gpus_that_are_not_there_needs_a_number_to_scale_to():
    with pytest.raises(StartupError, match="no GPU"):
        divide([{"CPU": 8}], device="cuda")
    assert divide([{"CPU": 8}], device="cuda", max_replicas=3)[1]["num_gpus"] == 1


def assemble(monkeypatch, answers, **settings):
    """The ingress, on a head and a GPU node for each answer that its probe gives or raises."""
    nodes = [
        {"NodeID": f"{n + 1:056x}", "NodeManagerAddress": f"node-{n}", "Resources": {"GPU": 1}}
        for n in range(len(answers))
    ]
    by_node = {node["NodeID"]: answer for node, answer in zip(nodes, answers, strict=True)}
    nodes = [node | {"Alive": True} for node in [{"Resources": {"CPU": 4}}, *nodes]]

    def pinned(scheduling_strategy):
        assert not scheduling_strategy.soft
        return SimpleNamespace(remote=lambda: by_node[scheduling_strategy.node_id])

    def get(answer, timeout):
        if isinstance(answer, Exception):
            raise answer
        return answer

    cluster = SimpleNamespace(
        is_initialized=lambda: True,
        nodes=lambda: [*nodes, {"Alive": False, "Resources": {"GPU": 1}}],
        remote=lambda **_: lambda function: SimpleNamespace(options=pinned),
        get=get,
        cancel=lambda *_, **__: None,
    )
    monkeypatch.setattr(app, "ray", cluster)
    monkeypatch.setattr(node_probe, "ray", cluster)
    monkeypatch.setattr(app, "deployed_before", lambda args: {})
    monkeypatch.setattr(app, "free_resources", lambda: [{"CPU": 4}])
    settings = ServerSettings(**{"device": "cuda", "max_replicas": 2} | settings)
    return app.assemble(settings, {settings.model_name: SPEC})._bound_deployment


OLD, SILENT = Fault("is release 2.7.4"), ray.exceptions.GetTimeoutError()


@pytest.mark.parametrize(
    ("answers", "backend", "logged"),
    [
        ([None, None], "flash-attn", ""),
        ([NOT_INSTALLED] * 2, "triton", "is not installed on any GPU node"),
        ([None, NOT_INSTALLED], "triton", "is not installed on node node-1"),
        ([SILENT, OLD], "triton", "is release 2.7.4 on node node-1"),
        ([SILENT, None], "triton", "could not be looked for (GetTimeoutError) on node node-0"),
        ([], "triton", "no GPU node has joined yet"),
    ],
)
def test_auto_takes_flash_attn_only_if_every_gpu_node_has_it(
    monkeypatch, caplog, answers, backend, logged
):
    assert (
        assemble(monkeypatch, answers).init_args[0].models[0].settings.attention_backend == backend
    )
    assert logged in caplog.text  # as a warning, since no lower level is shown there


def test_flash_attn_by_name_is_refused_by_a_node_without_it_but_not_for_want_of_nodes(monkeypatch):
    with pytest.raises(StartupError, match=r"which is release 2\.7\.4 on node node-1\. Install"):
        assemble(monkeypatch, [SILENT, OLD], attention_backend="flash-attn")
    for answers in ([], [SILENT]):
        settings = (
            assemble(monkeypatch, answers, attention_backend="flash-attn")
            .init_args[0]
            .models[0]
            .settings
        )
        assert (settings.attention_backend, settings.block_size) == ("flash-attn", 256)


@pytest.mark.parametrize(
    ("ingresses", "fewest", "is_on_head"), [(1, 2, True), (1, 0, True), (3, 1, True), (3, 2, False)]
)
def test_no_ingress_depends_on_a_node_that_is_scaled_away(
    monkeypatch, ingresses, fewest, is_on_head
):
    ingress = assemble(monkeypatch, [None], ingress_replicas=ingresses, min_replicas=fewest)
    assert (ingress.ray_actor_options.get("resources") == ray_compat.ON_HEAD) == is_on_head
    assert list(ray_compat.ON_HEAD) == [HEAD_NODE_RESOURCE_NAME]


def test_kuberay_keeps_the_old_cluster_for_longer_than_a_drain():
    spec = yaml.safe_load((ROOT / "configs/kubernetes/rayservice.yaml").read_text())["spec"]
    assert spec["rayClusterDeletionDelaySeconds"] > app.ENGINE_DRAIN_S


def test_ray_still_reads_metrics_interval_s_and_not_the_variables_that_are_to_replace_it():
    """When this fails, set those variables in RAY_ENVIRONMENT, and drop the field from app.py."""
    folder = Path(ray.serve.__file__).parent / "_private"
    sources = {file.name: file.read_text() for file in folder.rglob("*.py")}
    for pattern, files in {
        "AUTOSCALING_METRIC_PUSH_INTERVAL_S": {"constants.py"},  # which only defines them
        r"autoscaling_config\.metrics_interval_s": {"replica.py", "router.py"},
    }.items():
        assert {name for name, text in sources.items() if re.search(pattern, text)} == files


def test_contradictory_bounds_are_refused():
    with pytest.raises(StartupError, match="min_replicas is 3, above max_replicas"):
        ServerSettings(min_replicas=3, max_replicas=2)
    with pytest.raises(StartupError, match="ingress_replicas is 3, above max_ingress_replicas"):
        ServerSettings(ingress_replicas=3, max_ingress_replicas=2)


@pytest.mark.parametrize(
    ("settings", "bounds"),
    [
        ({"device": "cpu"}, (1, 1)),
        ({"device": "cpu", "max_ingress_replicas": 3}, (1, 3)),
        ({}, (1, 4)),
        ({"ingress_replicas": 6}, (6, 6)),
    ],
)
def test_ingresses_scale_by_default_only_for_gpus(monkeypatch, settings, bounds):
    config = assemble(monkeypatch, [None], **settings)._deployment_config.autoscaling_config
    assert (config.min_replicas, config.max_replicas) == bounds


@pytest.mark.parametrize(
    ("host", "keys", "warns"),
    [
        ("0.0.0.0", "", True),
        ("::", "", True),
        ("a-host", "", True),
        ("0.0.0.0", "team:key", False),
        ("127.0.0.1", "", False),
        ("::1", "", False),
        ("localhost", "", False),
    ],
)
def test_only_a_wide_address_without_keys_is_warned_of(monkeypatch, caplog, host, keys, warns):
    monkeypatch.setenv(API_KEYS_VARIABLE, keys)
    warn_if_open(host, ServerSettings())
    assert ("without API keys" in caplog.text) == warns


async def test_a_starting_ingress_waits_for_a_controller_that_others_give_up_on(monkeypatch):
    async def answer_late():
        await asyncio.sleep(0.05)
        return SimpleNamespace(host="a-host", port=1)

    slow = SimpleNamespace(remote=answer_late)
    controller = SimpleNamespace(get_http_config=slow, get_serve_instance_details=slow)
    monkeypatch.setattr(ray_compat, "_actor", lambda name: controller)
    monkeypatch.setitem(ray_compat._ask.__kwdefaults__, "timeout_s", 0.001)
    with pytest.raises(ChannelError):
        await ray_compat.deployment_states("app")
    assert await ray_compat.http_address() == ("a-host", 1)
