"""Runs the teachers of a distillation, and labels the posts of a run that has no labelled data."""

import hashlib
import io
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ray_persona.arrays import compute_run_ids, find_run_offsets, get_column, hash_strings
from ray_persona.datasets.cases import Cases
from ray_persona.datasets.shards import replace_labels
from ray_persona.errors import InputError
from ray_persona.inference.predictor import Predictor
from ray_persona.inference.preprocessing import convert_masked_texts
from ray_persona.models.config import ModelSource, format_model_source, read_config
from ray_persona.models.serialization import load_model
from ray_persona.storage.location import Location
from ray_persona.tasks import Classes, Task
from ray_persona.training.recipe import Recipe


def check_teacher(teacher: ModelSource, task: Task) -> None:
    """Raise InputError unless `teacher` predicts every target of `task`, and no class that `task` lacks."""
    config = read_config(teacher)
    targets, teacher_targets = set(task.targets), set(config.targets)
    has_targets = targets == teacher_targets if isinstance(task, Classes) else targets <= teacher_targets
    if config.task != task.name or not has_targets:
        raise InputError(
            f"--teacher {format_model_source(teacher)} predicts {config.task} ({', '.join(config.targets)}), "
            f"but this run trains {task.name} ({', '.join(task.targets)}). "
            "Use a teacher with the same task and targets."
        )


def compute_soft_labels(inputs: pa.Array, recipe: Recipe, device: str) -> np.ndarray:
    """Average the teachers' scores. A teacher that is listed twice runs once and has double weight."""
    scores: dict[str, np.ndarray] = {}
    for teacher in recipe.teachers:
        if str(teacher) not in scores:
            scores[str(teacher)] = _score_with_teacher(teacher, inputs, recipe.task, device)
    return np.mean([scores[str(teacher)] for teacher in recipe.teachers], axis=0)


def average_thresholds(teachers: Sequence[ModelSource], task: Task) -> list[float]:
    """Average the teachers' thresholds for each target of `task`."""
    thresholds = []
    for config in map(read_config, teachers):
        by_target = dict(zip(config.targets, config.calibration.thresholds or (), strict=False))
        thresholds.append([by_target.get(target, 0.5) for target in task.targets])
    return np.mean(thresholds, axis=0).tolist()


def split_into_chunks(posts: pa.Table, task: Task, chunk_size: int) -> list[tuple[int, int]]:
    """Return row ranges of about `chunk_size` posts. A per-user task keeps each user in one range."""
    if not task.per_user:
        return list(pairwise([*range(0, len(posts), chunk_size), len(posts)]))
    user_offsets = find_run_offsets(compute_run_ids(posts, "person", "user_id"))
    return list(pairwise([*user_offsets[find_run_offsets(user_offsets // chunk_size)].tolist(), len(posts)]))


def label_posts(posts: pa.Table, recipe: Recipe, cache_directory: Location, device: str = "cpu") -> pa.Table:
    """Set each post's labels to the teachers' scores for it or, for a per-user task, for its user.

    The scores are cached by content, so a resumed run gets exactly the same labels without the teachers.
    """
    digest = hashlib.sha256(hash_strings(get_column(posts, "text")).tobytes())
    digest.update(compute_run_ids(posts, "person", "user_id").tobytes())
    digest.update(
        repr(([read_config(model).fingerprint for model in recipe.teachers], recipe.task.targets)).encode()
    )
    cache_file = cache_directory / f"{digest.hexdigest()[:32]}.npy"
    if cache_file.exists():
        return replace_labels(posts, np.load(io.BytesIO(cache_file.read_bytes())))
    cases = Cases.from_posts(posts, recipe.task)
    labels = compute_soft_labels(cases.predictor_inputs, recipe, device)
    if recipe.task.per_user:
        labels = np.repeat(labels, cases.post_counts, axis=0)
    np.save(buffer := io.BytesIO(), labels)
    cache_file.write_bytes(buffer.getvalue())
    return replace_labels(posts, labels)


def _score_with_teacher(teacher: ModelSource, inputs: pa.Array, task: Task, device: str) -> np.ndarray:
    predictor = Predictor(load_model(teacher), "auto", device)
    scores = predictor.score(convert_masked_texts(inputs, predictor.config.text_form)).raw
    return scores[:, [predictor.task.targets.index(target) for target in task.targets]]
