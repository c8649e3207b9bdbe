"""The server's settings, the shipped config, and how a cluster is divided between replicas."""

from types import SimpleNamespace

import pytest
import yaml

from tests.support.cluster import ROOT
from warmkv.deployments import resources
from warmkv.deployments.api.settings import API_KEYS_VARIABLE
from warmkv.deployments.ingress.deployment import warn_if_open
from warmkv.deployments.settings import RAY_ENVIRONMENT, ServerSettings
from warmkv.engine.errors import StartupError

SPEC = SimpleNamespace(
    context_limit=4096, head_size=64, dtype="bfloat16", packing=None, draft=None, has_sinks=False
)


@pytest.fixture(autouse=True)
def eight_physical_cores(monkeypatch):
    monkeypatch.setattr(resources, "available_cores", lambda: 8)


def divide(nodes, **settings):
    return resources.divide(ServerSettings(attention_backend="triton", **settings), SPEC, nodes)


def test_the_shipped_config_and_the_command_start_the_same_server():
    config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    (app,) = config["applications"]
    assert ServerSettings.parse(app["args"]) == ServerSettings()
    assert config["http_options"]["host"] == "127.0.0.1"
    for part in (app, config["controller_options"]):
        assert part["runtime_env"] == {"env_vars": RAY_ENVIRONMENT}


def test_a_laptop_gets_one_replica_on_its_physical_cores():
    settings, reservation = divide([{"CPU": 16}])
    assert (settings.device, settings.max_replicas, settings.threads) == ("cpu", 1, 8)
    assert reservation == {"num_cpus": 16, "num_gpus": 0}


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


def test_contradictory_bounds_are_refused():
    with pytest.raises(StartupError, match="min_replicas is 3, above max_replicas"):
        ServerSettings(min_replicas=3, max_replicas=2)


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
