"""Detection and reading of the labels that accompany a corpus."""
