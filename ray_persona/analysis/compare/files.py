"""The files of a comparison: those that are saved in OUT as derived files, and the table of `-o`."""

import hashlib
import re
from functools import partial
from os import PathLike

import orjson
import pyarrow as pa

from ray_persona.analysis.compare.forest import plot_forest
from ray_persona.analysis.compare.options import CompareOptions
from ray_persona.analysis.compare.results import WORD_SCHEMA, Comparison
from ray_persona.analysis.export import write_csv
from ray_persona.analysis.plotting import render_figure
from ray_persona.errors import InputError
from ray_persona.profiles.run import DERIVED_DIRECTORY, FinishedRun, is_derived
from ray_persona.storage.files import read_json, write_parquet
from ray_persona.storage.location import Location
from ray_persona.text.escaping import escape_control_characters

_FORMAT_VERSION = 1
_PREFIX = "compare-"


def format_file_stem(options: CompareOptions) -> str:
    """Return `compare-NAME`. The default name has a digest, so that each set of options has its own files."""
    if options.name:
        return _PREFIX + options.name
    values = [
        options.by,
        options.split_time,
        options.reference,
        sorted(options.control),
        options.exclude_thin,
    ]
    digest = hashlib.sha256(repr(values).encode()).hexdigest()[:6]
    words = re.findall("[a-z0-9]+", f"{options.by or ''} {options.split_at or ''}".lower()[:60])
    return _PREFIX + "-".join([*words, digest])


def save_comparison(run: FinishedRun, comparison: Comparison, stem: str) -> list[str]:
    """Write the table, words, figure, methods and JSON to `<stem>.*` in the run, and return the paths."""
    contents = {".csv": _format_csv(comparison.to_table())}
    if comparison.words is not None:
        contents[".words.csv"] = _format_csv(pa.Table.from_pylist(comparison.words, WORD_SCHEMA))
    for file_format in ("svg", "pdf"):
        contents[f".{file_format}"] = render_figure(partial(plot_forest, comparison), file_format)
    contents[".methods.txt"] = f"{escape_control_characters(comparison.methods)}\n".encode()
    contents[".json"] = orjson.dumps({"format_version": _FORMAT_VERSION} | vars(comparison))
    for suffix in contents:  # before the first write, so that the files never mix two comparisons
        if (file := run.directory / f"{stem}{suffix}").exists() and not is_derived(run.directory, file.name):
            raise InputError(
                f"{file} was edited, or not written by ray-persona. Move it away, or pass --name."
            )
    if comparison.words is None and is_derived(run.directory, f"{stem}.words.csv"):
        (run.directory / f"{stem}.words.csv").delete()
    for suffix, content in contents.items():
        with run.open_derived_file(stem + suffix) as stream:
            stream.write(content)
    return [str(run.directory / f"{stem}{suffix}") for suffix in contents]


def read_saved_comparisons(run: FinishedRun) -> dict[str, Comparison]:
    """Read the unedited comparisons of `run` that this release can read, by the stem of their file names."""
    comparisons = {}
    for name in (file.name for file in (run.directory / DERIVED_DIRECTORY).list_files()):
        if name.startswith(_PREFIX) and name.endswith(".json") and is_derived(run.directory, name):
            content = read_json(run.directory / name)
            if content["format_version"] <= _FORMAT_VERSION:
                comparisons[name.removesuffix(".json")] = Comparison.from_json(content)
    return comparisons


def locate_output(options: CompareOptions) -> Location | None:
    """Return the file of `-o`, if there is one. Raise InputError if it is a directory or the metadata."""
    if options.output is None:
        return None
    file = Location.from_path(options.output)
    is_path = isinstance(options.metadata, str | PathLike)
    if is_path and Location.from_path(options.metadata) == file:
        raise InputError(f"-o {file} would replace the --metadata table. Pass another file.")
    if file.is_directory():
        raise InputError(f"-o {file} is a directory. Pass a file.")
    return file


def write_table(file: Location, table: pa.Table) -> None:
    """Write `table` as CSV or Parquet, by the extension of `file`."""
    if file.name.lower().endswith(".csv"):
        file.write_bytes(_format_csv(table))
    else:
        write_parquet(file, table)


def _format_csv(table: pa.Table) -> bytes:
    stream = pa.BufferOutputStream()
    write_csv(stream, [table])
    return stream.getvalue().to_pybytes()
