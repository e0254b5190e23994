"""The content of `run.json`."""

import platform
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import numpy as np

from ray_persona.models.config import ModelConfig, format_model_source, get_model_revision, locate_model
from ray_persona.profiles.distance import compute_distance
from ray_persona.profiles.reliability import compute_reliability, compute_reliability_by_posts
from ray_persona.profiles.run import RUN_FORMAT, RUN_FORMAT_VERSION, TABLE_NAMES, parse_run_id
from ray_persona.profiles.users import STATUSES
from ray_persona.scoring.job import ScoringJob
from ray_persona.scoring.plan import ShardPlan
from ray_persona.scoring.sources import PostSource
from ray_persona.storage.files import read_json
from ray_persona.storage.location import Location

_PACKAGES = ("ray-persona", "ray", "torch", "transformers", "pyarrow")
_MAX_LISTED_INPUTS = 20


def build_run_record(
    job: ScoringJob, source: PostSource, plan: ShardPlan, counts: dict[str, Any], timings: dict[str, Any]
) -> dict[str, Any]:
    """Build the record of a run whose tables are all written."""
    table_root, run_id, output_names = job.output.get_table_root(), job.output.run_id, job.kept_output_names
    file_counts = {
        table: sum(parse_run_id(file) == run_id for file in (table_root / table).list_files())
        for table in TABLE_NAMES
    }
    reliability: dict[str, float | None] = {}
    if job.has_users:
        for config in job.configs:
            reliability |= compute_reliability(config, np.array(counts["moments"][config.name]))
    text_columns = job.kept_text_columns if job.writes_individual_rows else []
    listed_files = [] if job.options.is_private else source.files[:_MAX_LISTED_INPUTS]
    varying_names = counts.get("varying", {})
    group_configs = job.get_group_configs("groups", varying_names) if job.group_keys else []
    return {
        "format": RUN_FORMAT,
        "format_version": RUN_FORMAT_VERSION,
        "id": run_id,
        "finished_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "rows_read": counts["rows"],
        "posts_scored": counts["posts"],
        "users": counts.get("users", 0),
        "rejected": _sort_by_count(counts["rejected"]),
        "posts_cut": max(counts["cut"].values(), default=0),
        "unreadable_times": counts["unreadable_times"],
        "words": counts["words"],
        "languages": _sort_by_count(counts.get("languages", {})),
        **{table: counts[table] for table in job.group_tables},
        "precision": (job.scratch / "precision").read_bytes().decode(),
        "reliability": reliability,
        "models": {
            config.name: _describe_model(config, model_source, counts)
            | {"in_groups": config in group_configs}
            for config, model_source in zip(job.configs, job.model_sources, strict=True)
        },
        "metadata": _describe_metadata(job, counts),
        "group_columns": list(job.group_keys.values()),
        "kept_columns": [*output_names.values(), *job.metadata_group_names.values()],
        "user_columns": job.list_user_columns(varying_names),
        "masked_columns": [*counts["hashed"], *(job.metadata.hashed_names if job.metadata else [])],
        "text_columns": [output_names[job.read_options.kept_columns[name]] for name in text_columns],
        "input_files": len(source.files),
        "inputs": [str(file) for file in listed_files],
        "options": _describe_options(job),
        "versions": {"python": platform.python_version()} | {name: _get_version(name) for name in _PACKAGES},
        "timings": timings,
        "files": {table: count for table, count in file_counts.items() if count},
        "identity": job.output.identity,
        "key_check": job.key_check,
        "shard_keys": [f"{shard.low:016x}" for shard in plan.shards] if job.writes_individual_rows else [],
    }


def _describe_model(config: ModelConfig, model_source: str, counts: dict[str, Any]) -> dict[str, Any]:
    name = config.name
    distance, reliability_by_posts = None, []
    if (word_counts := counts.get("word_counts", {}).get(name)) is not None and config.training_text:
        words_per_post = counts["words"] / counts["posts"]
        distance = compute_distance(np.array(word_counts), words_per_post, config.training_text)
    if (moments := counts.get("moments", {}).get(name)) is not None:
        reliability_by_posts = compute_reliability_by_posts(config, np.array(moments))
    return {
        "fingerprint": config.fingerprint,
        "source": format_model_source(model_source),
        "revision": get_model_revision(model_source),
        "architecture": config.architecture,
        "task": config.task,
        "per_user": config.per_user,
        "columns": config.score_columns,
        "languages": config.languages,
        "statuses": {status: counts.get("statuses", {}).get(name, {}).get(status, 0) for status in STATUSES},
        "posts_cut": counts["cut"].get(name, 0),
        "posts_other_language": counts["other_language"].get(name, 0),
        "reused": counts["reused"].get(name, 0),
        "reliability_by_posts": reliability_by_posts,
        "distance": distance,
        "metrics": _read_metrics(config, model_source),
    }


def _read_metrics(config: ModelConfig, model_source: str) -> dict[str, Any] | None:
    if config.is_external:  # its directory may hold another tool's metrics.json
        return None
    metrics_file = locate_model(model_source) / "metrics.json"
    return read_json(metrics_file) if metrics_file.exists() else None


def _describe_metadata(job: ScoringJob, counts: dict[str, Any]) -> dict[str, Any] | None:
    if not job.metadata:
        return None
    return {
        "rows": job.metadata.row_count,
        "matched_users": counts["matched_users"],
        "unmatched_users": counts["users"] - counts["matched_users"],
        "unmatched_rows": job.metadata.row_count - counts["matched_users"],
        "columns": job.metadata_names,
    }


def _describe_options(job: ScoringJob) -> dict[str, Any]:
    """Return the options without the credentials of URIs and, in a private run, without identifiers."""
    options = job.read_options.model_dump(mode="json") | job.options.model_dump(mode="json")
    options["model"] = [format_model_source(source) for source in job.model_sources]
    for name in ("reuse", "norms", "metadata", "only_users"):
        if options[name]:
            options[name] = "(hidden)" if job.options.is_private else str(Location.from_path(options[name]))
    if job.options.is_private:  # a condition may name a person
        options["where"] = [
            f"{column}{'=' if is_equal else '!='}(hidden)"
            for column, is_equal, _ in job.read_options.conditions
        ]
    return options


def _sort_by_count(counts: dict[str, int]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _get_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # a submitted job uploads this package as plain files
        return None
