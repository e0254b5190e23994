"""Metrics with confidence intervals and baselines, and the model card."""
