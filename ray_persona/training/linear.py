"""Fits the baselines that are linear in fixed features, with scikit-learn's and SciPy's solvers."""

import warnings
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from scipy import sparse
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression, Ridge

from ray_persona.arrays import get_column
from ray_persona.datasets.shards import Shards, get_label_matrix
from ray_persona.tasks import Classes, Task, Traits
from ray_persona.training.calibration import Validator
from ray_persona.training.checkpoint import CheckpointStore

# L2 penalties in search order, for features that are scaled to a total variance of 1.
PENALTIES = (100, 30, 10, 3, 1, 0.3, 0.1, 0.03, 0.01)
EXAMPLES_PER_CHUNK = 4096
MAX_LBFGS_ITERATIONS = 200

Matrix = Any  # a dense NumPy array or a SciPy CSR array


def fit_linear(
    network: Any, example_shards: Shards, validator: Validator, checkpoint_store: CheckpointStore
) -> list[dict]:
    """Fit `network.head` with the penalty that has the lowest dev loss. Return an entry per penalty tried."""
    shards = (example_shards[index] for index in range(len(example_shards)))
    shard_arrays = [_compute_case_features(network, shard) for shard in shards if len(shard)]
    features, labels, case_weights = (_stack_rows(list(arrays)) for arrays in zip(*shard_arrays, strict=True))
    dev_features = _compute_features(network, validator.examples.inputs)
    total_variance = (features * features).mean(axis=0).sum() - np.square(features.mean(axis=0)).sum()
    feature_scale = np.sqrt(max(total_variance, 1e-12))
    features = features / feature_scale
    settings, is_regression = validator.recipe.settings, isinstance(validator.task, Traits)
    penalties = [settings.penalty] if settings.penalty else PENALTIES
    has_soft_labels = validator.recipe.is_labelled_by_teachers and not is_regression
    parameters = np.zeros((labels.shape[1], features.shape[1] + 1))  # the last column is the intercept
    history: list[dict] = []
    for penalty in penalties:
        if has_soft_labels or isinstance(validator.task, Classes):
            parameters = _fit_all_targets(features, labels, case_weights, penalty, validator.task, parameters)
        else:
            solutions = (
                _fit_target(features, column, case_weights, penalty, is_regression) for column in labels.T
            )
            parameters = np.array([np.append(*solution) for solution in solutions])
        weight, bias = parameters[:, :-1] / feature_scale, parameters[:, -1]
        result = validator.validate(dev_features @ weight.T + bias)
        if all(result.loss < entry["dev_loss"] for entry in history):
            network.head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
        history.append({"penalty": penalty, "dev_loss": result.loss, "dev_metric": result.primary_metric})
        checkpoint_store.write_progress(len(history), len(penalties), history[-1])
        if len(history) > 3 and history[-1]["dev_loss"] > history[-2]["dev_loss"] > history[-3]["dev_loss"]:
            break
    return history


def _compute_features(network: Any, inputs: pa.Array) -> Matrix:
    offsets = range(0, len(inputs), EXAMPLES_PER_CHUNK)
    return _stack_rows(
        [network.extract_features(inputs.slice(offset, EXAMPLES_PER_CHUNK)) for offset in offsets]
    )


def _compute_case_features(network: Any, examples: pa.Table) -> tuple[Matrix, np.ndarray, np.ndarray]:
    """Return each case's features, labels and weight. Like its score, its features are its examples' mean."""
    case_indices = get_column(examples, "case_index").to_numpy()
    fractions = get_column(examples, "case_fraction").to_numpy().astype(np.float32)
    coordinates = case_indices.astype(np.int32), np.arange(len(case_indices), dtype=np.int32)
    averaging_matrix = sparse.csr_array((fractions, coordinates))
    first_examples = examples.take(np.unique(case_indices, return_index=True)[1])
    return (
        averaging_matrix @ _compute_features(network, get_column(examples, "input")),
        get_label_matrix(first_examples, len(network.task.targets)),
        get_column(first_examples, "weight").to_numpy(),
    )


def _stack_rows(matrices: list[Matrix]) -> Matrix:
    return sparse.vstack(matrices, format="csr") if sparse.issparse(matrices[0]) else np.concatenate(matrices)


def _fit_all_targets(
    features: Matrix, labels: np.ndarray, weights: np.ndarray, penalty: float, task: Task, initial: np.ndarray
) -> np.ndarray:
    """Minimize the task's cross-entropy from the `initial` parameters. scikit-learn takes no soft labels."""
    label_tensor, weight_tensor = torch.tensor(labels), torch.tensor(weights, dtype=torch.float64)

    def compute_loss_and_gradient(flat_parameters: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = flat_parameters.reshape(initial.shape)
        coefficients = parameters[:, :-1]
        logits = features @ coefficients.T.astype(features.dtype) + parameters[:, -1]
        outputs = torch.tensor(logits, requires_grad=True)
        loss = task.compute_loss(outputs, label_tensor).double() @ weight_tensor
        residuals = torch.autograd.grad(loss, outputs)[0].numpy().astype(features.dtype)
        gradient = np.column_stack(
            [(features.T @ residuals).T + penalty / 4 * coefficients, residuals.sum(0)]
        )
        return loss.item() + penalty / 8 * np.square(coefficients).sum(), gradient.ravel()

    options = {"maxiter": MAX_LBFGS_ITERATIONS, "ftol": 1e-6}
    result = minimize(
        compute_loss_and_gradient, initial.ravel(), jac=True, method="L-BFGS-B", options=options
    )
    return result.x.reshape(initial.shape)


def _fit_target(
    features: Matrix, labels: np.ndarray, weights: np.ndarray, penalty: float, is_regression: bool
) -> tuple[np.ndarray, float]:
    """Return the coefficients and the intercept for one target."""
    has_label = ~np.isnan(labels)
    if not has_label.all():
        features, labels, weights = features[has_label], labels[has_label], weights[has_label]
    if is_regression:
        ridge = Ridge(alpha=penalty).fit(features, labels, weights)
        return ridge.coef_, ridge.intercept_
    if labels.min() == labels.max() or not features.shape[1]:  # predict the smoothed base rate
        return np.zeros(features.shape[1]), np.log((labels.sum() + 0.5) / ((1 - labels).sum() + 0.5))
    solver_options = {"solver": "liblinear", "dual": True, "tol": 0.05} if sparse.issparse(features) else {}
    classifier = LogisticRegression(alpha=penalty / 4, max_iter=2000, random_state=0, **solver_options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*'(liblinear|dual)' was deprecated", FutureWarning)
        classifier.fit(features, labels > 0.5, weights)
    return classifier.coef_[0], classifier.intercept_[0]
