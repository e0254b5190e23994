"""The word nodes' contribution to the output, and the linear probe that initializes a new network."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ray_persona.arrays import compute_start_offsets
from ray_persona.models.devices import to_device
from ray_persona.models.transformer.stored_names import register_stored_names
from ray_persona.models.trignet.graph import UserGraph

_POST_PENALTY, _WORD_PENALTY = 3.0, 1.5  # L2 penalties, each for features with a total variance of 1


class WordScores(nn.Module):
    """A linear model on each user's TF-IDF, with weights [terms, targets].

    It learns a community's jargon, which a frozen encoder cannot.
    """

    idf: Tensor  # [terms], zero for the row of unknown words

    def __init__(self, term_count: int, target_count: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(term_count, target_count))
        self.register_buffer("idf", torch.zeros(term_count))
        register_stored_names(self, {"idf": "rarity"})

    def forward(self, graphs: Sequence[UserGraph]) -> Tensor:
        """Return the scores [users, targets]."""
        term_ids, offsets, tfidf = self.compute_tfidf(graphs)
        return functional.embedding_bag(term_ids, self.table, offsets, mode="sum", per_sample_weights=tfidf)

    def compute_tfidf(self, graphs: Sequence[UserGraph]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the users' concatenated term ids, each user's offset, and TF-IDF, L2-normalized per user."""
        word_counts = np.array([graph.word_count for graph in graphs])
        post_frequencies = np.concatenate([np.bincount(graph.word_post_edges[0]) for graph in graphs])
        device = self.table.device
        term_ids = to_device(np.concatenate([graph.term_ids for graph in graphs]).astype(np.int64), device)
        user_indices = to_device(np.repeat(np.arange(len(graphs)), word_counts), device)
        offsets = to_device(compute_start_offsets(word_counts), device)
        tfidf = to_device(1 + np.log(post_frequencies, dtype="f4"), device) * self.idf[term_ids]
        norms = tfidf.new_zeros(len(graphs)).index_add_(0, user_indices, tfidf.square()).sqrt()
        return term_ids, offsets, tfidf / norms.clamp(min=1e-6)[user_indices]


def fit_linear_probe(
    head: nn.Linear,
    word_scores: WordScores,
    user_vectors: np.ndarray,
    graphs: Sequence[UserGraph],
    labels: np.ndarray,
    sample_weights: np.ndarray,
) -> None:
    """Fit `head` and `word_scores` by one Newton step of L2-penalized logistic regression from the base rate.

    `user_vectors` is [users, width]. `labels` is [users, targets], with NaN for a missing label.
    """
    from scipy import linalg, sparse

    term_ids, offsets, tfidf = (tensor.cpu().numpy() for tensor in word_scores.compute_tfidf(graphs))
    word_features = sparse.csr_array(
        (tfidf, term_ids, np.append(offsets, len(term_ids))), (len(graphs), len(word_scores.table))
    ).astype(float)
    post_features = user_vectors.astype(float)
    post_gram, word_gram = post_features @ post_features.T, (word_features @ word_features.T).toarray()
    post_scale = _compute_gram_scale(post_gram, _POST_PENALTY)
    word_scale = _compute_gram_scale(word_gram, _WORD_PENALTY)
    gram = post_scale * post_gram + word_scale * word_gram
    for target, target_labels in enumerate(labels.T):
        if len(rows := np.flatnonzero(~np.isnan(target_labels))) < 2:
            continue
        # Solve the dual: there are fewer users than words. The free intercept makes its solution sum to 0.
        system = gram[np.ix_(rows, rows)] + np.diag(1 / sample_weights[rows])
        right_hand_sides = np.c_[target_labels[rows], np.ones(len(rows))]
        label_solution, ones_solution = linalg.solve(system, right_hand_sides, assume_a="pos").T
        intercept = label_solution.sum() / ones_solution.sum()
        base_rate = np.clip(np.average(target_labels[rows], weights=sample_weights[rows]), 0.02, 0.98)
        variance = base_rate * (1 - base_rate)
        coefficients = (label_solution - intercept * ones_solution) / variance
        head.weight[target] = torch.from_numpy(post_scale * (post_features[rows].T @ coefficients))
        word_scores.table[:, target] = torch.from_numpy(word_scale * (word_features[rows].T @ coefficients))
        head.bias[target] = np.log(base_rate / (1 - base_rate)) + (intercept - base_rate) / variance


def _compute_gram_scale(gram: np.ndarray, penalty: float) -> float:
    """Return the factor that normalizes the features' total variance to `1 / penalty`."""
    return 1 / (penalty * max(gram.diagonal().mean() - gram.mean(), 1e-6))
