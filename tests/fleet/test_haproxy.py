"""What `warmkv serve` asks of Serve's HAProxy mode. tests/cluster/test_start_up.py runs it."""

import os
import re
import stat
from pathlib import Path
from unittest import mock

import pytest
from ray.serve._private import haproxy as serves
from ray.serve.config import HTTPOptions

from warmkv.deployments import haproxy


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ, {haproxy.SWITCH: "1"}):
        yield


def test_only_the_apis_port_is_public_and_it_asks_for_patience_until_it_has_routes(monkeypatch):
    monkeypatch.setattr(serves.HAProxyConfig, "frontend_host", serves.HAProxyConfig.frontend_host)
    for name in (
        "haproxy_metrics_auth_required",
        "start_metrics_wsgi_server",
        "HAPROXY_CONFIG_TEMPLATE",
    ):
        monkeypatch.setattr(serves, name, getattr(serves, name))

    with haproxy.front("0.0.0.0") as front:
        assert front.serve_host == "127.0.0.1"
        haproxy.adapt_serve()
        path = Path(os.environ["RAY_SERVE_HAPROXY_CONFIG_FILE_LOC"])
        config = serves.HAProxyConfig(
            http_options=HTTPOptions(host=front.serve_host, port=1234),
            metrics_auth_required=serves.haproxy_metrics_auth_required(),
            socket_path=f"{path}.sock",
            server_state_base=str(path.parent),
            server_state_file=f"{path}.state",
        )
        serves.HAProxyApi(config, config_file_path=str(path))._generate_config_file_internal()
        text = path.read_text()
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700

    assert re.findall(r"^ *bind (?!unix@)(\S+)", text, re.M) == ["0.0.0.0:1234"]
    assert re.search(r"backend default_backend\s+http-request return status 503", text)
    assert set(re.findall(r"on-error ([\w-]+)", serves.HAPROXY_CONFIG_TEMPLATE)) == {"fastinter"}
    assert not path.parent.exists()


def test_rays_variable_brings_back_the_python_proxy():
    os.environ[haproxy.SWITCH] = "0"
    with haproxy.front("0.0.0.0") as front:
        assert front == ("0.0.0.0", {})
