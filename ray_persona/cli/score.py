"""`ray-persona score`."""

import argparse
from typing import Any

import ray_persona
from ray_persona.cli.flags import add_flags, get_explicit_options
from ray_persona.cli.progress import show_progress
from ray_persona.corpus.columns import format_names
from ray_persona.corpus.options import ReadOptions
from ray_persona.profiles.run import RUN_FORMAT_VERSION
from ray_persona.runtime.session import RayOptions
from ray_persona.scoring.options import ScoreOptions
from ray_persona.storage.location import Location
from ray_persona.text.escaping import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `score`."""
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files, directories, globs or URIs")
    parser.add_argument("-o", "--out", required=True, metavar="OUT", help="the output directory")
    add_flags(parser, "scoring", ScoreOptions)
    add_flags(parser, "reading", ReadOptions)
    add_flags(parser, "Ray", RayOptions)


def run_command(arguments: argparse.Namespace) -> None:
    """Score a corpus, and print a summary."""
    options = get_explicit_options(arguments, ScoreOptions, ReadOptions, RayOptions)
    with show_progress() as display:
        record = ray_persona.score(arguments.inputs, arguments.out, progress=display, **options)
    print(format_summary(record, str(Location.from_path(arguments.out)), is_new_run=display.has_updates))


def format_summary(record: dict[str, Any], output_directory: str, *, is_new_run: bool) -> str:
    """Summarize the run.json `record` of a run that this command scored, or found already complete."""
    scored = _format_count(record["posts_scored"], "post")
    if record["users"]:
        scored += f" by {_format_count(record['users'], 'user')}"
    timing = f"in {record['timings']['total_seconds']:,.0f} s, at {record['precision']}"
    lines = [f"Scored {scored} {timing}." if is_new_run else f"Already done: {scored}."]
    if record["rejected"]:
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in record["rejected"].items())
        lines.append(f"Rejected, of {_format_count(record['rows_read'], 'row')}: {reasons}.")
    if count := record["unreadable_times"]:
        lines.append(f"{_format_count(count, 'post')} with an unreadable time: created_at is null.")
    if metadata := record["metadata"]:
        lines.append(
            f"Metadata: {_format_count(metadata['matched_users'], 'user')} matched, "
            f"{_format_count(metadata['unmatched_users'], 'user')} without a row, "
            f"{_format_count(metadata['unmatched_rows'], 'row')} without a scored user."
        )
    if record["masked_columns"]:
        lines.append(f"Hashed by --pseudonymise: {format_names(record['masked_columns'], 10)}.")
    for name, model_record in record["models"].items():
        if notes := _format_model_notes(model_record):
            lines.append(f"{name}: {notes}.")
    has_current_format = record["format_version"] == RUN_FORMAT_VERSION
    absent_models = [name for name, model_record in record["models"].items() if not model_record["in_groups"]]
    if record["group_columns"] and absent_models and has_current_format:
        lines.append(
            f"Not in groups/: {', '.join(absent_models)}. A per-user model needs --group-by columns "
            "with one value per user."
        )
    for table in ("groups", "trends"):
        if count := record.get(table, {}).get("hidden"):
            rows = _format_count(count, "row")
            lines.append(f"Hidden from {table}/: {rows} that could isolate fewer than ten users.")
    tables = [f"{table}/" for table in record["files"] if table not in ("norms", "samples")]
    lines.append(f"{output_directory} contains {', '.join(tables)} and run.json.")
    if not has_current_format:
        lines.append(
            "An earlier release wrote this run, without per-post language detection and with other "
            "group statistics. Add --overwrite to score it again."
        )
    return "\n".join(map(escape_control_characters, lines))


def _format_model_notes(model_record: dict[str, Any]) -> str:
    statuses = model_record["statuses"]
    notes = [
        (statuses["thin"], "user", "with too little text (thin)"),
        (statuses["other_language"], "user", "in another language (other_language)"),
        (model_record["posts_other_language"], "post", "in another language not scored (see --languages)"),
        (model_record["posts_cut"], "post", "truncated"),
        (model_record["reused"], "sample" if model_record["per_user"] else "post", "reused"),
    ]
    return ", ".join(f"{_format_count(count, noun)} {suffix}" for count, noun, suffix in notes if count)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
