"""What /metrics tells Prometheus."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from smalti._generation import Generator

_SECONDS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300
# By the field of GeneratorStatistics.
_GAUGES = {
    "running": ("running_sequences", "Sequences that run"),
    "waiting": ("waiting_sequences", "Sequences that wait"),
    "pages_used": ("used_pages", "Pages of the KV cache that running sequences hold"),
    "pages_total": ("pages", "Pages of the KV cache"),
}
_COUNTERS = {
    "steps": "Runs of the model",
    "prompt_tokens": "Tokens in the prompts that have started to run",
    "prefix_hit_tokens": "Prompt tokens that were already in the KV cache",
    "generated_tokens": "Tokens generated",
    "preemptions": "Times that a sequence gave up its pages",
}


class Metrics(Collector):
    def __init__(self, active: Mapping[str, int], generators: Mapping[str, Generator]) -> None:
        """`active` counts each model's requests, as they come and go."""
        self._active, self._generators = active, generators
        registry = self.registry = CollectorRegistry()

        def seconds(name: str, help: str) -> Histogram:
            return Histogram(name, help, ["model"], registry=registry, buckets=_SECONDS)

        self.responses = Counter("smalti_responses", "Responses", ["status"], registry=registry)
        self.held_bytes = Gauge("smalti_held_bytes", "Of requests under way", registry=registry)
        self.latency = seconds("smalti_request_seconds", "From a request to the end of its answer")
        self.first_token = seconds(
            "smalti_first_token_seconds", "From a request to its first token"
        )
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        active = GaugeMetricFamily("smalti_requests", "Those that wait or run", labels=["model"])
        for name, count in self._active.items():
            active.add_metric([name], count)
        yield active
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for field, (name, help) in _GAUGES.items():
            families[field] = GaugeMetricFamily(f"smalti_{name}", help, labels=["model"])
        for field, help in _COUNTERS.items():
            families[field] = CounterMetricFamily(f"smalti_{field}", help, labels=["model"])
        for name, generator in self._generators.items():
            statistics = generator.statistics()
            for field, family in families.items():
                family.add_metric([name], getattr(statistics, field))
        yield from families.values()
