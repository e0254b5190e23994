"""Zip files, workbooks, Arrow files, and requests to object storage."""

import io
import os
import zipfile
from compression import zstd
from datetime import UTC, datetime

import openpyxl
import pyarrow as pa
import pytest

from ray_persona.corpus.tables import read_whole_table
from ray_persona.errors import InputError
from ray_persona.storage.location import Location
from tests.corpus.helpers import read_corpus, write_file

POST = "user,text\na,b\n"


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_zip_is_read_like_a_directory(tmp_path):
    members = {"a/p.csv": POST, "a/q.csv.zst": zstd.compress(POST.encode()), "__MACOSX/a/._p.csv": "\0"}
    members |= {
        "data/direct-messages.js": "window.YTD.direct_messages.part0 = []",
        "a/photo.jpg": bytes(1 << 25),
    }
    write_zip(tmp_path / "export.zip", members)
    assert read_corpus(tmp_path)["source"] == ["export.zip/a/p.csv", "export.zip/a/q.csv.zst"]


def test_zip_expansion_is_limited(tmp_path):
    with pytest.raises(InputError, match="would expand to 34 MB"):
        read_corpus(write_zip(tmp_path / "p.zip", {"p.csv": POST + "\n" * (1 << 25)}))
    with pytest.raises(InputError, match="would expand"):
        read_corpus(write_zip(tmp_path / "p.xlsx", {"xl/workbook.xml": " " * (1 << 25)}))


def test_zip_directory_is_parsed_once(tmp_path, monkeypatch):
    file = write_zip(tmp_path / "p.zip", {f"{index}.csv": POST for index in range(5)})
    archives = []

    def open_zip(stream):
        archives.append(zipfile.ZipFile(stream))
        return archives[-1]

    monkeypatch.setattr("ray_persona.corpus.archives.ZipFile", open_zip)
    assert (len(read_corpus(file).posts), len(archives)) == (5, 1)
    assert read_corpus(write_zip(file, {"0.csv": "user,text\nc,d\n"}))["text"] == ["d"]


def test_expansion_of_sparse_workbook_is_limited(tmp_path):
    file = write_workbook(tmp_path / "p.xlsx", a=[["user", "text"], {"XFD": 1}, *[["a", "b"]] * 1100])
    with pytest.raises(InputError, match="would expand"):
        read_corpus(file)


def test_workbook_sheets_with_posts_are_all_read(tmp_path):
    header, time = ["user", "text", "date"], datetime(2020, 3, 4, 5, tzinfo=UTC)
    first = [["Posts of March"], [], header, [7, "one_x000D_\ntwo", time.replace(tzinfo=None)]]
    file = write_workbook(
        tmp_path / "p.xlsx", notes=[["Collected by hand"]], a=first, b=[header, ["007", "three"]]
    )
    assert read_corpus(file)["user_id", "text", "created_at"] == [
        ("7", "one two", time),
        ("007", "three", None),
    ]
    assert read_whole_table(file)["user"].to_pylist() == ["7", "007"]
    with pytest.raises(InputError, match="several tables"):
        read_corpus(write_workbook(file, a=first, b=[["author", "body"], ["a", "b"]]))
    with pytest.raises(InputError, match="were rounded"):
        read_corpus(write_workbook(file, a=[header, [1234567890123450, "b"]]))


def test_arrow_stream_with_string_views(tmp_path):
    views = pa.array(["a", "b"], pa.string_view())
    table = pa.table({"user": pa.DictionaryArray.from_arrays([1, 0], views), "text": views})
    with pa.ipc.new_stream(tmp_path / "p.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    assert read_corpus(tmp_path)["user_id", "text", "row"] == [("b", "a", 1), ("a", "b", 2)]


def test_compressed_file_is_read_in_few_requests(tmp_path, monkeypatch):
    rows = "".join(f"a,{os.urandom(5000).hex()}\n" for _ in range(1000))
    file = write_file(tmp_path / "p.csv.zst", "user,text\n" + rows)
    request_counts = []

    class CountingFile(io.BytesIO):
        def read(self, size=-1):
            request_counts[-1] += 1
            return super().read(size)

    def open_counting_file(location):
        request_counts.append(0)
        return CountingFile(file.read_bytes())

    monkeypatch.setattr(Location, "open", open_counting_file)
    assert len(read_corpus(file).posts) == 1000
    assert max(request_counts) <= 6  # for 5 MB
