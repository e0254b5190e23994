"""Detection of a file's format from its content."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import replace

from ray_persona.corpus.archives import ZIP_MAGIC
from ray_persona.corpus.files import InputFile, NoPostsError
from ray_persona.corpus.readers.arrow import ARROW_MAGIC, ArrowReader
from ray_persona.corpus.readers.base import Reader, is_utf8
from ray_persona.corpus.readers.delimited import DelimitedReader
from ray_persona.corpus.readers.header import detect_layout, name_columns
from ray_persona.corpus.readers.pan import PanReader
from ray_persona.corpus.readers.parquet import ParquetReader
from ray_persona.corpus.readers.records import JsonReader, detect_json_layout
from ray_persona.corpus.readers.research import (
    GOEMOTIONS_ROW,
    GoEmotionsReader,
    ParallelReader,
    detect_research_format,
)
from ray_persona.corpus.readers.streams import WORKBOOK, FileStream
from ray_persona.corpus.readers.x_archive import ARCHIVE_PREFIX, XArchiveReader
from ray_persona.errors import InputError

_UNSUPPORTED_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "an xls or encrypted workbook. Save it as xlsx or CSV",
    rb"(?s).{257}ustar": "a tar file. Unpack it",
    rb"FEA1|SQLite format 3|\$FL[23]|<stata_dta>|Obj\x01": "not supported. Export it as Parquet or CSV",
}
_DELIMITED_FORMATS = ("csv", "tsv", "semeval", "goemotions")


def open_reader(
    file: InputFile,
    requested_format: str | None,
    encoding: str,
    expected_columns: Sequence[str] = (),
    column_names: Sequence[str] = (),
    text_column: str | None = None,
) -> Reader | None:
    """Return a reader for the container or the research corpus in `file`, or None if it is empty.

    `requested_format` overrides the detection. `expected_columns`, which the user named, help to locate the
    header. `column_names` are those of a delimited file that has none. A JSON object that has `text_column`
    is not unwrapped.
    """
    raw_stream = FileStream.from_file(file)
    head = raw_stream.read_head()
    if not head.removeprefix(codecs.BOM_UTF8).strip():
        return None
    if requested_format == "parquet" or (head.startswith(b"PAR1") and not head[4:5].isalnum()):
        return detect_research_format(ParquetReader(raw_stream), requested_format)
    if requested_format == "arrow" or re.match(ARROW_MAGIC, head):
        return detect_research_format(ArrowReader(raw_stream), requested_format)
    for magic, remedy in _UNSUPPORTED_FORMATS.items():
        if re.match(magic, head):
            raise InputError(f"{file} is {remedy}.")
    is_workbook = requested_format == WORKBOOK or head.startswith(ZIP_MAGIC)
    if is_workbook and file.uncompressed_name.lower().endswith(".zip"):
        raise InputError(f"{file} is a zip file inside another archive. Unpack the outer one.")
    stream = FileStream(file, WORKBOOK) if is_workbook else replace(raw_stream, encoding=encoding)
    if stream != raw_stream and not (head := stream.read_head()):
        return None
    prefix = head[:1024].decode(errors="replace")
    if requested_format == "pan15" or (
        not requested_format and re.match(r"\ufeff?\s*(?:<[?!][^>]*>\s*)*<(?:author|!DOCTYPE a)", prefix)
    ):
        return PanReader(stream)
    _check_encoding(stream, head)
    if requested_format == "x-archive" or ARCHIVE_PREFIX.match(prefix):
        return XArchiveReader(stream, expected_columns)
    if requested_format == "parallel" or (not requested_format and file.uncompressed_name.endswith(".src")):
        return ParallelReader(stream)
    is_json, document_start, envelope = detect_json_layout(head)
    if requested_format in ("json", "jsonl") or (is_json and requested_format not in _DELIMITED_FORMATS):
        _check_not_includes(file)
        return detect_research_format(
            JsonReader(stream, document_start, expected_columns, envelope, text_column), requested_format
        )
    if requested_format == "goemotions" or (not requested_format and GOEMOTIONS_ROW.match(head + b"\n")):
        return GoEmotionsReader(stream)
    separators = "\t" if requested_format in ("tsv", "semeval") else ",\t;|"
    layout = detect_layout(head, expected_columns, separators)
    if column_names:
        if not (named_layout := name_columns(head, layout, column_names, separators)):
            error_class = InputError if len(layout.names) > 1 else NoPostsError  # a note may be skipped
            raise error_class(
                f"--column-names has {len(column_names)} names, but the first row of {file} has "
                f"{len(layout.names)} fields. Give one name per field."
            )
        layout = named_layout
    if requested_format == "semeval" or (
        not requested_format and layout.separator == "\t" and layout.names[:2] == ("ID", "Tweet")
    ):
        reader = DelimitedReader(stream, replace(layout, quoting=False))
        reader.format = "semeval"
        return reader
    return detect_research_format(DelimitedReader(stream, layout), requested_format)


def _check_not_includes(file: InputFile) -> None:
    """Raise InputError for a `users_*.json` of academictwitteR, whose posts are other people's."""
    match = re.fullmatch(r"users_(\d*\.json)", file.uncompressed_name)
    if match and file.find_sibling(f"data_{match[1]}"):
        raise InputError(f"{file} holds the posts that were quoted, not those collected. Name its directory.")


def _check_encoding(stream: FileStream, head: bytes) -> None:
    """Raise InputError unless `head` is mostly UTF-8.

    A damaged line in a UTF-8 file is only rejected. In another encoding, most non-ASCII lines are invalid.
    """
    lines = head.split(b"\n")
    line_validity = [is_utf8(line) for line in lines[:-1] if not line.isascii()]
    try:
        codecs.getincrementaldecoder("utf-8")().decode(lines[-1])  # it may be truncated
    except UnicodeDecodeError:
        line_validity.append(False)
    invalid_count = line_validity.count(False)
    is_wide_encoding = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or head[:64].count(0) > 8
    if is_wide_encoding or (
        invalid_count > line_validity.count(True) and (invalid_count > 1 or len(lines) < 20)
    ):
        if not is_wide_encoding and b"\0" in head[:1024]:
            raise NoPostsError(
                f"{stream.file} is neither text nor a known table format. Export it as Parquet or CSV."
            )
        raise stream.build_encoding_error()
