"""`train` and `crossval`."""

import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from os import PathLike
from typing import Any, Literal

import pyarrow as pa

from ray_persona.corpus.frames import materialize_input
from ray_persona.datasets.dataset import DataArgument, read_into_memory
from ray_persona.datasets.shards import Shards
from ray_persona.errors import InputError
from ray_persona.evaluation.metrics import PredictionsByPrefix, compute_metrics, concat_folds, predict_cases
from ray_persona.inference.api import ModelArgument, Scorer, get_model_sources
from ray_persona.models.config import ModelConfig, ModelSource
from ray_persona.models.serialization import CONFIG_FILE
from ray_persona.options.base import as_tuple, check_keywords
from ray_persona.progress import ProgressCallback, ignore_progress
from ray_persona.storage.location import Location
from ray_persona.storage.lock import lock_output_directory
from ray_persona.tasks import TaskName
from ray_persona.training.checkpoint import CheckpointStore
from ray_persona.training.command import build_training_command
from ray_persona.training.fitting import FitResult, TrainingRun
from ray_persona.training.options import CrossvalOptions, TrainOptions
from ray_persona.training.output import (
    open_checkpoint_store,
    publish_model,
    read_finished_record,
    resolve_model_name,
)
from ray_persona.training.plan import TrainingPlan
from ray_persona.training.preparation import (
    MIN_PEOPLE,
    filter_shards,
    prepare_training_data,
    require_min_people,
    split_by_person,
)
from ray_persona.training.recipe import Recipe

TEACHER_CACHE_DIRECTORY = "teacher-scores"  # in the checkpoint directory


@check_keywords
def train(
    architecture: str,
    data: DataArgument = (),
    out: str | PathLike[str] | None = None,
    *,
    name: str | None = None,
    dev: DataArgument = (),
    teacher: ModelArgument = (),
    unlabelled: DataArgument = (),
    about: str | None = None,
    overwrite: bool = False,
    task: TaskName | None = None,
    config: str | PathLike[str] | None = None,
    set: Mapping[str, Any] | Sequence[str] = (),
    init: ModelSource | Scorer | None = None,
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
    address: str | None = None,
    workers: int | None = None,
    gpu: bool = False,
    verbose: bool = False,
    progress: ProgressCallback | None = None,
) -> dict[str, Any]:
    """Train and calibrate a model, as `ray-persona train` does.

    Repeating a call resumes an interrupted run, or returns the result of a finished one.

    Args:
        architecture: "c2w2s4pt", "trignet", "su4mlc", "ngram" or "encoder".
        data: Labelled files, directories, globs or URIs, or a pandas DataFrame or an Arrow table.
            Without it, the model learns only the scores of `teacher` for `unlabelled`.
        out: The model directory to write: a path or a URI. It is required.
        name: The prefix of the model's output columns. The default is the name of `out`.
        dev: Labelled data for early stopping and calibration. By default, it is split off `data`.
        teacher: Models to distil: starters' names, directories, classifiers on the Hub or loaded models.
        unlabelled: Posts for the teachers to score, as paths or a table.
        about: A description of the data and its licence, for the model card.
        overwrite: Replace a finished model, or a different unfinished run, in `out`.
        task: "traits", "types", "labels" or "classes". By default, the architecture and `data` decide.
        config: A YAML file of the architecture's settings.
        set: Settings that override `config`: a dict, or "KEY=VALUE" strings whose values are YAML.
        init: The model whose weights training starts from: a starter's name, a directory, a loaded model,
            or for "encoder" a classifier on the Hub.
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
        address: The Ray cluster to join: "HOST:PORT" or "auto". By default, Ray starts on this machine.
        workers: The number of training workers. The default is one per GPU with `gpu`, and otherwise 1.
        gpu: Train on GPUs.
        verbose: Show Ray's logs and the workers' output.
        progress: Called about twice a second with a `Progress` whose stage is "training". Its metrics
            are the latest `epoch`, `loss`, `dev_loss` and `dev_metric`, where they exist. Without `data`, the
            stage "teacher" comes first.

    Returns:
        The content of the model's `metrics.json`.

    Raises:
        InputError: An argument or the data is invalid, or `out` is in use.
    """
    arguments = locals()
    if out is None:
        raise InputError("out is missing. Pass the model directory to write.")
    directory = Location.from_path(out)
    with (
        materialize_input(data) as inputs,
        materialize_input(dev) as dev_inputs,
        materialize_input(unlabelled) as unlabelled_inputs,
    ):
        options = TrainOptions.from_arguments(
            arguments | {"dev": dev_inputs, "unlabelled": unlabelled_inputs}
        )
        name, teachers = resolve_model_name(options.name, directory), get_model_sources(options.teacher)
        _check_data_arguments(bool(inputs := as_tuple(inputs)), options)
        plan = TrainingPlan.from_arguments(arguments, inputs, name, teachers, options.unlabelled)
        return _run_training(plan, options, directory, progress or ignore_progress)


@check_keywords
def crossval(
    architecture: str,
    data: DataArgument,
    *,
    folds: int = 5,
    work_dir: str | PathLike[str] | None = None,
    overwrite: bool = False,
    task: TaskName | None = None,
    config: str | PathLike[str] | None = None,
    set: Mapping[str, Any] | Sequence[str] = (),
    init: ModelSource | Scorer | None = None,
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
    address: str | None = None,
    workers: int | None = None,
    gpu: bool = False,
    verbose: bool = False,
    progress: ProgressCallback | None = None,
) -> dict[str, Any]:
    """Cross-validate an architecture, as `ray-persona crossval` does.

    Each fold is predicted by a model that is trained on the others. The metrics pool all predictions.

    Args:
        architecture: "c2w2s4pt", "trignet", "su4mlc", "ngram" or "encoder".
        data: Labelled files, directories, globs or URIs, or a pandas DataFrame or an Arrow table.
        folds: The number of folds.
        work_dir: A directory for `result.json` and for checkpoints, from which a repeated call resumes. On a
            cluster it must be in shared storage. The default is a temporary directory.
        overwrite: Replace the folds of a different run in `work_dir`.
        task: "traits", "types", "labels" or "classes". By default, the architecture and `data` decide.
        config: A YAML file of the architecture's settings.
        set: Settings that override `config`: a dict, or "KEY=VALUE" strings whose values are YAML.
        init: The model whose weights training starts from: a starter's name, a directory, a loaded model,
            or for "encoder" a classifier on the Hub.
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
        address: The Ray cluster to join: "HOST:PORT" or "auto". By default, Ray starts on this machine.
        workers: The number of training workers. The default is one per GPU with `gpu`, and otherwise 1.
        gpu: Train on GPUs.
        verbose: Show Ray's logs and the workers' output.
        progress: As for `train`, with a stage such as "fold 2/5".

    Returns:
        The metrics with their confidence intervals and baselines, as `--json` prints them.

    Raises:
        InputError: An argument or the data is invalid, or `work_dir` is in use.
    """
    arguments = locals()
    options = CrossvalOptions.from_arguments(arguments)
    with materialize_input(data) as inputs, tempfile.TemporaryDirectory() as temporary_directory:
        if not (inputs := as_tuple(inputs)):
            raise InputError("data is empty. Pass labelled files or a table.")
        plan = TrainingPlan.from_arguments(arguments, inputs, name=architecture)
        directory = Location.from_path(options.work_dir or temporary_directory)
        return _run_crossval(plan, options, directory, progress or ignore_progress)


def _check_data_arguments(has_data: bool, options: TrainOptions) -> None:
    if options.unlabelled and not options.teacher:
        raise InputError("--unlabelled needs a teacher to score its posts. Add --teacher MODEL.")
    if not has_data and not options.unlabelled:
        raise InputError("DATA is missing. Pass labelled DATA, or --teacher MODEL with --unlabelled CORPUS.")
    if not has_data and options.dev:
        raise InputError(
            "--dev needs labelled DATA: without it, users of --unlabelled are held out. Remove --dev, and "
            "measure the student on labelled data with `evaluate`."
        )


def _run_training(
    plan: TrainingPlan, options: TrainOptions, directory: Location, progress: ProgressCallback
) -> dict[str, Any]:
    dev_dataset = plan.open_dev_dataset(options.dev) if options.dev else None
    request_digest = plan.compute_request_digest(dev_dataset)
    if not options.overwrite and (finished_record := read_finished_record(directory, request_digest)):
        return finished_record
    command = build_training_command(plan, options)
    with lock_output_directory(directory, "-o") as check_lock:
        checkpoint_store = open_checkpoint_store(directory, options.overwrite)
        dev_posts = read_into_memory(dev_dataset)[0] if dev_dataset else None
        with plan.start_workers(checkpoint_store.directory) as workers:
            shards, rejected_counts = filter_shards(
                plan.dataset, workers.read_shards(plan.dataset), dev_posts
            )
            if plan.recipe.is_labelled_by_teachers:
                require_min_people(shards, MIN_PEOPLE, "Add users to --unlabelled, or pass --no-users.")
                cache_directory = checkpoint_store.directory / TEACHER_CACHE_DIRECTORY
                shards = workers.label_with_teachers(shards, plan.recipe, cache_directory, progress)
            data_counts = {f"left_out,_{reason}": count for reason, count in rejected_counts.items()}
            recipe, shards, dev_posts = prepare_training_data(
                replace(plan.recipe, data_counts=data_counts), shards, dev_posts
            )
            check_lock()
            checkpoint_store.claim(
                recipe.compute_identity(),
                options.overwrite,
                replaces_model=(directory / CONFIG_FILE).exists(),
            )
            record = {"request": request_digest, "about": options.about, "command": command}
            publish = partial(
                publish_model, recipe=recipe, directory=directory, record=record, check_lock=check_lock
            )
            run = TrainingRun(recipe, shards, dev_posts, checkpoint_store, publish)
            (published_record,) = workers.train([run], progress)
        check_lock()
        checkpoint_store.directory.delete()
    return published_record


def _run_crossval(
    plan: TrainingPlan, options: CrossvalOptions, directory: Location, progress: ProgressCallback
) -> dict[str, Any]:
    folds = options.folds
    with lock_output_directory(directory, "--work-dir") as check_lock:
        with plan.start_workers(directory) as workers:
            shards, _ = filter_shards(plan.dataset, workers.read_shards(plan.dataset))
            # Each fold needs MIN_PEOPLE to train on, and two to test on.
            min_people = max(math.ceil(MIN_PEOPLE * folds / (folds - 1)), 2 * folds)
            require_min_people(shards, min_people, f"Add data, or change --folds from {folds}.")
            runs = [_prepare_fold(plan.recipe, shards, index, options, directory) for index in range(folds)]
            configs, predictions = zip(*workers.train(runs, progress), strict=True)
        same_scale = not plan.recipe.settings.standardise
        result = compute_metrics(configs[0], concat_folds(list(predictions)), same_scale=same_scale)
        result["folds"] = folds
        check_lock()
        (directory / "result.json").write_bytes(json.dumps(result, indent=1).encode())
    return result


def _prepare_fold(
    recipe: Recipe, shards: Shards, fold_index: int, options: CrossvalOptions, directory: Location
) -> TrainingRun:
    seed = recipe.settings.seed + 1  # the dev split uses the seed itself
    start_fraction, end_fraction = fold_index / options.folds, (fold_index + 1) / options.folds
    shards, test_posts = split_by_person(shards, start_fraction, end_fraction, seed)
    recipe, shards, dev_posts = prepare_training_data(recipe, shards, None)
    checkpoint_store = CheckpointStore(directory / f"fold-{fold_index + 1}")
    checkpoint_store.claim(recipe.compute_identity(), options.overwrite)
    predict = partial(_predict_fold, test_posts=test_posts, fold_index=fold_index)
    return TrainingRun(recipe, shards, dev_posts, checkpoint_store, predict)


def _predict_fold(
    fit_result: FitResult, *, test_posts: pa.Table, fold_index: int
) -> tuple[ModelConfig, PredictionsByPrefix]:
    return fit_result.model.config, predict_cases(fit_result.predictor, test_posts, fold_index)
