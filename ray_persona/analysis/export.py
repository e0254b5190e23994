"""The `export` command: a run's tables as CSV, for R, SPSS and spreadsheets."""

import codecs
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Annotated, Literal

import orjson
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv
from pydantic import BeforeValidator, Field

from ray_persona.errors import InputError
from ray_persona.options.base import Options, as_tuple, check_keywords
from ray_persona.profiles.run import FinishedRun

_DEFAULT_TABLES = ("users", "groups", "periods", "trends")
# Characters that can start a formula, including their full-width forms. A leading apostrophe is escaped too,
# so that removing one apostrophe always restores the value.
_FORMULA_PREFIX_PATTERN = r"^(?:['\t\r\n]|[\s\p{Z}]*[-=+@－＝＋＠])"


class ExportOptions(Options):
    """The options of `export`."""

    table: Annotated[
        tuple[Literal["users", "groups", "periods", "trends", "posts", "rejected"], ...],
        BeforeValidator(as_tuple),
    ] = Field(
        (),
        title="NAME",
        description=f"{', '.join(_DEFAULT_TABLES)} (the default), posts or rejected; repeatable",
    )


@check_keywords
def export(out: str | PathLike[str], *, table: str | Sequence[str] = ()) -> list[str]:
    """Write tables of the run in the output directory `out` to `<out>/<table>.csv`, and return the paths."""
    requested_tables = ExportOptions.parse({"table": table}).table
    run = FinishedRun.open(out)
    table_names = _select_tables(run, requested_tables)
    for table_name in table_names:
        with run.open_derived_file(f"{table_name}.csv") as stream:
            write_csv(stream, run.read(table_name))
    return [str(run.directory / f"{table_name}.csv") for table_name in table_names]


def write_csv(stream: pa.NativeFile, tables: Iterable[pa.Table]) -> None:
    """Write `tables`, which have one schema, as a CSV file in which no text can act as a formula."""
    stream.write(codecs.BOM_UTF8)  # without a BOM, Excel decodes the file with a Windows code page
    for index, rows in enumerate(tables):
        csv.write_csv(_to_csv_table(rows), stream, csv.WriteOptions(include_header=index == 0))


def _select_tables(run: FinishedRun, requested_tables: tuple[str, ...]) -> list[str]:
    """Return the distinct requested tables, or the defaults. Raise InputError if `run` lacks one."""
    table_names = list(dict.fromkeys(requested_tables))
    table_names = table_names or [name for name in _DEFAULT_TABLES if run.list_files(name)] or ["posts"]
    for table_name in table_names:
        if not run.list_files(table_name):
            available = [name for name in (*_DEFAULT_TABLES, "posts", "rejected") if run.list_files(name)]
            raise InputError(
                f"{run.directory} has no {table_name}/. "
                f"Choose --table from: {', '.join(available) or 'nothing'}."
            )
    return table_names


def _to_csv_table(rows: pa.Table) -> pa.Table:
    """Drop the vector columns, flatten nested ones, and escape formulas in the cells and the header."""
    names = [field.name for field in rows.schema if not _is_vector(field)]
    header = _escape_formulas(pa.array(names)).to_pylist()
    return pa.table([_to_csv_column(rows[name]) for name in names], header)


def _is_vector(field: pa.Field) -> bool:
    return field.name.endswith("_vector") and pa.types.is_nested(field.type)


def _to_csv_column(values: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if pa.types.is_list(values.type) and pa.types.is_string(values.type.value_type):
        return _escape_formulas(_join_strings(values.combine_chunks()))
    if pa.types.is_nested(values.type) or pa.types.is_binary(values.type):  # only --keep columns
        cells = (None if cell is None else orjson.dumps(cell, default=str) for cell in values.to_pylist())
        return _escape_formulas(pa.array(cells, pa.string()))
    is_text = pa.types.is_string(values.type) or pa.types.is_dictionary(values.type)
    return _escape_formulas(values.cast(pa.string())) if is_text else values


def _join_strings(lists: pa.Array) -> pa.Array:
    """Join each list with `|`, or write it as JSON if one of its strings contains that separator."""
    is_ambiguous = pc.fill_null(pc.match_substring(pc.binary_join(lists, ""), "|"), False)
    as_json = pa.array(map(orjson.dumps, lists.filter(is_ambiguous).to_pylist()), pa.string())
    return pc.replace_with_mask(pc.binary_join(lists, "|"), is_ambiguous, as_json)


def _escape_formulas(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Prefix an apostrophe to each text that a spreadsheet could evaluate as a formula."""
    needs_escape = pc.match_substring_regex(texts, _FORMULA_PREFIX_PATTERN)
    return pc.if_else(needs_escape, pc.binary_join_element_wise("'", texts, ""), texts)
