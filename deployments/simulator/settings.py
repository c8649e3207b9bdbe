"""The simulated fleet and its cost model. The defaults are assumed for an 8B model on an H100."""

from dataclasses import dataclass
from typing import Any, Literal

from warmkv.deployments.routing.transfer_limits import HAND_OFF_DEADLINE_S, PULL_LATENCY_S
from warmkv.deployments.routing.transfers import TransferLimits
from warmkv.deployments.settings import ServerSettings
from warmkv.engine.errors import StartupError
from warmkv.engine.scheduler.rates import Rates
from warmkv.engine.settings import Settings, setting

MAX_REPLICAS = 1024
MAX_FLEET_BLOCKS = 2**23

_SERVER = ServerSettings()
PRESETS: dict[str, dict[str, Any]] = {
    # The server's defaults, for an 8B model in 16 bits.
    "h100": {
        # 0.9 of what 16 GB of weights and about 3 GB of buffers leave of 85 GB
        "kv_cache_tokens": 450_560,
        "max_num_batched_tokens": 8192,
        "report_period_s": 0.25,
        "transfer_gb_per_s": _SERVER.transfer_gb_per_s,
        "transfer_latency_s": PULL_LATENCY_S,
        "hand_off_max_s": HAND_OFF_DEADLINE_S,
        "kv_store_gb_per_day": _SERVER.kv_store_gb_per_day,
    }
}


def _seconds(default: float, description: str, at_least: float = 0) -> float:
    return setting(default, description, at_least=at_least, at_most=86_400)


@dataclass(frozen=True, kw_only=True)
class SimulationSettings(Settings):
    replicas: int = setting(8, "Replicas at the start.", at_least=1, at_most=MAX_REPLICAS)
    speed: float = setting(
        1.0, "Replay the trace this many times faster.", at_least=0.01, at_most=10_000
    )
    jitter_s: float = _seconds(3.0, "Delay each arrival by up to this many trace seconds.")
    seed: int = setting(0, "Seed of the jitter and of the routers.")
    warmup_share: float = setting(
        0.2, "Leave this first share of the requests out of the figures.", at_least=0, at_most=0.99
    )
    measure_from_s: float | None = setting(
        None, "Count requests from this trace second on, in place of warmup_share.", at_least=0
    )
    measure_until_s: float | None = setting(
        None, "Count requests up to this trace second.", at_least=0
    )

    block_size: int = setting(
        512, "Tokens for each hash id, and in a KV block.", at_least=1, at_most=65_536
    )
    kv_cache_tokens: int = setting(1_048_576, "Size of each KV pool.", at_least=2, at_most=2**27)
    eviction: Literal["learned", "lru"] = setting(
        "learned", "The order in which warmkv evicts. The other policies always use lru."
    )
    max_num_seqs: int = setting(256, "Most requests in one step.", at_least=1)
    max_num_batched_tokens: int = setting(2048, "Most tokens in one step.", at_least=1)
    step_ms: float = setting(6.0, "Fixed time of a step.", at_least=0.001, at_most=60_000)
    prefill_tokens_per_s: float = setting(
        30_000.0, "Prefill rate at the start of a prompt.", at_least=1, at_most=1e9
    )
    prefill_halving_tokens: float = setting(
        30_000.0, "The position at which prefill has slowed to half that rate.", at_least=1
    )
    decode_token_us: float = setting(
        0.0, "Time that each decoding request adds to a step.", at_least=0, at_most=1e7
    )
    decode_context_ns: float = setting(
        43.0, "The same, for each token of its context.", at_least=0, at_most=1e7
    )

    routers: int = setting(1, "Independent ingress routers.", at_least=1, at_most=64)
    report_period_s: float = _seconds(0.5, "Time between a replica's reports.", at_least=0.01)
    report_delay_s: float = _seconds(0.15, "Time that a report takes to reach the routers.")

    transfers: bool = setting(True, "Let warmkv move KV: pulls, hand-offs and warm starts.")
    kv_bytes_per_token: int = setting(131_072, "Size of one token's KV.", at_least=1)
    transfer_gb_per_s: float = setting(
        26.2, "Transfer rate; by default 5 µs a token.", at_least=0.001, at_most=1e6
    )
    transfer_latency_s: float = _seconds(0.005, "Fixed time to move one prefix.")
    transfer_max_gb: float = setting(
        128.0, "Most KV in one pull, hand-off or warm start.", at_least=0, at_most=1e6
    )
    pull_max_s: float = _seconds(1.0, "Longest pull.")
    hand_off_max_s: float = _seconds(10.0, "Longest hand-off or warm start.")

    kv_store_tokens: int = setting(0, "Size of each replica's KV store.", at_least=0, at_most=2**32)
    kv_store_shared: bool = setting(False, "Make those stores one folder, which all replicas see.")
    kv_store_gb_per_s: float = setting(
        7.0, "The rate at which a replica loads from its store.", at_least=0.001, at_most=1e6
    )
    kv_store_gb_per_day: float = setting(
        1e9, "Most that is written to a folder in a day.", at_least=0, at_most=1e9
    )

    resize_at_s: float | None = setting(
        None, "The trace second at which to go to resize_to replicas.", at_least=0, at_most=1e8
    )
    resize_to: int | None = setting(None, "See resize_at_s.", at_least=1, at_most=MAX_REPLICAS)
    max_replicas: int | None = setting(
        None, "Autoscale, up to this many replicas.", at_least=1, at_most=MAX_REPLICAS
    )
    min_replicas: int = setting(1, "Fewest replicas when autoscaling.", at_least=0)
    target_ttft_s: float = _seconds(2.0, "The autoscaler's target.", at_least=0.001)
    look_back_s: float = _seconds(10.0, "The autoscaler averages the load over this time.")
    upscale_delay_s: float = _seconds(3.0, "How long more replicas must be wanted.")
    downscale_delay_s: float = _seconds(60.0, "How long fewer replicas must be wanted.")
    startup_s: float = _seconds(60.0, "Time that a new replica takes to start.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.resize_at_s is None) != (self.resize_to is None):
            raise StartupError("Set 'resize_at_s' and 'resize_to' together.")
        if self.max_replicas and self.resize_to:
            raise StartupError("Set 'max_replicas' or 'resize_to', not both.")
        if self.max_replicas and not self.min_replicas <= self.replicas <= self.max_replicas:
            raise StartupError(
                f"Setting 'replicas' is {self.replicas}, but must be from 'min_replicas' "
                f"({self.min_replicas}) to 'max_replicas' ({self.max_replicas})."
            )
        if self.fleet_blocks > MAX_FLEET_BLOCKS:
            raise StartupError(
                f"The fleet would have {self.fleet_blocks} KV blocks; the limit is "
                f"{MAX_FLEET_BLOCKS}. Lower 'kv_cache_tokens' or the number of replicas."
            )

    @property
    def most_replicas(self) -> int:
        return max(self.replicas, self.max_replicas or 0, self.resize_to or 0)

    @property
    def fleet_blocks(self) -> int:
        """In all pools."""
        return self.pool_blocks * self.most_replicas

    @property
    def store_blocks(self) -> int:
        return self.kv_store_tokens // self.block_size

    @property
    def pool_blocks(self) -> int:
        return self.kv_cache_tokens // self.block_size

    @property
    def rates(self) -> Rates:
        return Rates(
            step_s=self.step_ms / 1e3,
            prefill_token_s=1 / self.prefill_tokens_per_s,
            prefill_context_s=1 / self.prefill_tokens_per_s / self.prefill_halving_tokens,
            decode_token_s=self.decode_token_us / 1e6,
            decode_context_s=self.decode_context_ns / 1e9,
        )

    def transfer_limits(self, max_s: float) -> TransferLimits:
        return TransferLimits(
            bytes_per_token=self.kv_bytes_per_token,
            bytes_per_s=self.transfer_gb_per_s * 1e9,
            latency_s=self.transfer_latency_s,
            max_bytes=int(self.transfer_max_gb * 1e9),
            max_s=max_s,
        )
