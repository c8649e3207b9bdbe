"""The settings of a server, and those of Ray beneath it. Imports no Ray."""

from dataclasses import dataclass

from warmkv.deployments.api.settings import ApiSettings
from warmkv.engine.errors import StartupError
from warmkv.engine.settings import setting

# Ray reads these as it is imported. serve_config.yaml lists the same, with the reasons.
RAY_ENVIRONMENT = {
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": "1073741824",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}


@dataclass(frozen=True, kw_only=True)
class ServerSettings(ApiSettings):
    min_replicas: int = setting(
        1, "Fewest Engine replicas. 0 frees them all when idle.", at_least=0
    )
    max_replicas: int | None = setting(
        None,
        "Most Engine replicas. Default: the number of GPUs or 1, and at least min_replicas.",
        at_least=1,
    )
    ingress_replicas: int = setting(1, "Processes that speak HTTP and tokenize.", at_least=1)
    target_ttft_s: float = setting(
        2.0, "Seconds of queued prefill at which a replica counts as full.", at_least=0.001
    )
    upscale_delay_s: float = setting(
        3.0, "Seconds of overload before replicas are added.", at_least=0
    )
    downscale_delay_s: float = setting(
        60.0, "Seconds of spare capacity before a replica is removed.", at_least=0
    )
    max_queued_requests: int = setting(
        512, "Most requests that wait for a first token, in each ingress.", at_least=1
    )
    queue_timeout_s: float = setting(
        120.0, "Longest wait for a replica, and again for a place in its batch.", at_least=0.001
    )
    stream_interval_s: float = setting(
        0.1,
        "Longest time for which a stream's tokens are merged into one chunk. 0 holds none back.",
        at_least=0,
        at_most=10,
    )
    transfer_gb_per_s: float = setting(
        0.5,
        "The assumed speed of a pull, which is made only if it beats computing the prefix.",
        at_least=0.001,
        at_most=1e6,
    )
    transfer_max_gb: float = setting(
        128.0,
        "Most KV in one pull, hand-off or warm start. 0 moves none.",
        at_least=0,
        at_most=1e6,
    )

    @property
    def max_streams_per_request(self) -> int:
        """Any more would overflow even an empty queue."""
        return min(super().max_streams_per_request, self.max_queued_requests)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_replicas is not None and self.min_replicas > self.max_replicas:
            raise StartupError(
                f"min_replicas is {self.min_replicas}, above max_replicas, {self.max_replicas}."
            )
