"""What /metrics tells Prometheus."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_SECONDS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300


class Metrics(Collector):
    def __init__(self, active: Mapping[str, int]) -> None:
        """`active` counts each model's requests, as they come and go."""
        self._active = active
        registry = self.registry = CollectorRegistry()
        self.responses = Counter("smalti_responses", "Responses", ["status"], registry=registry)
        self.held_bytes = Gauge("smalti_held_bytes", "Of requests under way", registry=registry)
        self.latency = Histogram(
            "smalti_request_seconds",
            "From a request's arrival to the end of its answer",
            ["model"],
            registry=registry,
            buckets=_SECONDS,
        )
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        active = GaugeMetricFamily("smalti_requests", "Those that wait or run", labels=["model"])
        for name, count in self._active.items():
            active.add_metric([name], count)
        yield active
