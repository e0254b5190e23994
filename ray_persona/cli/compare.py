"""`ray-persona compare`."""

import argparse
import json

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ray_persona.analysis.compare.options import CompareOptions
from ray_persona.analysis.compare.results import (
    Comparison,
    depends_on_length,
    format_p_value,
    is_significant,
    rank_rows,
)
from ray_persona.cli.flags import add_flags, get_explicit_options
from ray_persona.text.escaping import escape_control_characters

_MIN_LISTED_ROWS, _MAX_LISTED_ROWS = 5, 30
_MAX_WORD_CONTRASTS = 4
_MAX_LISTED_TERMS = {"word": 10, "category": 4}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `compare`."""
    parser.add_argument("out", metavar="OUT", help="the directory or URI that `score` wrote")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "-o", dest="output", default=argparse.SUPPRESS, metavar="FILE", help="short for --output"
    )
    add_flags(parser, "comparison", CompareOptions)


def run_command(arguments: argparse.Namespace) -> None:
    """Run a comparison, and print its strongest findings and the paths of its files."""
    from ray_persona.analysis.compare.api import run_comparison  # SciPy and Matplotlib would slow --help

    options = CompareOptions.parse(get_explicit_options(arguments, CompareOptions))
    comparison, paths = run_comparison(arguments.out, options)
    if arguments.json:
        print(json.dumps(vars(comparison) | {"files": paths}, indent=1))
        return
    print(escape_control_characters(comparison.title))
    print(comparison.summarize_findings())
    console, table = Console(), _build_table(comparison)
    if not console.is_terminal:
        console.width = 160  # so that a log or a pipe gets a line per row
    console.print(table)
    for line in [*_list_word_lines(comparison), *comparison.notes, *paths]:
        print(escape_control_characters(line))


def _build_table(comparison: Comparison) -> Table:
    rows = rank_rows(comparison.rows)
    row_count = min(max(sum(map(is_significant, rows)), _MIN_LISTED_ROWS), _MAX_LISTED_ROWS)
    has_contrasts = len(comparison.contrasts) > 1
    text_headers = ["Score", "Contrast"] if has_contrasts else [f"Score: {comparison.contrasts[0]}"]
    number_headers = ["Estimate", "SE", "Effect", "q", "q length"] + ["q omnibus"] * has_contrasts
    table = Table(
        *(Column(Text(escape_control_characters(header)), overflow="fold") for header in text_headers),
        *(Column(header, justify="right", no_wrap=True) for header in number_headers),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
        caption=f"The strongest {row_count} of {len(rows):,} rows" if row_count < len(rows) else None,
        caption_justify="left",
    )
    for row in rows[:row_count]:
        cells = [row["score"] + " †" * depends_on_length(row), *[row["contrast"]] * has_contrasts]
        cells += [f"{row['estimate']:.3g}", f"{row['se']:.2g}", f"{row['effect_size']:z.2f}"]
        cells += [
            format_p_value(row[name]) for name in ["q", "q_length_adjusted"] + ["omnibus_q"] * has_contrasts
        ]
        table.add_row(*(Text(escape_control_characters(cell)) for cell in cells))
    return table


def _list_word_lines(comparison: Comparison) -> list[str]:
    lines = []
    for contrast in comparison.contrasts[:_MAX_WORD_CONTRASTS]:
        for sign, direction in ((1, "more"), (-1, "less")):
            words, categories = (
                " ".join(
                    row["term"][:30] + "†" * depends_on_length(row)
                    for row in comparison.list_words(contrast, kind, sign)[:max_count]
                )
                for kind, max_count in _MAX_LISTED_TERMS.items()
            )
            if words or categories:
                terms = [words, f"(categories: {categories})" if categories else ""]
                lines.append(f"Used {direction}, {contrast}: {' '.join(filter(None, terms))}")
    return lines
