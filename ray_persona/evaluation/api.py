"""`evaluate`: measures a model on labelled data, in this process and without Ray."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import date
from os import PathLike
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from ray_persona.arrays import compute_run_ids, get_column
from ray_persona.corpus.files import Inputs
from ray_persona.corpus.frames import materialize_input
from ray_persona.corpus.options import LabelOptions, ReadOptions
from ray_persona.datasets.cases import Cases
from ray_persona.datasets.dataset import DataArgument, LabelledDataset, read_into_memory
from ray_persona.datasets.shards import LocalShards, count_overlap, replace_labels, replace_texts
from ray_persona.errors import InputError
from ray_persona.evaluation.metrics import compute_metrics, predict_cases
from ray_persona.evaluation.model_card import record_test_result
from ray_persona.evaluation.options import EvaluateOptions
from ray_persona.inference.api import (
    ModelArgument,
    Scorer,
    get_model_sources,
    read_configs,
    resolve_languages,
)
from ray_persona.inference.batch import PostBatch
from ray_persona.inference.predictor import Predictor
from ray_persona.inference.preprocessing import build_filter_columns, format_model_texts
from ray_persona.models.config import (
    ModelConfig,
    ModelSource,
    format_model_source,
    get_model_revision,
    locate_model,
    resolve_model_source,
)
from ray_persona.models.serialization import load_model
from ray_persona.options.base import check_keywords
from ray_persona.storage.lock import lock_output_directory
from ray_persona.text.languages import LanguagesArgument
from ray_persona.text.normalization import mask_texts
from ray_persona.text.sampling import compute_sample_keys, select_sample_rows

_CLEANED_TEXT_COLUMN = "cleaned_text"  # `text` is masked, for the language filter and the per-user sample


@check_keywords
def evaluate(
    model: ModelSource | Scorer,
    data: DataArgument,
    *,
    trained_on: Inputs = (),
    posts_per_user: int | None = None,
    record: str | None = None,
    precision: Literal["auto", "fp32"] = "auto",
    gpu: bool = False,
    languages: LanguagesArgument = (),
    labels: str | PathLike[str] | None = None,
    target: str | Sequence[str] = (),
    person_column: str | None = None,
    split_by: Literal["person", "id"] = "person",
    format: str | None = None,
    encoding: str = "utf-8",
    user_column: str | None = None,
    text_column: str | None = None,
    id_column: str | None = None,
    time_column: str | None = None,
    date_order: Literal["dmy", "mdy"] | None = None,
    keep: str | Sequence[str] = (),
    no_users: bool = False,
    keep_repeats: bool = False,
    keep_deleted: bool = False,
    column_names: str | Sequence[str] = (),
    where: str | Sequence[str] | dict[str, Any] = (),
    since: str | date | None = None,
    until: str | date | None = None,
    only_users: str | PathLike[str] | None = None,
    sample: float | None = None,
    min_posts: int = 1,
    max_unparseable: float = 0.05,
) -> dict[str, Any]:
    """Measure a model on labelled data, as `ray-persona evaluate` does.

    Args:
        model: A starter's name, a model directory, a classifier on the Hub or a loaded model. A loaded model
            stands for its files: the precision and device are those of this call.
        data: Labelled files, directories, globs or URIs, or a pandas DataFrame or an Arrow table.
        trained_on: Paths of the training data, to count the people and texts that `data` shares with it.
        posts_per_user: Use at most this many posts per user.
        record: Add the result to the model's card under this name.
        precision: "fp32", or "auto" for reduced precision where the hardware supports it.
        gpu: Run the model on a GPU.
        languages: The ISO 639-1 codes of the posts to use, or "any". The default is the model's languages.
        labels: A table of users and their labels, if `data` has no label columns.
        target: The label columns or label names to use. By default, all are used.
        person_column: The column that identifies a person who may have several user ids.
        split_by: The unit of splits and of the bootstrap: the person, or the user id.
        format: The format of the files. By default, it is detected.
        encoding: The encoding of text files.
        user_column: The column of user ids. By default, this and the next three are detected.
        text_column: The column of texts.
        id_column: The column of post ids; "" derives ids from the file name and row number.
        time_column: The column of timestamps; "" reads none.
        date_order: The order of day and month in dates such as 03/04/2020.
        keep: Columns that must be read along with the posts. They do not affect the result.
        no_users: Ignore the user column.
        keep_repeats: Keep a user's exact repeats of their own posts.
        keep_deleted: Keep the posts that the input marks as deleted later.
        column_names: The columns of a table without a header row.
        where: Row filters: "COLUMN=VALUE" or "COLUMN!=VALUE" strings, or a dict of required values.
        since: Use only posts at or after this UTC date or time.
        until: Use only posts before this UTC date or time.
        only_users: A file with the user ids to use, one per line.
        sample: Use only this fraction of the users.
        min_posts: Use only users with at least this many posts.
        max_unparseable: The maximum fraction of rows that may fail to parse.

    Returns:
        The metrics with their confidence intervals and baselines, as `--json` prints them.

    Raises:
        InputError: An argument or the data is invalid, or `record` is set and the model directory is in use.
    """
    arguments = locals()
    read_options, label_options = (
        ReadOptions.from_arguments(arguments),
        LabelOptions.from_arguments(arguments),
    )
    options, source = EvaluateOptions.from_arguments(arguments), get_single_model_source(model, "model")
    (config,) = read_configs([source], resolve_languages(model, languages))
    if options.record and (config.is_external or get_model_revision(source)):
        raise InputError(
            f"--record rewrites a model card, and {format_model_source(source)} is not a directory that "
            "`train` wrote. Omit --record."
        )
    # Locked throughout, so that the result is never recorded for a model that has replaced this one.
    with (
        lock_output_directory(locate_model(source), "MODEL", busy_remedy="omit --record")
        if options.record
        else nullcontext()
    ) as check_lock:
        # Before any data is read, so that an unusable device or an invalid model fails immediately.
        predictor = Predictor(load_model(source), options.precision, "cuda" if options.gpu else "cpu")
        result = _evaluate_predictor(predictor, config, data, options, read_options, label_options)
        if options.record and check_lock:
            check_lock()
            record_test_result(locate_model(source), options.record, result, options.posts_per_user)
    return result


def get_single_model_source(model: ModelArgument, parameter: str) -> ModelSource:
    """Resolve the source of the one model in `model`, which is the value of `parameter`."""
    sources = get_model_sources(model)
    if len(sources) != 1:
        raise InputError(f"{parameter} must be one model, got {len(sources)}. Pass or load a single model.")
    return resolve_model_source(sources[0])


def _evaluate_predictor(
    predictor: Predictor,
    config: ModelConfig,
    data: DataArgument,
    options: EvaluateOptions,
    read_options: ReadOptions,
    label_options: LabelOptions,
) -> dict[str, Any]:
    def read_dataset(data: DataArgument) -> tuple[LabelledDataset, pa.Table, Counter[str]]:
        with materialize_input(data) as inputs:
            dataset = LabelledDataset.open(
                inputs, read_options, label_options, task=config.task, targets=config.targets
            )
            posts, rejected_counts = read_into_memory(replace(dataset, should_mask=False))
        cleaned_texts = get_column(posts, "text")
        posts = replace_texts(posts, mask_texts(cleaned_texts))
        return dataset, posts.append_column(_CLEANED_TEXT_COLUMN, cleaned_texts), rejected_counts

    dataset, posts, rejected_counts = read_dataset(data)
    posts, other_language_counts = _exclude_other_languages(_fill_user_labels(posts, config), config)
    overlap = None
    if options.trained_on:
        _, training_posts, _ = read_dataset(options.trained_on)
        overlap = count_overlap(LocalShards([training_posts]), posts)
    if options.posts_per_user:
        posts = _sample_posts(posts, options.posts_per_user)
    has_reversed_targets = dataset.labelled and dataset.labelled.reversed_targets
    same_scale = not has_reversed_targets and _has_same_scale(config, posts)
    cleaned_texts = get_column(posts, _CLEANED_TEXT_COLUMN)
    posts = replace_texts(posts, format_model_texts(cleaned_texts, config.text_form))
    return compute_metrics(config, predict_cases(predictor, posts), same_scale=same_scale) | {
        "posts": len(posts),
        "left_out": dict(rejected_counts),
        "languages": config.languages,
        "other_language": other_language_counts,
        "precision": predictor.precision,
        "shared_with_training": overlap,
    }


def _has_same_scale(config: ModelConfig, posts: pa.Table) -> bool:
    """Return whether the labels' mean and deviation are near the training labels', so that RMSE applies."""
    if config.is_external or config.settings["standardise"]:  # the scale is unknown
        return False
    labels = np.ma.masked_invalid(Cases.from_posts(posts, config.make_task()).labels)
    deviation = np.mean(config.label_deviations)
    has_similar_mean = np.abs(labels.mean(axis=0) - config.label_means).mean() <= 1.5 * deviation
    return bool(has_similar_mean and 0.4 * deviation <= labels.std(axis=0).mean() <= 2.5 * deviation)


def _fill_user_labels(posts: pa.Table, config: ModelConfig) -> pa.Table:
    """Copy a user's labels to all their rows, so that dropping the labelled row does not lose them."""
    cases = Cases.from_posts(posts, config.make_task())
    return replace_labels(posts, np.repeat(cases.labels, cases.post_counts, axis=0))


def _exclude_other_languages(posts: pa.Table, config: ModelConfig) -> tuple[pa.Table, dict[str, int]]:
    """Keep the posts that `score` would give to the model. Count the others, and the users left with none."""
    user_indices = compute_run_ids(posts, "person", "user_id")
    has_user = posts["user_id"].is_valid().to_numpy()
    masked = get_column(posts, "text")
    model_columns = pa.table(
        {"user_id": user_indices, "_sample_key": compute_sample_keys(masked), **build_filter_columns(masked)}
    )
    is_readable = np.empty(len(posts), bool)
    is_readable[~has_user] = PostBatch([config], model_columns.filter(~has_user), None).readable[config.name]
    if has_user.any():
        user_batch = PostBatch.from_complete_users([config], model_columns.filter(has_user))
        is_readable[has_user] = user_batch.readable[config.name]
    if not is_readable.any():
        raise InputError(
            f"None of the {len(posts):,} labelled posts is in a language of the model {config.name} "
            f"({', '.join(config.languages)}). Pass --languages any to evaluate it on them anyway."
        )
    user_count = len(np.setdiff1d(user_indices[has_user], user_indices[is_readable]))
    return posts.filter(is_readable), {"posts": int((~is_readable).sum()), "users": user_count}


def _sample_posts(posts: pa.Table, posts_per_user: int) -> pa.Table:
    user_indices = compute_run_ids(posts, "person", "user_id")
    rows = select_sample_rows(user_indices, get_column(posts, "text"), posts_per_user)
    return posts.take(np.sort(rows))
