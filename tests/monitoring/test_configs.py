"""The shipped Serve configs, dashboards and alerts."""

from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from tests.support.cluster import ROOT
from tests.support.monitoring import CONFIGS, alert_rules, needs_prometheus, panels, promtool
from warmkv.configs.grafana.make_dashboards import FOLDER, render_all
from warmkv.deployments.app import build
from warmkv.deployments.settings import RAY_ENVIRONMENT, ServerSettings

SERVE_CONFIGS = [ROOT / "serve_config.yaml", *sorted(CONFIGS.glob("serve/*.yaml"))]
ALERT_TESTS = Path(__file__).with_name("alert_tests.yaml")


def load(path):
    return yaml.safe_load(path.read_text())


def validate(config):
    parsed = ServeDeploySchema.model_validate(config)
    # Ray's schema passes over keys that it does not know.
    assert config.keys() <= ServeDeploySchema.model_fields.keys()
    (application,) = parsed.applications
    assert config["applications"][0].keys() <= type(application).model_fields.keys()
    assert application.import_path == f"{build.__module__}:{build.__name__}"
    ServerSettings.parse(application.args)
    return parsed


@pytest.mark.parametrize("path", SERVE_CONFIGS, ids=lambda path: path.stem)
def test_each_serve_config_is_valid_and_stays_on_loopback(path):
    config = load(path)
    assert validate(config).http_options.host == "127.0.0.1"
    for part in (config["controller_options"], config["applications"][0]):
        assert part["runtime_env"]["env_vars"] == RAY_ENVIRONMENT


def test_the_ray_service_is_valid_and_has_a_pod_for_each_replica():
    spec = load(CONFIGS / "kubernetes/rayservice.yaml")["spec"]
    (application,) = validate(yaml.safe_load(spec["serveConfigV2"])).applications
    cluster = spec["rayClusterConfig"]
    (workers,) = cluster["workerGroupSpecs"]
    assert workers["maxReplicas"] == application.args["max_replicas"]
    for group in (cluster["headGroupSpec"], workers):
        (container,) = group["template"]["spec"]["containers"]
        assert {it["name"]: it["value"] for it in container["env"]} == RAY_ENVIRONMENT


def test_compose_mounts_the_files_where_they_are_looked_for():
    services = load(CONFIGS / "compose.yaml")["services"].values()
    volumes = [volume.split(":") for service in services for volume in service["volumes"]]
    mounted = {inside: CONFIGS / outside for outside, inside, *_ in volumes}
    provisioning = mounted["/etc/grafana/provisioning"]
    (provider,) = load(provisioning / "dashboards/warmkv.yaml")["providers"]
    assert mounted[provider["options"]["path"]].samefile(FOLDER)
    (source,) = load(provisioning / "datasources/prometheus.yaml")["datasources"]
    pace = load(mounted["/etc/prometheus"] / "prometheus.yaml")["global"]
    assert source["jsonData"]["timeInterval"] == pace["scrape_interval"]


def test_the_dashboards_are_what_their_generator_writes():
    assert {file.name: file.read_text() for file in FOLDER.iterdir()} == render_all()


def test_each_panel_explains_itself_follows_the_variables_and_invents_no_data():
    assert panels()
    for panel in panels():
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"]
        assert panel["datasource"]["uid"] == "${datasource}"
        for query in (target["expr"] for target in panel["targets"]):
            assert "vector(" not in query
            assert query.count("warmkv_") == query.count('instance="$instance"')


@needs_prometheus
def test_each_alert_fires_on_its_fault_and_not_on_what_resembles_it():
    promtool("check", "config", "--lint-fatal", CONFIGS / "prometheus/prometheus.yaml")
    promtool("test", "rules", ALERT_TESTS)
    checks = [check for case in load(ALERT_TESTS)["tests"] for check in case["alert_rule_test"]]
    firing = {check["alertname"] for check in checks if check.get("exp_alerts")}
    assert firing == {rule["alert"] for rule in alert_rules()}
