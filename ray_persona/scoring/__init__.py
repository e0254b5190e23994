"""Batch scoring: `api` is the entry point, `pipeline` orders the stages, and `executor` runs them on Ray."""
