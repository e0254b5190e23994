"""`ray-persona inspect`."""

import argparse
import json
from collections.abc import Iterable, Iterator
from typing import Any

from ray_persona.cli.flags import add_flags, get_explicit_options
from ray_persona.corpus.options import ReadOptions
from ray_persona.text.escaping import escape_control_characters

_MAX_EXAMPLE_CHARACTERS = 140
_MISSING_COLUMN_LABELS = {"user": "(none)", "id": "(file name and row)", "time": "(none)"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `inspect`."""
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files, directories, globs or URIs")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    timing = parser.add_argument_group("scoring time estimate")
    timing.add_argument(
        "--model", action="append", metavar="[NAME=]SOURCE", help="as for `score`; default: all starters"
    )
    timing.add_argument("--precision", choices=("auto", "fp32"), default="auto", help="as for `score`")
    timing.add_argument("--no-timing", action="store_true", help="skip the estimate, and load no model")
    add_flags(parser, "reading", ReadOptions)


def run_command(arguments: argparse.Namespace) -> None:
    """Preview the inputs, and print the findings."""
    from ray_persona.analysis.inspection import estimate_scoring_time, summarize_preview
    from ray_persona.corpus.preview import preview_corpus

    options = ReadOptions.parse(get_explicit_options(arguments, ReadOptions))
    preview = preview_corpus(arguments.inputs, options)
    summary = summarize_preview(preview, options)
    if not arguments.json:
        _print_lines(_format_findings(summary))  # first, because loading the models takes longest
    if summary["posts"] and not arguments.no_timing:
        summary["scoring"] = estimate_scoring_time(preview, arguments.model, arguments.precision)
        if not arguments.json:
            _print_lines(_format_scoring_time(summary["scoring"]))
    if arguments.json:
        print(json.dumps(summary, indent=2))


def _print_lines(lines: Iterable[str]) -> None:
    """Print `lines` escaped: any of them may quote a cell, or the name of a column, a file or a model."""
    print("\n".join(map(escape_control_characters, lines)), flush=True)


def _format_findings(summary: dict[str, Any]) -> Iterator[str]:
    yield from _format_layouts(summary["layouts"])
    yield ""
    yield from _format_counts(summary)
    yield from _format_rejections(summary["rejected"])
    if summary["examples"]:
        yield ""
        yield from _format_examples(summary["examples"])
    for message in summary["refusals"]:
        yield ""
        yield f"`score` would fail: {message}"


def _format_layouts(layouts: list[dict[str, Any]]) -> Iterator[str]:
    for layout in layouts:
        other_files = f" and {layout['files'] - 1:,} more" if layout["files"] > 1 else ""
        yield f"{layout['first_file']}{other_files}: {layout['format']}"
        for role, column in layout["columns"].items():
            yield f"  {role:<6}{column or _MISSING_COLUMN_LABELS[role]}"


def _format_counts(summary: dict[str, Any]) -> Iterator[str]:
    is_exact = summary["exact"]
    about = "" if is_exact else "about "
    line = f"{summary['files']:,} file{'s' if summary['files'] > 1 else ''}, {summary['bytes'] / 1e6:,.1f} MB"
    line += f", {about}{summary['rows']:,} rows: {about}{summary['posts']:,} posts"
    if summary["users"]:
        line += f" by {'' if is_exact else 'very roughly '}{summary['users']:,} users"
    if not is_exact:
        line += f" (from a sample of {summary['rows_sampled']:,} rows)"
    yield f"{line}."
    if 0 < summary["posts_without_time"] < 1:
        yield f"{summary['posts_without_time']:.1%} of the posts have no readable time."
    if summary["unreadable_times"]:
        yield f"Time cells that are unreadable: {about}{summary['unreadable_times']:,}."
    if summary["filtered"]:
        yield f"The selection excludes {summary['filtered']:.1%} of the rows."


def _format_rejections(rejections: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield f"Rejected: {sum(entry['share'] for entry in rejections.values()):.1%} of the rows."
    for reason, entry in rejections.items():
        line = f"  {reason:<14}{entry['share']:>6.1%}{entry['in_sample']:>8,}"
        if entry["first"]:
            source, row_number = entry["first"]
            line += f"  such as row {row_number:,} of {source}"
        yield line


def _format_examples(posts: list[dict[str, Any]]) -> Iterator[str]:
    yield "As the starters see them (^ is a link, @ a mention):"
    for post in posts:
        if heading := "  ".join(filter(None, (post["user_id"], post["created_at"]))):
            yield f"  {heading}"
        ellipsis = "..." if len(post["text"]) > _MAX_EXAMPLE_CHARACTERS else ""
        yield f"    {post['text'][:_MAX_EXAMPLE_CHARACTERS]}{ellipsis}"


def _format_scoring_time(estimate: dict[str, Any]) -> Iterator[str]:
    core_count = estimate["cores"]
    cores = f"{core_count} core{'s' if core_count > 1 else ''}"
    breakdown = ", ".join(
        f"{name} {_format_duration(seconds / core_count)}"
        for name, seconds in estimate["core_seconds"].items()
    )
    yield ""
    yield f"Scoring takes about {_format_duration(estimate['seconds'])} on {cores} ({breakdown})."
    for name, message in estimate["not_timed"].items():
        yield f"The estimate excludes {name}: {message}"


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:.0f} s"
