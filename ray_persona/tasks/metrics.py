"""Weighted metrics over [rows, targets] arrays. A missing label has weight 0; a bootstrap uses counts."""

import numpy as np


def divide_safely(numerator: np.ndarray, denominator: np.ndarray, default: float = np.nan) -> np.ndarray:
    """Divide elementwise, with `default` where `denominator` is not positive."""
    result = np.full(np.shape(numerator), default, float)
    return np.divide(numerator, denominator, out=result, where=denominator > 0)


def compute_weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute the mean of each column. It is NaN where all weights are 0."""
    return divide_safely((values * weights).sum(axis=0), weights.sum(axis=0))


def compute_correlation(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute Pearson's r per target. It is 0 for constant scores."""
    labels = labels - compute_weighted_mean(labels, weights)
    scores = scores - compute_weighted_mean(scores, weights)
    covariance = compute_weighted_mean(labels * scores, weights)
    norm = np.sqrt(compute_weighted_mean(labels**2, weights) * compute_weighted_mean(scores**2, weights))
    correlation = divide_safely(covariance, np.where(norm > 1e-12, norm, 0), 0)
    return np.where(weights.any(axis=0), correlation, np.nan)


def count_confusion(labels: np.ndarray, predicted_labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Count true positives, false positives, false negatives and true negatives, as [4, targets]."""
    is_positive = labels > 0.5
    masks = (
        is_positive & predicted_labels,
        ~is_positive & predicted_labels,
        is_positive & ~predicted_labels,
        ~is_positive & ~predicted_labels,
    )
    return np.array([np.einsum("rt,rt->t", mask, weights) for mask in masks])


def compute_f1(
    true_positives: np.ndarray, false_positives: np.ndarray, false_negatives: np.ndarray
) -> np.ndarray:
    """Compute F1 elementwise. It is NaN where all three counts are 0."""
    return divide_safely(2 * true_positives, 2 * true_positives + false_positives + false_negatives)


def compute_auc(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute the area under the ROC curve per target. A tie counts half."""
    areas = []
    for is_positive, target_scores, target_weights in zip(labels.T > 0.5, scores.T, weights.T, strict=True):
        ranks = np.unique(target_scores, return_inverse=True)[1]
        positives = np.bincount(ranks, target_weights * is_positive)
        negatives = np.bincount(ranks, target_weights * ~is_positive)
        concordant_pairs = positives @ (np.cumsum(negatives) - negatives / 2)
        areas.append(divide_safely(concordant_pairs, positives.sum() * negatives.sum()))
    return np.array(areas)
