"""`score`: compute the post scores and user profiles of a corpus."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import date
from os import PathLike
from typing import Any, Literal

from ray_persona.corpus.columns import format_names
from ray_persona.corpus.frames import convert_frame, is_frame
from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.redaction import redact_input_values
from ray_persona.errors import InputError
from ray_persona.inference.api import ModelArgument, get_model_sources, resolve_languages
from ray_persona.models.transformer.files import fetch_encoder
from ray_persona.options.base import check_keywords
from ray_persona.profiles.metadata import UserMetadata
from ray_persona.progress import ProgressCallback, ignore_progress
from ray_persona.runtime.session import RayOptions, start_session
from ray_persona.scoring.job import ScoringJob, add_group_columns
from ray_persona.scoring.options import ScoreOptions
from ray_persona.scoring.output import OUTPUT_FLAG
from ray_persona.scoring.pipeline import Executor, Pipeline
from ray_persona.scoring.reuse import ScoreCache
from ray_persona.scoring.sources import FileSource, PostSource, TableSource
from ray_persona.storage.location import Location
from ray_persona.storage.lock import lock_output_directory
from ray_persona.storage.retry import convert_storage_errors, retry_storage_errors
from ray_persona.text.languages import LanguagesArgument


@check_keywords
def score(
    source: Any,
    out: str | PathLike[str],
    *,
    model: ModelArgument | None = (),
    precision: Literal["auto", "fp32"] = "auto",
    languages: LanguagesArgument = None,
    overwrite: bool = False,
    reuse: str | PathLike[str] | None = None,
    norms: str | PathLike[str] | None = None,
    period: Literal["day", "week", "month", "year"] | None = None,
    group_by: str | Sequence[str] | None = (),
    metadata: Any = None,
    metadata_id_column: str | None = None,
    embeddings: bool = False,
    pseudonymise: bool = False,
    groups_only: bool = False,
    shard_size: int | None = None,
    gpu_share: float = 1,
    format: str | None = None,
    encoding: str = "utf-8",
    column_names: str | Sequence[str] = (),
    user_column: str | None = None,
    text_column: str | None = None,
    id_column: str | None = None,
    time_column: str | None = None,
    date_order: Literal["dmy", "mdy"] | None = None,
    keep: str | Sequence[str] = (),
    no_users: bool = False,
    keep_repeats: bool = False,
    keep_deleted: bool = False,
    where: str | Sequence[str] | Mapping[str, object] = (),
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
    """Score a corpus, and write the post scores and user profiles to `out` as Parquet tables.

    Repeating a call resumes an interrupted run, and returns immediately for a finished one.

    Args:
        source: A path, glob or URI, a list of them, a pandas or polars DataFrame, an Arrow table, a
            `datasets.Dataset` or a Ray Dataset.
        out: The output directory, on a local disk or in object storage.
        model: A starter's name, a model directory, "ORG/REPOSITORY[@REVISION]" on the Hugging Face Hub, a
            dictionary file or "lexicon", each with an optional "NAME=" prefix; the result of `load`; or a
            list of them. The default is all starters. The `precision` and `norms` of this call replace those
            of `load`.
        precision: "fp32", or "auto" for 16 or 8 bits where that is faster.
        languages: The codes of the languages to score, or "any". The default is each model's own.
        overwrite: Replace a different run in `out`, once the new one is complete.
        reuse: The output directory of an earlier run, whose scores are not computed again.
        norms: The output directory of an earlier run, whose users are the reference for percentiles.
        period: Also write a row per user and period.
        group_by: Also compare the groups in this column. Several columns are crossed.
        metadata: A table with a row per user: a path, a DataFrame or an Arrow table. Its columns are
            copied to the user profiles, and `group_by` may name them.
        metadata_id_column: The column of `metadata` with the user ids. The default is to detect it.
        embeddings: Also write each post's vectors.
        pseudonymise: Replace ids by hashes keyed with $RAY_PERSONA_KEY, and truncate times to the day.
        groups_only: Write no row about a person, and no group of fewer than ten users.
        shard_size: The approximate maximum number of posts in a shard, the unit of work and of resuming.
        gpu_share: With `gpu`, the fraction of a GPU that each worker reserves.
        format: The input format, such as "csv" or "reddit". The default is to detect it.
        encoding: The encoding of text files.
        column_names: The columns of a table without a header row.
        user_column: The column with a post's author. This and the next three are detected by default.
        text_column: The column with a post's text.
        id_column: The column with a post's id. "" generates ids from the file name and row.
        time_column: The column with a post's time. "" reads no times.
        date_order: The order of day and month in dates such as 03/04/2020.
        keep: Input columns to copy to the scored posts.
        no_users: Score posts only, and write no user profiles.
        keep_repeats: Also score a user's exact repeats of their own posts.
        keep_deleted: Also score the posts that the input marks as deleted later.
        where: Row filters, as "COLUMN=VALUE", "COLUMN!=VALUE" or a mapping from column to value.
        since: Score only posts at or after this UTC date or time.
        until: Score only posts before this UTC date or time.
        only_users: A file of the user ids to score, one per line.
        sample: The fraction of the users to score.
        min_posts: Score only users with at least this many posts.
        max_unparseable: Fail if a larger fraction of the rows cannot be parsed.
        address: The Ray cluster to join from one of its nodes: "HOST:PORT" of its head, or "auto".
        workers: The number of workers. The default is one per GPU, or one per core.
        gpu: Run the models on GPUs.
        verbose: Show Ray's messages and the workers' output.
        progress: A function that receives a `Progress` event as each stage advances.

    Returns:
        The content of `run.json`: the run's counts, reliability, models and options.

    Raises:
        InputError: The input or an option is invalid.
        RunError: The run failed for another known reason, such as a full disk.
    """
    arguments = locals() | {
        "model": get_model_sources(model),
        "languages": resolve_languages(model, languages),
        "metadata": metadata if isinstance(metadata, str | PathLike) else None,
    }
    ray_options, options = RayOptions.from_arguments(arguments), ScoreOptions.from_arguments(arguments)
    read_options = ReadOptions.from_arguments(arguments)
    output_directory = Location.from_path(out)
    if options.gpu_share < 1 and not ray_options.gpu:
        raise InputError(f"--gpu-share {options.gpu_share} needs --gpu. Add --gpu, or remove --gpu-share.")
    with redact_input_values(options.is_private), convert_storage_errors(), ExitStack() as stack:
        user_metadata = _read_metadata(metadata, options, read_options)
        read_options = add_group_columns(read_options, options, user_metadata)
        post_source: PostSource
        if _is_instance(source, "ray.data", "Dataset"):
            from ray_persona.scoring.executor import open_ray_dataset

            stack.enter_context(start_session(ray_options))
            post_source = open_ray_dataset(source, read_options)
        else:
            post_source = retry_storage_errors(
                lambda: _open_source(source, read_options, output_directory, options.metadata)
            )
        job = ScoringJob.create(
            post_source, output_directory, read_options, options, user_metadata, gpu=ray_options.gpu
        )
        record = _run_job(job, post_source, user_metadata, ray_options, progress or ignore_progress)
        if options.is_private:
            _warn_about_other_files(job)
        return record


def _read_metadata(source: Any, options: ScoreOptions, read_options: ReadOptions) -> UserMetadata | None:
    if source is None:
        if options.metadata_id_column:
            raise InputError("--metadata-id-column needs --metadata. Add --metadata, or remove the option.")
        return None
    if read_options.no_users:
        raise InputError("--metadata needs users and is incompatible with --no-users. Remove one of them.")
    return retry_storage_errors(
        lambda: UserMetadata.read(
            source,
            options.metadata_id_column,
            user_column=read_options.user_column,
            encoding=read_options.encoding,
        )
    )


def _open_source(
    source: Any, read_options: ReadOptions, output_directory: Location, metadata_path: str | None
) -> PostSource:
    if is_frame(source):
        return TableSource.from_table(convert_frame(source), read_options)
    paths = source if isinstance(source, list | tuple) else [source]
    for path in paths:
        if not isinstance(path, str | PathLike | Location):
            raise InputError(
                "source must be paths, a pandas or polars DataFrame, an Arrow table, a datasets.Dataset or "
                f"a Ray Dataset, got {type(path).__name__}."
            )
    return FileSource(paths, read_options, output_directory, metadata_path)


def _run_job(
    job: ScoringJob,
    source: PostSource,
    metadata: UserMetadata | None,
    ray_options: RayOptions,
    progress: ProgressCallback,
) -> dict[str, Any]:
    """Run or resume `job`, and return its record. Ray starts after all checks, and only if work remains."""
    start_time, output = time.time(), job.output
    record = output.find_finished_record(overwrite=job.options.overwrite)
    if record and not output.has_work_files():
        return record
    with lock_output_directory(output.directory, OUTPUT_FLAG) as check_lock:
        if record := output.find_finished_record(overwrite=job.options.overwrite):
            output.delete_work_files()
            return record
        if not output.is_committed():
            cache = ScoreCache.from_finished_run(job.options.reuse, job) if job.options.reuse else None
            with _start_executor(job, source, ray_options) as executor:
                output.begin_run()
                if metadata and job.metadata and not job.metadata_file.exists():
                    job.metadata.write_rows(job.metadata_file, metadata, job.pseudonymizer)
                if not cache and (migrated_run := output.get_migrated_run()):
                    cache = ScoreCache.from_migrated_run(*migrated_run)
                Pipeline(job, source, cache, executor, progress).run(start_time)
        check_lock()
        return output.publish()


@contextmanager
def _start_executor(job: ScoringJob, source: PostSource, ray_options: RayOptions) -> Iterator[Executor]:
    for model_source in job.model_sources:
        fetch_encoder(model_source)
    with start_session(ray_options) as session:
        from ray_persona.scoring.executor import RayExecutor

        yield RayExecutor(job, source, session, ray_options)


def _warn_about_other_files(job: ScoringJob) -> None:
    if names := job.output.list_other_files():
        logging.getLogger(__name__).warning(
            "%s also holds files that are not part of this run: %s. "
            "They may identify users; remove them before you share the directory.",
            job.output.directory,
            format_names(names, 10),
        )


def _is_instance(value: Any, module_name: str, class_name: str) -> bool:
    """Check the type of `value` without importing `module_name`."""
    return module_name in sys.modules and isinstance(value, getattr(sys.modules[module_name], class_name))
