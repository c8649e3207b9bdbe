"""Short ways to make prometheus-client's objects, in a registry that belongs to one owner."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain
from math import inf

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

PREFIX = "warmkv_"
# From a GPU's decode step to a CPU's longest prompt, each about 1.5 times the one before.
SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)]
TOKEN_SECONDS = [bound for bound in SECONDS if bound <= 30]
REQUEST_SECONDS = [bound for bound in SECONDS if bound >= 0.01]


class Instruments:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()

    def collect(self) -> list[Metric]:
        return list(self._registry.collect())

    def counter(self, name: str, description: str, **labels: Iterable[str]) -> Counter:
        """With one label, each value starts at 0, or Prometheus would miss its first increase."""
        counter = Counter(PREFIX + name, description, labels, registry=self._registry)
        for value in chain(*labels.values()):
            counter.labels(value)
        return counter

    def histogram(self, name: str, description: str, bounds: Sequence[float]) -> Histogram:
        return Histogram(PREFIX + name, description, buckets=bounds, registry=self._registry)

    def weighted_histogram(
        self, name: str, description: str, bounds: Sequence[float]
    ) -> "WeightedHistogram":
        histogram = WeightedHistogram(PREFIX + name, description, bounds)
        self._registry.register(histogram)
        return histogram


class WeightedHistogram:
    """Takes many equal observations for the price of one."""

    def __init__(self, name: str, description: str, bounds: Sequence[float]) -> None:
        self._name, self._description = name, description
        self._bounds = [*bounds, inf]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float, times: int) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def collect(self) -> list[Metric]:
        names = map(floatToGoString, self._bounds)
        buckets = list(zip(names, accumulate(self._counts), strict=True))
        return [HistogramMetricFamily(self._name, self._description, buckets, self._sum)]


def labelled(metrics: list[Metric], **labels: str) -> list[Metric]:
    """Adds the labels to every sample, in place."""
    for metric in metrics:
        for sample in metric.samples:
            sample.labels.update(labels)
    return metrics


def reading(
    name: str, description: str, value: float | Mapping[str, float], label: str = ""
) -> Metric:
    """A figure that another object keeps, or one for each value of `label`.

    A name that ends in `_total` makes it a counter.
    """
    kind = "counter" if name.endswith("_total") else "gauge"
    metric = Metric(PREFIX + name.removesuffix("_total"), description, kind)
    if isinstance(value, Mapping):
        for key, number in value.items():
            metric.add_sample(PREFIX + name, {label: key}, number)
    else:
        metric.add_sample(PREFIX + name, {}, value)
    return metric
