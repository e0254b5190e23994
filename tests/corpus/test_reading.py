"""File listing, compression, size limits and row selection."""

import tracemalloc
from compression import zstd

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.posts import MAX_POST_BYTES, check_unparseable
from ray_persona.corpus.readers import streams
from ray_persona.corpus.reading import open_corpus
from ray_persona.errors import InputError
from ray_persona.storage.location import Location
from tests.corpus.helpers import COMPRESSORS, read_corpus, to_json_lines, write_file

POST = "user,text\na,b\n"


def test_directories_and_globs_list_each_file_once(tmp_path, caplog):
    for name in ("2020/posts.csv", "2021/posts.csv", "2021/deep/more.csv.gz", "2021/.hidden.csv"):
        write_file(tmp_path / name, POST)
    write_file(tmp_path / "2021" / "utterances.jsonl", to_json_lines({"user": "a", "text": "b"}))
    write_file(tmp_path / "2021" / "notes.txt", "collected in spring\n")
    write_file(tmp_path / "README.md", POST)
    expected_ids = [
        "2020/posts.csv:1",
        "2021/deep/more.csv.gz:1",
        "2021/posts.csv:1",
        "2021/utterances.jsonl:1",
    ]
    assert sorted(read_corpus([tmp_path, tmp_path / "2020"])["post_id"]) == expected_ids
    assert "notes.txt" in caplog.text
    assert read_corpus(tmp_path / "20*" / "*.csv")["source"] == ["2020/posts.csv", "2021/posts.csv"]
    assert len(read_corpus(f"file://{tmp_path}/**/*.csv*").posts) == 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.csv", None, "no file or directory"),
        ("*.tsv", None, "no file of posts"),
        ("p.csv", "", "empty"),
        ("p.csv", "user,text\n", "empty"),
        ("p.json", "[]", "empty"),
        ("p.csv", "user,text\na,b,c\n", "1 of 1 rows cannot be parsed"),
        ("p.jsonl", '{"user": \n{"text"\n', "no row can be parsed"),
        ("p.json", '[{"user": "a", "text": "b"}, {"user": ', "item 2 is truncated"),
        ("p.xlsx", b"PK\x03\x04...", "save it as CSV"),
        ("p.parquet", b"PAR1\x15\x04 and no end", "truncated"),
    ],
)
def test_invalid_input_fails_on_open(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        open_corpus(tmp_path / name if content is None else write_file(tmp_path / name, content))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_multi_member_and_truncated_compression(tmp_path, suffix):
    rows = "".join(f"u{index},post number {index * 7919}\n" for index in range(15_000))
    two_members = COMPRESSORS[suffix](f"user,text\n{rows}".encode()) + COMPRESSORS[suffix](b"last,post\n")
    file = tmp_path / "unnamed"
    assert read_corpus(write_file(file, two_members))["user_id"][-2:] == ["u14999", "last"]
    for size in (len(two_members) // 2, len(two_members) - 1):
        with pytest.raises(InputError, match="unnamed is truncated"):
            read_corpus(write_file(file, two_members[:size]))


def test_same_key_on_two_servers_is_read_twice(tmp_path):
    locations = []
    for server in ("first", "second"):
        write_file(tmp_path / server / "bucket" / "p.csv", f"user,text\na,{server}\n")
        filesystem = fs.SubTreeFileSystem(str(tmp_path / server), fs.LocalFileSystem())
        locations.append(Location(filesystem, "bucket/p.csv", "s3://"))
    result = read_corpus([*locations, locations[0]])
    assert result["post_id", "text"] == [("p.csv:1", "first"), ("p.csv (2):1", "second")]


def test_zstd_long_window(tmp_path):
    stream = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    data = stream.compress(POST.encode()) + stream.flush()
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(data)
    assert read_corpus(write_file(tmp_path / "RC", data))["text"] == ["b"]


def test_compressed_parquet(tmp_path):
    pq.write_table(pa.table({"user": ["a"], "text": ["b"]}), tmp_path / "p")
    assert read_corpus(write_file(tmp_path / "p.gz", (tmp_path / "p").read_bytes()))["text"] == ["b"]


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("user,text\na,first\nb,", "\nc,last\n"),
        ('{"user":"a","text":"first"}\n"', '"\n{"user":"c","text":"last"}'),
    ],
)
def test_oversized_line_uses_bounded_memory(tmp_path, monkeypatch, start, end):
    monkeypatch.setattr(streams, "MAX_LINE_BYTES", 5 << 20)
    filler = zstd.compress(b"x" * (4 << 20)) + b"\x50\x2a\x4d\x18\x00\x04\0\0" + bytes(1024)
    file = write_file(
        tmp_path / "bomb", zstd.compress(start.encode()) + filler * 50 + zstd.compress(end.encode())
    )
    tracemalloc.start()
    try:
        result, (_, peak) = read_corpus(file), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (result["text", "row"], result.rejected) == ([("first", 1), ("last", 3)], [(2, "line_too_long")])
    assert peak < 60 << 20  # of 200 MB


def test_post_size_nesting_and_entity_limits(tmp_path):
    nested_record = '{"user": "a", "text": ' + "[" * 100_000 + "]" * 100_000 + "}"
    long_records = to_json_lines(*({"user": "a", "text": "x" * (MAX_POST_BYTES + extra)} for extra in (0, 1)))
    assert read_corpus(write_file(tmp_path / "p.jsonl", long_records + nested_record)).rejected == [
        (2, "too_long"),
        (3, "unparseable"),
    ]
    with pytest.raises(InputError, match="nested too deeply"):
        read_corpus(write_file(tmp_path / "p.json", f"[{nested_record}]"))
    entities = '<!DOCTYPE author [<!ENTITY a "ha">]><author><document>&a;</document></author>'
    with pytest.raises(InputError, match="XML entities"):
        read_corpus(write_file(tmp_path / "a.xml", entities))


@pytest.mark.parametrize(
    ("rows", "rejected", "fraction", "should_raise"),
    [
        (200, {"unparseable": 100}, 0.05, False),
        (2020, {"unparseable": 101}, 0.05, False),
        (2019, {"unparseable": 100, "line_too_long": 1}, 0.05, True),
        (200, {"unparseable": 101}, 0.6, False),
        (3, {"unparseable": 3}, 1, True),
        (10_000, {"not_a_post": 10_000}, 0.05, False),
        (10_000, {"no_text": 9000, "unparseable": 101}, 0.05, False),
    ],
)
def test_unparseable_row_threshold(rows, rejected, fraction, should_raise):
    try:
        check_unparseable(rows, rejected, ReadOptions(max_unparseable=fraction))
    except InputError:
        assert should_raise
    else:
        assert not should_raise


@pytest.fixture
def dated_posts(tmp_path):
    rows = "a,1,2020-01-01,en\nb,2,2020-01-31T23:59Z,EN\n007,3,2020-02-01,es\n7,4,,fr\n7,,2019-01-01,\n"
    return write_file(tmp_path / "p.csv", "user,text,date,lang\n" + rows)


@pytest.mark.parametrize(
    ("options", "texts", "rejected"),
    [
        ({"where": "lang=en"}, "12", 0),
        ({"where": ["lang=es", "lang=fr"]}, "34", 0),
        ({"where": ["lang=en", "user=b"]}, "2", 0),
        ({"where": "lang!=en"}, "34", 1),
        ({"where": "lang="}, "", 1),
        ({"since": "2020-01-02"}, "23", 0),
        ({"since": "2020", "until": "2020-02"}, "12", 0),
    ],
)
def test_selection(dated_posts, options, texts, rejected):
    result = read_corpus(dated_posts, **options)
    assert ("".join(result["text"]), len(result.rejected)) == (texts, rejected)
    assert result.filtered == 5 - len(texts) - rejected


@pytest.mark.parametrize("user_list", ["\ufeff007\r\n\r\n a \r\n", "age,user_id\n7,007\n7,a\n"])
def test_only_users(dated_posts, tmp_path, user_list):
    options = {"only_users": write_file(tmp_path / "users.txt", user_list)}
    assert read_corpus(dated_posts, **options)["text"] == ["1", "3"]
    fingerprint = open_corpus(dated_posts, ReadOptions(**options)).fingerprint
    write_file(options["only_users"], "b\n")
    assert open_corpus(dated_posts, ReadOptions(**options)).fingerprint != fingerprint


def test_user_samples_are_complete_and_nested(tmp_path):
    file = write_file(
        tmp_path / "p.csv", "user,text\n" + "".join(f"u{index % 1000},{index}\n" for index in range(3000))
    )
    small, large = (read_corpus(file, sample=fraction)["user_id"] for fraction in (0.1, 0.3))
    assert len(small) == 3 * len(set(small))
    assert 70 < len(set(small)) < 130
    assert set(small) < set(large)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "lang"}, "COLUMN=VALUE"),
        ({"where": "lnag=en"}, "Did you mean 'lang'"),
        ({"keep": "likes"}, "no column 'likes' for --keep"),
        ({"since": "03/04/2020"}, "Write 2020-03-04"),
        ({"since": "2021", "until": "2020"}, "before --until"),
        ({"since": "2021", "time_column": ""}, "no time column"),
        ({"no_users": True, "min_posts": 2}, "--min-posts 2 is incompatible with --no-users"),
        ({"format": "xls"}, "unknown format"),
        ({"encoding": "klingon"}, "unknown encoding"),
    ],
)
def test_invalid_options(dated_posts, options, message):
    with pytest.raises(InputError, match=message):
        read_corpus(dated_posts, **options)
