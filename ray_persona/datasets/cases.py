"""Groups posts into cases: one per user or one per post, depending on what the task labels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ray_persona.arrays import build_list_array, compute_run_ids, find_run_offsets, get_column
from ray_persona.datasets.shards import get_label_matrix
from ray_persona.models.examples import Examples, make_examples
from ray_persona.models.settings import Settings
from ray_persona.tasks import Task, Types
from ray_persona.tasks.metrics import divide_safely

LabelScale = tuple[np.ndarray, np.ndarray]  # the mean and standard deviation of each target


@dataclass(frozen=True)
class Cases:
    """The cases of a table of posts."""

    labels: np.ndarray  # [cases, targets]; NaN where missing
    person_indices: np.ndarray  # [cases]
    input_indices: np.ndarray  # [cases]: the DATA argument that each case came from
    post_counts: np.ndarray  # [cases]
    predictor_inputs: pa.Array  # masked texts; for a per-user task, a list of them per user

    @classmethod
    def from_posts(cls, posts: pa.Table, task: Task) -> Cases:
        """Group `posts`, which must be sorted by person and user."""
        if task.labelled_by == "user":
            case_indices = compute_run_ids(posts, "person", "user_id")
        else:
            case_indices = np.arange(len(posts))
        offsets, post_counts = find_run_offsets(case_indices), np.bincount(case_indices)
        labels, texts = get_label_matrix(posts, len(task.targets)), get_column(posts, "text")
        return cls(
            # A user's labels may be on only one of their rows. A teacher's scores differ between rows.
            labels=average_runs(labels, offsets) if len(offsets) < len(posts) else labels,
            person_indices=compute_run_ids(posts, "person")[offsets],
            input_indices=get_column(posts, "input").to_numpy()[offsets],
            post_counts=post_counts,
            predictor_inputs=build_list_array(texts, post_counts) if task.per_user else texts,
        )

    def __len__(self) -> int:
        return len(self.labels)

    def group_predictor_inputs(self) -> Examples:
        """Map each of `predictor_inputs` to its case, with equal weights within a case."""
        counts = np.ones(len(self), int) if len(self.predictor_inputs) == len(self) else self.post_counts
        case_indices = np.repeat(np.arange(len(self)), counts)
        return Examples(self.predictor_inputs, case_indices, np.repeat(1 / counts, counts))

    def build_examples(self, settings: Settings) -> Examples:
        """Build the network's examples. Their `group_indices` are case indices."""
        groups, examples = self.group_predictor_inputs(), make_examples(self.predictor_inputs, settings)
        weights = examples.weights * groups.weights[examples.group_indices]
        return Examples(examples.inputs, groups.group_indices[examples.group_indices], weights)

    def get_scaled_labels(self, settings: Settings) -> np.ndarray:
        """Return the labels of dev or test cases on the scale of the model's scores."""
        if settings.standardise:
            return self.standardize_labels(self._compute_label_scale)
        return self.labels.astype(float)

    def standardize_labels(self, get_label_scale: Callable[[int], LabelScale]) -> np.ndarray:
        """Standardize the labels of each DATA argument with `get_label_scale(input_index)`."""
        labels = self.labels.astype(float)
        for input_index in np.unique(self.input_indices):
            means, deviations = get_label_scale(input_index)
            mask = self.input_indices == input_index
            labels[mask] = (labels[mask] - means) / np.where(deviations > 0, deviations, 1)
        return labels

    def _compute_label_scale(self, input_index: int) -> LabelScale:
        labels = np.ma.masked_invalid(self.labels[self.input_indices == input_index])
        return labels.mean(axis=0).data, labels.std(axis=0).data

    def compute_weights(self, task: Task, settings: Settings) -> np.ndarray:
        """Compute a weight per case: 1, unless the setting `type_mix` reweights fully labelled users."""
        weights, has_all_labels = np.ones(len(self)), ~np.isnan(self.labels).any(axis=1)
        if settings.type_mix and isinstance(task, Types) and has_all_labels.any():
            weights[has_all_labels] = task.compute_mix_weights(self.labels[has_all_labels], settings.type_mix)
        return weights


def average_runs(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Average the runs of rows that start at `offsets`, ignoring NaN. A constant float32 run stays exact."""
    sums = np.add.reduceat(np.nan_to_num(values).astype(float), offsets)
    return divide_safely(sums, np.add.reduceat(~np.isnan(values), offsets, dtype=int)).astype(values.dtype)
