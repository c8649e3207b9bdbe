"""The settings of a server, and those of Ray beneath it. Imports no Ray."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from warmkv.deployments.api.settings import ApiSettings
from warmkv.engine.errors import StartupError
from warmkv.engine.settings import Tables, setting

INGRESS_DRAIN_S = 3600.0  # streams that last longer are cut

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
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "0.1",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}

MAX_MODELS = 64
INGRESSES_FOR_GPUS = 4  # the default of max_ingress_replicas. On CPUs, one keeps up
# The others may differ between models. Changing one of these replaces no Engine replica.
SERVER_WIDE = frozenset(
    {
        "models",
        "api_keys_file",
        "allowed_origins",
        "allow_credentials",
        "root_path",
        "response_store_mb",
        "response_store_ttl_s",
        "ingress_replicas",
        "max_ingress_replicas",
    }
)
# What `Replica.reconfigure` receives.
REPLICA_IN_PLACE = frozenset(
    {"target_ttft_s", "queue_timeout_s", "stream_interval_s", "transfer_max_gb"}
)
# Running processes take these up. Changing any other replaces the processes that have it.
IN_PLACE = REPLICA_IN_PLACE | {
    "models",
    "served_model_name",
    "model_aliases",
    "chat_template",
    "default_chat_template_kwargs",
    "control_tokens_in_messages",
    # A replica gets an adapter's folder with the request. It needs only `has_adapters`.
    "enable_lora",
    "lora_modules",
    "lora_dir",
    "min_replicas",
    "max_replicas",
    "ingress_replicas",
    "max_ingress_replicas",
    "upscale_delay_s",
    "downscale_delay_s",
    "max_queued_requests",
    "transfer_gb_per_s",
}
_POOL_SIZES = ("kv_cache_tokens", "kv_cache_fraction", "gpu_memory_utilization")  # alternatives
_NEVER_SHARED = (
    "model",
    "revision",
    "served_model_name",
    "model_aliases",
    "lora_modules",
    "lora_dir",
)


@dataclass(frozen=True, kw_only=True)
class ServerSettings(ApiSettings):
    models: Tables | None = setting(
        None,
        "Several models, each a mapping of its own settings. Those beside it are their defaults.",
    )
    min_replicas: int = setting(
        1, "Fewest Engine replicas. 0 frees them all when idle.", at_least=0
    )
    max_replicas: int | None = setting(
        None,
        "Most Engine replicas. Default: the number of GPUs or 1, and at least min_replicas.",
        at_least=1,
    )
    ingress_replicas: int = setting(
        1, "Fewest ingresses, the processes that speak HTTP and tokenize.", at_least=1
    )
    max_ingress_replicas: int | None = setting(
        None,
        f"Most ingresses. Default: {INGRESSES_FOR_GPUS} on GPUs or 1, "
        "and at least ingress_replicas.",
        at_least=1,
    )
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

    @property
    def most_ingresses(self) -> int:
        """Once `device` is resolved."""
        default = INGRESSES_FOR_GPUS if self.device == "cuda" else 1
        return max(self.max_ingress_replicas or default, self.ingress_replicas)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        settings = super().parse(values)
        if settings.models and (given := [it for it in _NEVER_SHARED if values.get(it)]):
            raise StartupError(f"Setting {given[0]!r} belongs in an entry of 'models'.")
        return settings

    def each_model(self) -> list[Self]:
        """The settings of each model, as if it were the only one."""
        if self.models is None:
            return [self]
        shared = asdict(self) | {"models": None}
        return [self._entry(n, it, shared) for n, it in enumerate(self.models, 1)]

    @classmethod
    def _entry(cls, number: int, entry: object, shared: dict[str, Any]) -> Self:
        try:
            if not (isinstance(entry, dict) and "model" in entry):
                raise StartupError("It must be a mapping that has 'model'.")
            if misplaced := SERVER_WIDE & entry.keys():
                raise StartupError(f"Setting {min(misplaced)!r} is for the whole server.")
            if entry.keys() & _POOL_SIZES:
                shared = shared | dict.fromkeys(_POOL_SIZES)
            return cls.parse(shared | entry)
        except StartupError as error:
            raise StartupError(f"Entry {number} of 'models': {error}") from None

    def _check_models(self, count: int) -> None:
        if not 0 < count <= MAX_MODELS:
            raise StartupError(f"Setting 'models' must have 1 to {MAX_MODELS} entries.")
        each = self.each_model()
        if name := _repeated(name for it in each for name in it.model_names):
            raise StartupError(
                f"Two entries of 'models' have the name {name!r}. Set served_model_name."
            )
        if name := _repeated(name for it in each for name in it.configured_names):
            raise StartupError(f"{name!r} names an adapter, and is in two entries of 'models'.")
        # An adapter's name would not say which model it is for.
        if folder := _repeated(str(Path(it.lora_dir)) for it in each if it.lora_dir):
            raise StartupError(f"Two entries of 'models' have the lora_dir {folder!r}.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.models is not None:
            self._check_models(len(self.models))
        if self.max_replicas is not None and self.min_replicas > self.max_replicas:
            raise StartupError(
                f"min_replicas is {self.min_replicas}, above max_replicas, {self.max_replicas}."
            )
        if (most := self.max_ingress_replicas) is not None and self.ingress_replicas > most:
            raise StartupError(
                f"ingress_replicas is {self.ingress_replicas}, above max_ingress_replicas, {most}."
            )


def _repeated(texts: Iterable[str]) -> str | None:
    return next((text for text, times in Counter(texts).items() if times > 1), None)
