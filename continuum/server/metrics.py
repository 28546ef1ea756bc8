"""Prometheus metrics. No label comes from a request, so none names a tenant or can multiply."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from continuum.session import Session

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)


class Metrics(Collector):
    def __init__(self, session: Session) -> None:
        self._session = session
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "continuum_requests", "Requests that have ended", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "continuum_request_seconds",
            "Time to answer",
            ["tier"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.in_flight = Gauge(
            "continuum_requests_in_flight", "Running or waiting", registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        totals = self._session.metrics()
        for name, meaning, value in (
            ("calls", "LLM calls that gave a reply", totals.total_lookups),
            ("hits", "Calls that reused anything", totals.total_hits),
            ("tokens_saved", "Prompt tokens not computed", totals.total_tokens_saved),
            ("tokens_processed", "Prompt tokens computed", totals.total_tokens_processed),
            ("tokens_prefetched", "Of those, computed while idle", totals.total_tokens_prefetched),
            ("cost_usd", "What the calls with a price cost", totals.total_cost or 0),
            ("cost_saved_usd", "What reuse spared", totals.total_cost_saved or 0),
            ("unpriced_calls", "Calls that are in no sum of money", totals.unpriced_calls),
        ):
            yield CounterMetricFamily(f"continuum_{name}", meaning, value)
        yield GaugeMetricFamily(  # it falls when a cache is written
            "continuum_cache_discount_usd",
            "What providers' own caches took off",
            totals.total_cache_discount or 0,
        )
        lookups = CounterMetricFamily("continuum_lookups", "By outcome", labels=["tier", "reason"])
        with totals.lock:
            for (tier, reason), count in totals.reasons.items():
                lookups.add_metric([tier.value, reason.value], count)
        entries = GaugeMetricFamily("continuum_cache_entries", "Entries held", labels=["tier"])
        sizes = GaugeMetricFamily("continuum_cache_bytes", "Bytes held", labels=["tier"])
        for stats in self._session.cache_stats():
            entries.add_metric([stats.tier], stats.entries)
            sizes.add_metric([stats.tier], stats.bytes)
        yield from (lookups, entries, sizes)
