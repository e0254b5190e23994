"""Text normalization, tokenization, language identification, deduplication and per-user sampling."""
