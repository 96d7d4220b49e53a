"""What a pool shows of its work: Prometheus metrics, and a progress bar."""

from clserve.workers.metrics.collector import Metrics

__all__ = ["Metrics"]
