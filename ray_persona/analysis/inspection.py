"""The findings of `ray-persona inspect`: what `score` would read and reject, and how long it would take."""

import time
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ray_persona.arrays import get_column
from ray_persona.corpus.columns import DERIVED_SUFFIX
from ray_persona.corpus.mapping import require_users
from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.posts import check_unparseable
from ray_persona.corpus.preview import CorpusPreview
from ray_persona.errors import InputError
from ray_persona.text.deduplication import REPEAT, deduplicate_posts
from ray_persona.text.normalization import mask_texts

_EXAMPLE_COUNT = 5
_MAX_TIMED_POSTS = 512
_MAX_TIMED_CHARACTERS = 60_000
_STARTUP_SECONDS = 7  # of Ray and its workers


def summarize_preview(preview: CorpusPreview, options: ReadOptions) -> dict[str, Any]:
    """Extrapolate `preview` to the whole input. The keys are those of `inspect --json`."""
    posts, rejected_counts = preview.posts, dict(preview.rejected.most_common())
    if not options.keep_repeats and not posts["user_id"].null_count:
        posts, repeats = deduplicate_posts(posts)
        if len(repeats):
            rejected_counts[REPEAT] = len(repeats)
    return {
        "files": preview.file_count,
        "bytes": preview.total_bytes,
        "layouts": _group_files_by_layout(preview),
        "exact": preview.is_exact,
        "rows": preview.row_count,
        "rows_sampled": preview.sampled_row_count,
        "posts": round(len(posts) * preview.scale),
        "users": preview.user_count,
        "examples": _build_examples(posts),
        "posts_without_time": posts["created_at"].null_count / max(len(posts), 1),
        "unreadable_times": round(preview.unreadable_times * preview.scale),
        "rejected": {
            reason: {
                "share": count / preview.sampled_row_count,
                "in_sample": count,
                "first": preview.first_rejected.get(reason),
            }
            for reason, count in rejected_counts.items()
        },
        "filtered": preview.filtered / max(preview.sampled_row_count, 1),
        "refusals": _find_input_errors(preview, options),
    }


def estimate_scoring_time(
    preview: CorpusPreview, models: Sequence[str] | None, precision: str
) -> dict[str, Any]:
    """Time `models` on the previewed posts with one thread, and extrapolate to the input and to all cores.

    Without `models`, time the starters, and list any that cannot be loaded under `not_timed`.
    """
    import joblib
    import torch

    from ray_persona.models.config import STARTERS, format_model_source

    torch.set_num_threads(1)
    core_seconds = {"reading": preview.seconds_per_row * preview.row_count}
    load_errors = {}
    for source in models or STARTERS:
        try:
            core_seconds[format_model_source(source)] = _estimate_model_seconds(preview, source, precision)
        except InputError as error:
            if models:
                raise
            load_errors[source] = str(error)
    core_count = joblib.cpu_count()
    return {
        "seconds": _STARTUP_SECONDS + sum(core_seconds.values()) / core_count,
        "cores": core_count,
        "core_seconds": core_seconds,
        "not_timed": load_errors,
    }


def _group_files_by_layout(preview: CorpusPreview) -> list[dict[str, Any]]:
    """Count the files that have each combination of format and column roles."""
    groups: dict[str, dict[str, Any]] = {}
    for file in preview.corpus.files:
        columns = file.mapping.columns
        roles = {
            "user": columns.user,
            "text": " + ".join(columns.text),
            "id": columns.id,
            "time": columns.time,
        }
        roles = {role: name and name.replace(DERIVED_SUFFIX, "") for role, name in roles.items()}
        layout = {"format": file.reader.format, "columns": roles}
        group = groups.setdefault(str(layout), {**layout, "first_file": file.reader.file.name, "files": 0})
        group["files"] += 1
    return list(groups.values())


def _build_examples(posts: pa.Table) -> list[dict[str, Any]]:
    """Return a few posts, with their text masked as it is for the models."""
    sample = _sample_evenly(posts, _EXAMPLE_COUNT)
    examples = sample.select(["user_id", "post_id", "created_at"]).append_column(
        "text", mask_texts(get_column(sample, "text"))
    )
    return [
        post | {"created_at": post["created_at"] and post["created_at"].isoformat()}
        for post in examples.to_pylist()
    ]


def _find_input_errors(preview: CorpusPreview, options: ReadOptions) -> list[str]:
    """Return the message of the InputError that `score` would raise, if any."""
    rejected_counts = {reason: round(count * preview.scale) for reason, count in preview.rejected.items()}
    try:
        check_unparseable(preview.row_count, rejected_counts, options)
        for file in preview.corpus.files:
            require_users(file.mapping, file.reader.column_names, options)
    except InputError as error:
        return [str(error)]
    return []


def _estimate_model_seconds(preview: CorpusPreview, source: str, precision: str) -> float:
    """Estimate the CPU seconds that one model needs for the whole input."""
    from ray_persona.inference.api import load

    scorer = load(source, precision)
    config = scorer.configs[0]
    total_posts = len(preview.posts) * preview.scale
    mean_length = max(preview.posts["text"].nbytes // len(preview.posts), 1)
    timed_count = min(_MAX_TIMED_POSTS, _MAX_TIMED_CHARACTERS // mean_length + 1)
    if config.per_user:
        posts_per_user = config.settings["posts_per_user"]
        timed_count = min(timed_count, posts_per_user)
        total_posts = min(total_posts, preview.user_count * posts_per_user)
    texts = _sample_evenly(preview.posts, 2 * timed_count)["text"].to_pylist()
    score_texts = scorer.profile if config.per_user else scorer.predict
    score_texts(texts[::2][: timed_count // 4 + 1])  # warm-up: the first call builds the kernels
    timed_texts = texts[1::2] or texts
    start_time = time.process_time()
    score_texts(timed_texts)
    return (time.process_time() - start_time) * total_posts / len(timed_texts)


def _sample_evenly(posts: pa.Table, count: int) -> pa.Table:
    count = min(count, len(posts))
    return posts.take([index * len(posts) // count for index in range(count)]) if count else posts
