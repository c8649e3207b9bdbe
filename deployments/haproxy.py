"""Puts HAProxy in front of the ingresses of one machine, in place of Serve's Python proxy.

That proxy passes every request and chunk over gRPC, which costs more than all the rest. In Serve's
HAProxy mode each ingress speaks HTTP on a port of its own. Only HAProxy's port is to be public.
"""

import contextlib
import os
import re
import socket
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from warmkv.deployments.settings import INGRESS_DRAIN_S

SWITCH = "RAY_SERVE_ENABLE_HA_PROXY"
PUBLIC_HOST = "WARMKV_HAPROXY_HOST"  # tells Ray's workers where HAProxy listens
LOOPBACK = "127.0.0.1"
MAX_CONNECTIONS = 65_536
FILES_PER_CONNECTION = 5  # two sockets, a share of a pipe, and room for HAProxy's own
_NOT_READY = (
    'http-request return status 503 content-type text/plain string "The server is starting." '
    "hdr retry-after 1"
)


class Front(NamedTuple):
    serve_host: str  # for Serve's `http_options`
    runtime_env: dict[str, Any]  # for `ray.init`


@contextlib.contextmanager
def front(host: str) -> Iterator[Front]:
    """Enter it before Ray is imported. `host` is the address at which clients reach the server."""
    if os.environ.get(SWITCH, "1" if sys.platform == "linux" else "0") != "1":
        yield Front(host, {})
        return
    # Private, since any user may write to HAProxy's control socket. Short, since Ray adds
    # 71 characters to it, and HAProxy takes 97 for a socket's path.
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="kv", ignore_cleanup_errors=True) as folder:
        added = {k: v for k, v in _environment(folder).items() if k not in os.environ}
        os.environ |= added | {PUBLIC_HOST: host}
        try:
            yield Front(LOOPBACK, {"worker_process_setup_hook": f"{__name__}.adapt_serve"})
        finally:
            for name in (*added, PUBLIC_HOST):
                del os.environ[name]


def adapt_serve() -> None:
    """Runs as each of Ray's workers starts. A test pins the private names that it replaces.

    Serve has one host for HAProxy and all that is behind it, and none for HAProxy's statistics.
    """
    from ray.serve._private import haproxy

    serves: Any = haproxy
    serves.HAProxyConfig.frontend_host = os.environ[PUBLIC_HOST]
    serves.haproxy_metrics_auth_required = lambda: True  # or HAProxy opens two more public ports
    serves.start_metrics_wsgi_server = partial(serves.start_metrics_wsgi_server, addr=LOOPBACK)
    # A new HAProxy listens before it knows of any ingress. Clients try a 503 again, but no 404.
    template = re.sub(
        "http-request return status 404 .*", _NOT_READY, serves.HAPROXY_CONFIG_TEMPLATE
    )
    # HAProxy waits a second before a retry if at most one server is up. So a request that finds an
    # ingress dead goes straight to another, and leaves it to a prompt check to mark that one down.
    serves.HAPROXY_CONFIG_TEMPLATE = template.replace("on-error mark-down", "on-error fastinter")


def _environment(folder: str) -> dict[str, str]:
    import resource  # Windows has none

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with socket.create_server((LOOPBACK, 0)) as unused:
        free_port = unused.getsockname()[1]
    return {
        SWITCH: "1",
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": f"{folder}/haproxy.cfg",
        "RAY_SERVE_HAPROXY_SOCKET_PATH": f"{folder}/admin.sock",
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": f"{folder}/exporter.sock",
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": folder,
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": f"{folder}/state",
        # Fixed ports would keep a second server off this machine.
        "RAY_SERVE_HAPROXY_METRICS_PORT": "0",
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(free_port),
        "RAY_SERVE_HAPROXY_LOG_TARGET": "/dev/null",  # or each request goes to the local syslog
        "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",  # a Python process would parse a line a request
        "RAY_SERVE_HAPROXY_MAXCONN": str(min(MAX_CONNECTIONS, most_files // FILES_PER_CONNECTION)),
        # HAProxy restarts whenever an ingress joins or leaves. The old process keeps its streams.
        "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": str(int(INGRESS_DRAIN_S)),
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1",
        # The first refused connection has an ingress checked. If the last one is dead,
        # requests wait for the next in Serve's own proxy.
        "RAY_SERVE_HAPROXY_OBSERVE_ERROR_LIMIT": "1",
    }
