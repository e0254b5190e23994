"""The entry point of `compare`."""

import logging
import os
from collections.abc import Sequence
from datetime import date
from typing import Any

import pyarrow as pa

from ray_persona.analysis.compare.estimation import Estimation
from ray_persona.analysis.compare.files import format_file_stem, locate_output, save_comparison, write_table
from ray_persona.analysis.compare.methods import describe_methods, format_title, get_effect_name, list_notes
from ray_persona.analysis.compare.options import CompareOptions
from ray_persona.analysis.compare.results import Comparison
from ray_persona.analysis.compare.variables import Specification, VariableSource
from ray_persona.analysis.compare.words import WordTests
from ray_persona.errors import InputError
from ray_persona.options.base import check_keywords
from ray_persona.profiles.run import FinishedRun

logger = logging.getLogger(__name__)


@check_keywords
def compare(
    out: str | os.PathLike[str],
    *,
    by: str | None = None,
    reference: str | float | None = None,
    split_at: str | date | None = None,
    control: str | Sequence[str] = (),
    metadata: Any = None,
    metadata_id_column: str | None = None,
    exclude_thin: bool = False,
    name: str | None = None,
    no_save: bool = False,
    output: str | os.PathLike[str] | None = None,
) -> pa.Table:
    """Test every score of the finished run in `out`, and return a row per score and contrast.

    The table's schema metadata holds the methods paragraph under `methods`.

    Args:
        out: The output directory of `score`.
        by: A metadata, kept or grouping column. Each level is compared with `reference`, and a numeric
            column gets a slope.
        reference: A level of `by`; by default the largest. It makes a numeric column categorical.
        split_at: Compare each user's posts before this UTC date or time with those from it on. With `by`,
            this is a difference in differences.
        control: Columns to add as covariates.
        metadata: A path, DataFrame or Arrow table with a row per user.
        metadata_id_column: The column of user ids in `metadata`; by default it is detected.
        exclude_thin: Exclude the users whose status is thin.
        name: Save the table, figure and methods as `<out>/compare-<name>.*`; by default the name is derived
            from the options.
        no_save: Write nothing in `out`.
        output: Also write the table to this `.csv` or `.parquet` file.
    """
    comparison, _ = run_comparison(out, CompareOptions.from_arguments(locals()))
    return comparison.to_table()


def run_comparison(out: str | os.PathLike[str], options: CompareOptions) -> tuple[Comparison, list[str]]:
    """Compute and save a comparison, and return it with the paths of the files written."""
    run, output_file = FinishedRun.open(out), locate_output(options)
    source = VariableSource(run, options)
    comparison = compute_comparison(source, Specification.from_options(source, options))
    paths = []
    if not options.no_save:
        if run.directory.is_local and not os.access(run.directory.path, os.W_OK):
            logger.warning("%s is not writable, so the figure and the methods were not saved.", run.directory)
        else:
            paths += save_comparison(run, comparison, format_file_stem(options))
    if output_file:
        write_table(output_file, comparison.to_table())
        paths.append(str(output_file))
    return comparison, paths


def compute_comparison(source: VariableSource, specification: Specification) -> Comparison:
    """Test the scores and, if the run kept the text, the words."""
    estimation = Estimation.from_source(source, specification)
    notes, words = list_notes(source, estimation), None
    if source.run.record["text_columns"]:
        try:
            words = WordTests.from_estimation(source, estimation)
        except InputError as error:
            notes.append(f"Words were not tested. {error}")
    return Comparison(
        title=format_title(specification),
        effect_name=get_effect_name(specification),
        rows=estimation.rows,
        words=words.rows if words else None,
        notes=notes,
        methods=describe_methods(source, estimation, words),
    )
