"""The ingress's Prometheus metrics, which have the same names under both backends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal

import prometheus_client

MetricType = Literal["Counter", "Gauge", "Histogram"]  # the class names in both backends
Recorder = Callable[..., None]  # takes the value, followed by the label values

_RECORD_METHODS = {"Counter": "inc", "Gauge": "set", "Histogram": "observe"}
_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_BATCH_REQUEST_BUCKETS = tuple(2**exponent for exponent in range(9))
_BATCH_TOKEN_BUCKETS = tuple(4**exponent for exponent in range(2, 11))


class ServiceMetrics(ABC):
    """Defines the metrics. A subclass supplies the backend."""

    def __init__(self) -> None:
        create = self._create_recorder
        self.count_requests = create("Counter", "requests", "Requests answered", ("path", "status"))
        self.count_posts = create("Counter", "posts", "Posts in the requests that succeeded", ("pool",))
        self.observe_latency = create(
            "Histogram", "request_seconds", "Time to answer a request", ("path",), _LATENCY_BUCKETS
        )
        self.observe_batch_requests = create(
            "Histogram", "batch_requests", "Requests in a batch", ("pool",), _BATCH_REQUEST_BUCKETS
        )
        self.observe_batch_tokens = create(
            "Histogram", "batch_tokens", "Tokens in a batch", ("pool",), _BATCH_TOKEN_BUCKETS
        )
        self.set_replica_count = create("Gauge", "replicas", "Replicas that are running", ("pool",))

    @abstractmethod
    def _create_recorder(
        self,
        metric_type: MetricType,
        name: str,
        description: str,
        labels: Sequence[str],
        buckets: Sequence[float] = (),
    ) -> Recorder:
        """Register the metric `ray_persona_<name>`, and return the function that records a value."""


class LocalMetrics(ServiceMetrics):
    """Metrics that this process holds and serves at /metrics."""

    def __init__(self) -> None:
        self.registry = prometheus_client.CollectorRegistry()
        super().__init__()

    def _create_recorder(
        self,
        metric_type: MetricType,
        name: str,
        description: str,
        labels: Sequence[str],
        buckets: Sequence[float] = (),
    ) -> Recorder:
        histogram_options = {"buckets": buckets} if buckets else {}
        metric = getattr(prometheus_client, metric_type)(
            f"ray_persona_{name}", description, labels, registry=self.registry, **histogram_options
        )
        method_name = _RECORD_METHODS[metric_type]
        return lambda value, *label_values: getattr(metric.labels(*label_values), method_name)(value)


class ClusterMetrics(ServiceMetrics):
    """Metrics that each node's Ray agent exports: a scrape of /metrics would reach only one ingress."""

    def _create_recorder(
        self,
        metric_type: MetricType,
        name: str,
        description: str,
        labels: Sequence[str],
        buckets: Sequence[float] = (),
    ) -> Recorder:
        from ray.util import metrics

        histogram_options = {"boundaries": list(buckets)} if buckets else {}
        # Ray adds the prefix `ray_`.
        metric = getattr(metrics, metric_type)(
            f"persona_{name}", description, tag_keys=labels, **histogram_options
        )
        record_method = getattr(metric, _RECORD_METHODS[metric_type])

        def record_value(value: float, *label_values: str) -> None:
            if value or metric_type != "Counter":  # Ray rejects an increment of 0
                record_method(value, dict(zip(labels, label_values, strict=True)))

        return record_value
