"""Paths, atomic writes, locks and retries, on a local disk or in object storage."""
