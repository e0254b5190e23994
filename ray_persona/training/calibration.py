"""Validates a network on the dev data, and fits its calibration, thresholds and trait estimators there."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.optimize import minimize
from scipy.special import expit, log_softmax

from ray_persona.datasets.cases import Cases
from ray_persona.models.config import AffineTransform, Calibration, TraitEstimator
from ray_persona.models.examples import Examples
from ray_persona.tasks import Classes, Labels, Traits
from ray_persona.tasks.classes import compute_cross_entropy
from ray_persona.tasks.metrics import compute_weighted_mean, divide_safely
from ray_persona.training.recipe import Recipe
from ray_persona.training.teachers import average_thresholds

# Prior strengths, as pseudo-counts of cases. They keep a small dev set from overriding the training data.
SCALE_PRIOR, SHIFT_PRIOR = 2.0, 0.2
MIN_SCALE, MAX_SCALE = 0.1, 5.0
TRUNCATED_POST_COUNTS = (1, 3, 8, 20)  # a per-user model is also calibrated on samples of these sizes


@dataclass(frozen=True)
class ValidationResult:
    """The calibration fitted on the dev data, and the calibrated model's results there."""

    calibration: Calibration
    loss: float  # the mean over cases and targets; the criterion for early stopping
    primary_metric: float


class Validator:
    """The dev data. `outputs` is [examples, targets]; `labels` and `weights` are [cases, targets]."""

    def __init__(self, dev_posts: pa.Table, recipe: Recipe) -> None:
        self.recipe, self.task = recipe, recipe.task
        self.cases = Cases.from_posts(dev_posts, self.task)
        self.examples: Examples = self.cases.build_examples(recipe.settings)
        labels = self.cases.get_scaled_labels(recipe.settings)
        self.labels = np.nan_to_num(labels)  # a missing label has weight 0
        self.weights = self.cases.compute_weights(self.task, recipe.settings)[:, None] * ~np.isnan(labels)
        self._teacher_thresholds = None
        if recipe.is_labelled_by_teachers and isinstance(self.task, Labels):
            self._teacher_thresholds = average_thresholds(recipe.teachers, self.task)

    def validate(self, outputs: np.ndarray) -> ValidationResult:
        """Calibrate the network's `outputs` for `examples`, and compute the loss and the primary metric."""
        outputs, task = outputs.astype(float), self.task
        fit_calibration = {"traits": self._fit_trait_scaling, "classes": self._fit_temperature_scaling}
        calibration = fit_calibration.get(task.name, self._fit_platt_scaling)(outputs)
        scores = self.examples.average(task.compute_scores(calibration.apply(outputs)))
        losses = self._compute_losses(scores)
        if isinstance(task, Labels):
            calibration.thresholds = self._teacher_thresholds or self._fit_thresholds(scores)
        predicted_labels = task.predict_labels(scores, calibration.thresholds)
        metrics = task.compute_metrics(self.labels, scores, predicted_labels, self.weights)
        return ValidationResult(
            calibration,
            loss=float(np.average(losses, weights=self.weights)),
            primary_metric=float(np.ma.masked_invalid(metrics[task.primary_metric]).filled(0.5).mean()),
        )

    def build_truncated_inputs(self) -> dict[int, pa.Array]:
        """Truncate each user's sample to each post count below the median. Per-post models have none."""
        if (post_counts := self.examples.n_posts) is None:
            return {}
        counts = [count for count in TRUNCATED_POST_COUNTS if count < int(np.median(post_counts))]
        return {count: pc.list_slice(self.examples.inputs, 0, count) for count in counts}

    def calibrate(self, outputs: np.ndarray, truncated_outputs: dict[int, np.ndarray]) -> Calibration:
        """Fit the final calibration. `truncated_outputs` are the outputs for `build_truncated_inputs`.

        With fewer posts, outputs have more variance and less signal, so each post count has its own scale.
        """
        calibration = self.validate(outputs).calibration
        if truncated_outputs and (post_counts := self.examples.n_posts) is not None:
            calibrations = {
                count: self._fit_platt_scaling(count_outputs.astype(float), MIN_SCALE / 10)
                for count, count_outputs in truncated_outputs.items()
            }
            calibrations[int(np.median(post_counts))] = calibration
            calibration.by_posts = {
                count: AffineTransform(scale=fitted.scale, shift=fitted.shift)
                for count, fitted in calibrations.items()
            }
        return calibration

    def _compute_losses(self, scores: np.ndarray) -> np.ndarray:
        """Compute [cases, targets] losses, whose mean is the dev loss. The labels may be soft."""
        if isinstance(self.task, Traits):
            return (self.recipe.to_network_scale(scores) - self.recipe.to_network_scale(self.labels)) ** 2
        losses = compute_cross_entropy(self.labels, scores)
        if isinstance(self.task, Classes):
            return losses * len(self.task.targets)
        return losses + compute_cross_entropy(1 - self.labels, 1 - scores)

    def _fit_temperature_scaling(self, outputs: np.ndarray) -> Calibration:
        """Fit one scale for all logits and a shift per class, so that mean probabilities estimate rates.

        A class without dev posts is excluded and has shift 0. A fitted shift would prevent its prediction.
        """
        case_indices, is_present = self.examples.group_indices, self.labels.any(axis=0)
        outputs, labels = outputs[:, is_present], self.labels[case_indices][:, is_present]
        weights = self.weights[case_indices][:, is_present] * self.examples.weights[:, None]
        class_count = outputs.shape[1]

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            scale, shift = parameters[0], parameters[1:]
            log_probabilities = log_softmax(outputs * scale + shift, axis=1)
            residuals = (np.exp(log_probabilities) - labels) * weights
            penalty = (SCALE_PRIOR * (scale - 1) ** 2 + SHIFT_PRIOR * shift @ shift) / 2
            grad_scale = (residuals * outputs).sum() + SCALE_PRIOR * (scale - 1)
            grad_shift = residuals.sum(0) + SHIFT_PRIOR * shift
            return penalty - (labels * log_probabilities * weights).sum(), np.append(grad_scale, grad_shift)

        scale, *present_shifts = minimize(
            compute_loss_and_gradient,
            np.append(1.0, np.zeros(class_count)),
            jac=True,
            bounds=[(MIN_SCALE, MAX_SCALE)] + [(None, None)] * class_count,
        ).x.tolist()
        shifts = np.zeros(len(is_present))
        shifts[is_present] = present_shifts
        return Calibration(scale=[scale] * len(shifts), shift=shifts.tolist())

    def _fit_platt_scaling(self, outputs: np.ndarray, min_scale: float = MIN_SCALE) -> Calibration:
        """Fit a regularised logistic regression of each target on its own output."""
        case_indices, target_count = self.examples.group_indices, outputs.shape[1]
        labels = self.labels[case_indices]
        weights = self.weights[case_indices] * self.examples.weights[:, None]

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            scale, shift = parameters.reshape(2, target_count)
            logits = outputs * scale + shift
            residuals = (expit(logits) - labels) * weights
            loss = ((np.logaddexp(0, logits) - logits * labels) * weights).sum()
            penalty = (SCALE_PRIOR * (scale - 1) ** 2 + SHIFT_PRIOR * shift**2).sum() / 2
            grad_scale = (residuals * outputs).sum(0) + SCALE_PRIOR * (scale - 1)
            grad_shift = residuals.sum(0) + SHIFT_PRIOR * shift
            return loss + penalty, np.concatenate([grad_scale, grad_shift])

        solution = minimize(
            compute_loss_and_gradient,
            np.repeat([1.0, 0.0], target_count),
            jac=True,
            bounds=[(min_scale, MAX_SCALE)] * target_count + [(None, None)] * target_count,
            options={"ftol": 1e-7},
        ).x
        return Calibration(scale=solution[:target_count].tolist(), shift=solution[target_count:].tolist())

    def _fit_trait_scaling(self, outputs: np.ndarray) -> Calibration:
        """Regress traits on users' mean outputs. All traits have one slope, because dev sets are small."""
        labels, predictions = self.recipe.to_network_scale(self.labels), self.examples.average(outputs)
        label_mean, prediction_mean = (
            np.nan_to_num(compute_weighted_mean(values, self.weights)) for values in (labels, predictions)
        )
        slope, r_squared = _fit_pooled_slope(predictions - prediction_mean, labels - label_mean, self.weights)
        slope = float(np.clip(slope, MIN_SCALE, MAX_SCALE))
        # The dev labels' mean is better evidence for the intercept when the model explains more variance.
        shift = r_squared * label_mean - slope * prediction_mean
        means, deviations = self.recipe.label_scale
        calibration = Calibration(
            scale=(slope * deviations).tolist(), shift=(means + shift * deviations).tolist()
        )
        calibration.estimates = self._fit_trait_estimators(calibration.apply(outputs))
        return calibration

    def _fit_trait_estimators(self, scores: np.ndarray) -> list[TraitEstimator]:
        """Split the scores' variance within and between users, and regress the traits on shrunken means."""
        user_means, post_counts = self.examples.average(scores), self.cases.post_counts[:, None]
        user_variances = self.examples.average((scores - user_means[self.examples.group_indices]) ** 2)
        within_variance = (user_variances * post_counts).sum(axis=0) / max((post_counts - 1).sum(), 1)
        total_variance = user_means.var(axis=0)
        between_variance = np.maximum(
            total_variance - within_variance * (1 / post_counts).mean(), total_variance / 10
        )
        variance_ratios = divide_safely(within_variance, between_variance, 0)
        means, deviations = self.recipe.label_scale
        units = np.where(deviations > 0, deviations, 1)
        reliabilities = post_counts / (post_counts + variance_ratios)
        shrunken_means = reliabilities * (user_means - user_means.mean(axis=0))
        centered_labels = self.labels - np.nan_to_num(compute_weighted_mean(self.labels, self.weights))
        slope = max(_fit_pooled_slope(shrunken_means / units, centered_labels / units, self.weights)[0], 0)
        return [
            TraitEstimator(truth_mean=mean, score_mean=mean, slope=slope, half_trust_posts=variance_ratio)
            for mean, variance_ratio in zip(means, variance_ratios, strict=True)
        ]

    def _fit_thresholds(self, scores: np.ndarray) -> list[float]:
        """Set thresholds to half the maximum F1: optimal for calibrated probabilities (Lipton et al., 2014).

        This has far less variance than the best cutoff on the dev data. A label's own F1 optimises macro-F1
        and the pooled F1 optimises micro-F1, so each threshold uses the mean of the two.
        """
        pooled_f1 = _compute_max_f1(scores.ravel(), self.labels.ravel(), self.weights.ravel())
        label_f1s = map(_compute_max_f1, scores.T, self.labels.T, self.weights.T, strict=True)
        return [(pooled_f1 + (label_f1 or pooled_f1)) / 4 or 0.5 for label_f1 in label_f1s]


def _fit_pooled_slope(
    predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """Regress centered `labels` on centered `predictions`. Return the slope (shrunk towards 1) and R²."""
    cross_product, prediction_squares, label_squares = (
        (terms * weights).sum() for terms in (predictions * labels, predictions**2, labels**2)
    )
    if not prediction_squares * label_squares:
        return 1.0, 0.0
    prior = SCALE_PRIOR * prediction_squares / weights.sum()
    slope = (cross_product + prior) / (prediction_squares + prior)
    return slope, max(cross_product, 0) ** 2 / (prediction_squares * label_squares)


def _compute_max_f1(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """Compute the maximum F1 over all thresholds."""
    order = np.argsort(-scores)
    true_positives, predicted_positives = np.cumsum((labels * weights)[order]), np.cumsum(weights[order])
    return float(divide_safely(2 * true_positives, predicted_positives + true_positives[-1], 0).max())
