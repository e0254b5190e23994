"""Throughput benchmarks, as ratios to stock implementations timed in the same run: `python -m benchmarks`."""
