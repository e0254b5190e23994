"""Prepares shards of posts for training: drops rejected rows, splits off the dev data and validates both."""

import logging
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.datasets.dataset import (
    UNLABELLED,
    LabelledDataset,
    build_no_posts_error,
    count_rejected,
    drop_rejected,
)
from ray_persona.datasets.shards import Shards, compute_digest, concat_posts, count_overlap, mark_held_out
from ray_persona.errors import InputError
from ray_persona.models.architectures import get_network_class
from ray_persona.tasks import Task
from ray_persona.training.recipe import Recipe
from ray_persona.training.statistics import compute_statistics

MIN_PEOPLE = 10
MAX_DEV_POSTS = 200_000  # each worker holds the dev data in memory
MAX_LOGGED_IDS = 10

_log = logging.getLogger(__name__)


def filter_shards(
    dataset: LabelledDataset, shards: Shards, dev_posts: pa.Table | None = None
) -> tuple[Shards, Counter[str]]:
    """Drop the rejected rows. Return the posts, and the counts of what was excluded by reason."""
    rejected_counts = sum(shards.collect(count_rejected), Counter[str]())
    post_shards = shards.map(drop_rejected)
    if not sum(post_shards.collect(lambda shard: len(_filter_labelled(shard)))):
        raise build_no_posts_error(rejected_counts)
    if rejected_counts:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in rejected_counts.items())
        _log.warning("Left out: %s.", reasons)
    labelled_ids = dataset.labelled.labelled_users if dataset.labelled else None
    if labelled_ids and (missing_ids := _find_ids_without_posts(labelled_ids, post_shards, dev_posts)):
        suffix = ", ..." if len(missing_ids) > MAX_LOGGED_IDS else ""
        logged_ids = ", ".join(missing_ids[:MAX_LOGGED_IDS].to_pylist()) + suffix
        _log.warning("%d labelled ids have no posts: %s", len(missing_ids), logged_ids)
        rejected_counts["labelled_id_without_posts"] = len(missing_ids)
    return post_shards, rejected_counts


def split_by_person(
    post_shards: Shards, start_fraction: float, end_fraction: float, seed: int
) -> tuple[Shards, pa.Table]:
    """Return the remaining shards, and the labelled posts that `mark_held_out` selects in each shard."""

    def select_posts(shard: pa.Table, held_out: bool) -> pa.Table:
        is_held_out, is_labelled = np.zeros(len(shard), bool), shard["input"].to_numpy() != UNLABELLED
        is_held_out[is_labelled] = mark_held_out(
            shard.filter(is_labelled), start_fraction, end_fraction, seed
        )
        return shard.filter(is_held_out == held_out)

    remaining_shards = post_shards.map(partial(select_posts, held_out=False))
    return remaining_shards, concat_posts(post_shards.collect(partial(select_posts, held_out=True)))


def require_min_people(post_shards: Shards, min_count: int, remedy: str) -> None:
    """Raise InputError, ending in `remedy`, if fewer than `min_count` people have labelled posts."""
    count = sum(
        post_shards.collect(lambda shard: pc.count_distinct(_filter_labelled(shard)["person"]).as_py())
    )
    if count < min_count:
        raise InputError(
            f"The data has {count} people (or distinct posts, if it has no users), but splitting it needs "
            f"at least {min_count}. {remedy}"
        )


def prepare_training_data(
    recipe: Recipe, post_shards: Shards, dev_posts: pa.Table | None
) -> tuple[Recipe, Shards, pa.Table]:
    """Return `recipe` with its statistics and digests, the training posts, and the dev posts.

    If `dev_posts` is None, they are split off `post_shards`.
    """
    settings = recipe.settings
    if dev_posts is None:
        require_min_people(post_shards, MIN_PEOPLE, "Add data, or pass separate dev data with --dev.")
        dev_fraction = min(settings.dev_share, MAX_DEV_POSTS / sum(post_shards.collect(len)))
        post_shards, dev_posts = split_by_person(post_shards, 0, dev_fraction, settings.seed)
    labelled_shards = post_shards
    if recipe.teachers:
        # A teacher was tuned on the dev posts, so its scores for them would leak into the student.
        is_leaked = (pc.field("input") == UNLABELLED) & pc.field("text").isin(pc.unique(dev_posts["text"]))
        post_shards = post_shards.map(lambda shard: shard.filter(~is_leaked))
        labelled_shards = post_shards.map(_filter_labelled)
    network_class = get_network_class(recipe.architecture)
    statistics = compute_statistics(labelled_shards, network_class, recipe.task, settings)
    _require_label_variance(recipe.task, statistics.compute_label_scale()[1])
    overlap = count_overlap(labelled_shards, dev_posts)
    if any(overlap.values()):
        _log.warning("The training and dev data share %(people)d people and %(texts)d texts.", overlap)
    data_counts = {
        "training_posts": statistics.counts["posts"],
        "training_users": statistics.counts["users"],
        "unlabelled_posts": sum(post_shards.collect(len)) - statistics.counts["posts"],
        "teachers": len(recipe.teachers),
        "dev_posts": len(dev_posts),
        "dev_users": pc.count_distinct(dev_posts["user_id"]).as_py(),
        **{f"{unit}_in_both_training_and_dev": count for unit, count in overlap.items()},
        **recipe.data_counts,
    }
    digests = [*post_shards.collect(compute_digest), compute_digest(dev_posts)]
    recipe = replace(recipe, statistics=statistics, digests=digests, data_counts=data_counts)
    return recipe, post_shards, dev_posts


def _require_label_variance(task: Task, deviations: np.ndarray) -> None:
    constant_targets = [
        target for target, deviation in zip(task.targets, deviations, strict=True) if deviation < 1e-7
    ]
    # All posts of a rare label or class may be in the dev split.
    if constant_targets and (task.labelled_by == "user" or len(constant_targets) == len(deviations)):
        raise InputError(
            f"These targets are constant in the training data: {', '.join(constant_targets)}. "
            "Add data with other values, or choose other columns with --target."
        )


def _filter_labelled(posts: pa.Table) -> pa.Table:
    return posts.filter(pc.field("input") != UNLABELLED)


def _find_ids_without_posts(user_ids: set[str], post_shards: Shards, dev_posts: pa.Table | None) -> pa.Array:
    missing_ids = sorted_ids = pa.array(sorted(user_ids), pa.string())

    def find_present_ids(posts: pa.Table) -> pa.Array:
        return sorted_ids.filter(pc.is_in(sorted_ids, posts["user_id"]))

    dev_ids = [find_present_ids(dev_posts)] if dev_posts else []
    for present_ids in (*post_shards.collect(find_present_ids), *dev_ids):
        missing_ids = missing_ids.filter(pc.invert(pc.is_in(missing_ids, present_ids)))
    return missing_ids
