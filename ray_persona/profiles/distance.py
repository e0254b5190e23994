"""The distribution shift of a corpus from a model's training text, over that text's most frequent words."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.models.config import TextSummary
from ray_persona.text.tokenization import Tokens


def count_training_words(tokens: Tokens, training: TextSummary) -> np.ndarray:
    """Count each word of `training`, then all other tokens together, so that no other word is recorded."""
    words = pa.array(training.word_shares, pa.string())
    word_indices = pc.fill_null(pc.index_in(tokens.vocabulary, words), len(words)).to_numpy()
    return np.bincount(word_indices[tokens.ids], minlength=len(words) + 1)


def compute_distance(counts: np.ndarray, mean_words: float, training: TextSummary) -> dict[str, float] | None:
    """Compare the `counts` of `count_training_words` with `training`. Return None for an empty corpus."""
    if not counts.sum():
        return None
    word_frequencies = np.array(list(training.word_shares.values()))
    training_frequencies = np.append(word_frequencies, max(1 - word_frequencies.sum(), 0))
    corpus_frequencies = counts / counts.sum()
    return {
        "divergence": _compute_jensen_shannon(corpus_frequencies, training_frequencies),
        "common_words": float(1 - corpus_frequencies[-1]),
        "training_common_words": float(word_frequencies.sum()),
        "mean_words": mean_words,
        "training_mean_words": training.mean_words,
    }


def _compute_jensen_shannon(first: np.ndarray, second: np.ndarray) -> float:
    """Return the divergence in bits: 0 for equal distributions, 1 for disjoint ones."""
    mixture = (first + second) / 2
    return float(sum(p[p > 0] @ np.log2(p[p > 0] / mixture[p > 0]) for p in (first, second)) / 2)
