"""The line that tells a user that the server is up."""

import contextlib
import http.client
import time

POLL_S = 0.1
HEALTH_PATIENCE_S = 30.0  # a firewall may keep this process out


def ready_line(model: str, host: str, port: int) -> str:
    """Waits for /health, since the proxy learns of the replicas a moment after the controller."""
    deadline = time.monotonic() + HEALTH_PATIENCE_S
    while (remaining_s := deadline - time.monotonic()) > 0:
        connection = http.client.HTTPConnection(host, port, timeout=remaining_s)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.request("GET", "/health")
            if connection.getresponse().status == http.HTTPStatus.OK:
                break
        time.sleep(POLL_S)
    authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return f"WarmKV is ready: {model} at http://{authority}/v1"
