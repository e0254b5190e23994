"""Sequence classifiers in the format of `transformers`, from the Hugging Face Hub or a directory."""
