"""What Ray Serve puts around the scaling rule: averaging, delays and bounds."""

from collections import deque
from collections.abc import Mapping
from statistics import fmean

from warmkv.deployments.routing.scaling import Signals, desired_replicas
from warmkv.deployments.simulator.settings import SimulationSettings

PERIOD_S = 0.5


class Autoscaler:
    def __init__(self, settings: SimulationSettings, max_replicas: int) -> None:
        self._settings = settings
        self._max_replicas = max_replicas
        samples = max(1, round(settings.look_back_s / PERIOD_S))
        self._signals: deque[Mapping[str, Signals]] = deque(maxlen=samples)
        self._requests: deque[int] = deque(maxlen=samples)
        self._direction = 0  # in which the rule has pointed without a break
        self._since = 0.0

    def decide(self, signals: Mapping[str, Signals], requests: int, target: int, now: float) -> int:
        """The new target, from the running replicas' signals. Call it once a period."""
        settings = self._settings
        self._signals.append(signals)
        self._requests.append(requests)
        desired = desired_replicas(
            [self._average(name) for name in signals],
            target=target,
            requests=fmean(self._requests),
            target_ttft_s=settings.target_ttft_s,
        )
        if signals:
            desired = self._delay(desired, target, now)
        return min(max(desired, settings.min_replicas), self._max_replicas)

    def _average(self, name: str) -> Signals:
        samples = (signals[name] for signals in self._signals if name in signals)
        return Signals(*map(fmean, zip(*samples, strict=True)))

    def _delay(self, desired: int, target: int, now: float) -> int:
        direction = (desired > target) - (desired < target)
        if direction != self._direction:
            self._direction, self._since = direction, now
        settings = self._settings
        delay_s = settings.upscale_delay_s if direction > 0 else settings.downscale_delay_s
        if now - self._since < delay_s:
            return target
        self._direction = 0
        return max(desired, 1) if target > 1 else desired  # Serve reaches zero only from one
