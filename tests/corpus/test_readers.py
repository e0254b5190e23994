"""Reading of generic tables: CSV dialects, JSON, Parquet and in-memory tables."""

import json
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.reading import read_table
from ray_persona.corpus.values import to_numbers
from ray_persona.errors import InputError
from tests.corpus.helpers import read_corpus, to_json_lines, write_file

CLEAN = 'user_id,text\nana,"Café, ""hot"""\n007,second\n'
POSTS = [("ana", 'Café, "hot"', 1), ("007", "second", 2)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace("\n", "\n\n,\n"),
        CLEAN.replace("\n", ",,\n"),
        "Export of posts, March\n\n" + CLEAN,
        "Posts\n\n" + CLEAN,
        CLEAN.replace("user_id,text", " Author , BODY "),
        CLEAN.replace("user_id,text", "Screen Name,full_text"),
        'sep=;\nuser_id;text\nana;"Café, ""hot"""\n007;second\n',
        'user_id, text\nana, "Café, ""hot"""\n007, second\n',
        'user_id|text\nana|Café, "hot"\n007|second\n',
        'user_id\ttext\nana\t"Café, ""hot"""\n007\tsecond\n',
        to_json_lines({"user_id": "ana", "text": 'Café, "hot"'}, {"user_id": "007", "text": "second"}),
        to_json_lines(*({"user": {"id": user}, "text": text} for user, text, _ in POSTS)),
        json.dumps([{"user": user, "text": text} for user, text, _ in POSTS], indent=2),
    ],
)
def test_dialect_variants_give_same_posts(tmp_path, content):
    result = read_corpus(write_file(tmp_path / "posts", content))
    assert (result["user_id", "text", "row"], result.rejected) == (POSTS, [])


def test_wrapped_records_inherit_wrapper_fields(tmp_path):
    content = json.dumps({"user_id": "ana", "posts": [{"text": "one"}, {"text": "two"}]}, indent=1)
    result = read_corpus(write_file(tmp_path / "p.json", content))
    assert result["user_id", "post_id", "text"] == [("ana", "p.json:1", "one"), ("ana", "p.json:1:2", "two")]


def test_column_option_may_include_the_envelope(tmp_path):
    file = write_file(tmp_path / "p.jsonl", to_json_lines({"by": {"who": "ana"}, "data": {"words": "one"}}))
    result = read_corpus(file, user_column="by.who", text_column="data.words")
    assert result["user_id", "text"] == [("ana", "one")]


def test_ids_stay_exact(tmp_path):
    ids = [
        "1234567890123456789",
        "1234567890123456788",
        "007",
        "NA",
        "null",
        "1e5",
        "98765432109876543210987",
    ]
    table = write_file(
        tmp_path / "p.csv", "user,id,text\n" + "".join(f"{value},{value},x\n" for value in ids)
    )
    assert read_corpus(table)["user_id", "post_id"] == [(value, value) for value in ids]
    numbers = [1234567890123456789, None, 98765432109876543210987, "a"]
    lines = write_file(
        tmp_path / "p.jsonl", to_json_lines(*({"user": number, "text": 123} for number in numbers))
    )
    assert read_corpus(lines)["user_id", "text"] == [(str(number), "123") for number in numbers if number]
    pq.write_table(
        pa.table({"user": [2**63 - 1, None], "id": [1e15, 2.0], "text": ["a", "b"]}), tmp_path / "p"
    )
    assert read_corpus(tmp_path / "p")["user_id", "post_id"] == [(str(2**63 - 1), "1000000000000000")]


def test_rounded_ids_are_refused(tmp_path):
    pq.write_table(pa.table({"user": [2.0**53], "text": ["a"]}), tmp_path / "p.parquet")
    pq.write_table(
        pa.table({"user": pa.array([2.0**25], pa.float32()), "text": ["a"]}), tmp_path / "s.parquet"
    )
    write_file(tmp_path / "p.csv", "user,text\n1.23457E+18,a\n")
    write_file(tmp_path / "p.jsonl", '{"user": 1.2345678901234568e18, "text": "a"}\n')
    for file in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"'user' were rounded"):
            read_corpus(file)


def test_line_breaks_quotes_and_entities(tmp_path):
    rows = 'a,"one\r\ntwo"\nb,bare\rreturn\nc,\nd,Привет\ne,fish &amp; chips\nf,a 5" nail\ng,"Hi" she said\n'
    result = read_corpus(write_file(tmp_path / "p.csv", "user,text\n" + rows))
    assert result["text"] == [
        "one two",
        "bare return",
        "Привет",
        "fish & chips",
        'a 5" nail',
        '"Hi" she said',
    ]
    assert result.rejected == [(3, "no_text")]


def test_lone_surrogate_is_replaced(tmp_path):
    record = '{"user": "a", "text": "cut \\ud83d", "score": NaN}'
    for content in (record + "\n", f"[{record}]"):
        assert read_corpus(write_file(tmp_path / "p.json", content))["text"] == ["cut \ufffd"]


@pytest.mark.parametrize(
    "content",
    [
        b'user,text\na,whole\nb,"cut of',
        b"user,text,lang\na,whole,en\nb,cut of",
        b'{"user": "a", "text": "whole"}\n{"user": "b", "text": "cut of',
        b'{"user": "a", "text": "whole"}\n{"user": "b", "text": "caf\xc3',
    ],
)
def test_truncated_last_line_is_rejected(tmp_path, content):
    result = read_corpus(write_file(tmp_path / "p", content))
    assert (result["text"], result.rejected) == (["whole"], [(2, "unparseable")])


def test_invalid_row_does_not_affect_other_rows(tmp_path):
    rows = b'a,"never closed\nb,caf\xc3\xa9\nc,too,many\nd,"x, y"\ne,bad \xff byte\nf,last\n'
    result = read_corpus(write_file(tmp_path / "p.csv", b"user,text\n" + rows))
    assert result["user_id", "row"] == [("b", 2), ("d", 4), ("f", 6)]
    assert result.rejected == [(1, "unparseable"), (3, "unparseable"), (5, "not_utf8")]


def test_unquoted_tsv_keeps_literal_quotes(tmp_path):
    result = read_corpus(write_file(tmp_path / "p.tsv", 'user\ttext\na\t"opens\nb\tcloses"\nc\t"whole"\n'))
    assert result["text"] == ['"opens', 'closes"', '"whole"']


def test_data_row_is_not_detected_as_header(tmp_path):
    result = read_corpus(write_file(tmp_path / "p.csv", "user,text\na,first\nb,my columns;text;id;date\n"))
    assert result["text"] == ["first", "my columns;text;id;date"]


def test_single_column_keeps_commas(tmp_path):
    result = read_corpus(
        write_file(tmp_path / "p.csv", 'text\nyes, please\n"a, b"\nuser, text\n'), no_users=True
    )
    assert result["text"] == ["yes, please", "a, b", "user, text"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_requires_encoding_option(tmp_path, encoding):
    file = write_file(tmp_path / "p.csv", CLEAN.encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        read_corpus(file)
    assert read_corpus(file, encoding=encoding)["user_id", "text", "row"] == POSTS


@pytest.mark.parametrize(
    ("header", "message", "remedy"),
    [
        ("user,text,body", "'text', 'body'.*--text-column", {"text_column": "BODY"}),
        ("user,text,text", "--text-column", {"text_column": "text (2)"}),
        ("user,author,text", "--user-column", {"user_column": "user"}),
        ("user,topic,words", "no text column.*'topic', 'words'", {"text_column": "words"}),
        ("who,topic,text", "'who', 'topic', 'text'.*--no-users", {"user_column": "who"}),
    ],
)
def test_ambiguous_column_error_names_option(tmp_path, header, message, remedy):
    file = write_file(tmp_path / "p.csv", f"{header}\na,message,c\n")
    with pytest.raises(InputError, match=message):
        read_corpus(file)
    assert read_corpus(file, **remedy)["user_id", "text"] == [("a", "c")]


@pytest.mark.parametrize(
    "timestamp_text",
    [
        "2018-10-24T20:19:24Z",
        "2018-10-24 20:19:24",
        "2018-10-24T22:19:24.000+02:00",
        "2018-10-24 20:19:24 UTC",
        "1540412364",
        "1540412364.0",
        "1540412364000",
        "1540412364000000",
        "20181024201924",
        "Wed Oct 24 20:19:24 +0000 2018",
        "Wed Oct 24 22:19:24 +0200 2018",
        "Wed Oct 24 2018 22:19:24 GMT+0200 (Central European Summer Time)",
        "24/10/2018 20:19:24",
        "10/24/18 8:19:24 PM",
        "24.10.2018 20:19:24",
        "2018/10/24 20:19:24",
        "24 October 2018 16:19:24 EDT",
        "43397.846805556",
    ],
)
def test_equivalent_time_formats(tmp_path, timestamp_text):
    result = read_corpus(
        write_file(tmp_path / "p.csv", f"user,text,date\na,b,{timestamp_text}\na,c,soon\na,d,\n")
    )
    assert result["created_at"] == [datetime(2018, 10, 24, 20, 19, 24, tzinfo=UTC), None, None]


def test_ambiguous_date_order_is_refused(tmp_path):
    rows = "user,text,date\n" + "a,b,03/04/2020\n" * 30_000
    file = write_file(tmp_path / "p.csv", rows)
    with pytest.raises(InputError, match=r"03/04/2020.*--date-order"):
        read_corpus(file)
    assert read_corpus(file, date_order="mdy")["created_at"][0] == datetime(2020, 3, 4, tzinfo=UTC)
    assert read_corpus(write_file(file, rows + "a,b,13/04/2020\n"))["created_at"][0] == datetime(
        2020, 4, 3, tzinfo=UTC
    )
    with pytest.raises(InputError, match="mixes"):
        read_corpus(write_file(file, "user,text,date\na,b,13/04/2020\na,b,04/13/2020\n"))


def test_unreadable_time_column_fails_only_period_filter(tmp_path):
    file = write_file(tmp_path / "p.csv", "user,text,time\na,b,12:30\n")
    assert read_corpus(file)["created_at"] == [None]
    with pytest.raises(InputError, match=r"'12:30'.*--time-column"):
        read_corpus(file, since="2020")


def test_parquet_with_nested_typed_and_partition_columns(tmp_path):
    table = pa.table(
        {
            "user": [{"id": 7, "name": "ana"}],
            "text": pa.array(["hi"]).dictionary_encode(),
            "date": [date(2020, 3, 4)],
            "likes": [3],
        }
    )
    (tmp_path / "lang=en").mkdir()
    pq.write_table(table, tmp_path / "lang=en" / "part-0.parquet")
    result = read_corpus(tmp_path, keep=["likes", "lang", "name"])
    assert result["user_id", "text", "created_at", "likes", "lang", "name"] == [
        ("7", "hi", datetime(2020, 3, 4, tzinfo=UTC), 3, "en", "ana")
    ]
    write_file(tmp_path / "more.csv", "user,text,likes\nb,ho,many\n")
    assert read_corpus(tmp_path, keep=["likes", "lang"])["likes", "lang"] == [("many", None), ("3", "en")]


def test_in_memory_table():
    table = pa.table({"Author": ["a", None, "c"], "Body": ["x &amp; y", "z", None]})
    batch = read_table(table, ReadOptions(), "frame", 10)
    assert batch.posts.select(["user_id", "post_id", "text"]).to_pylist() == [
        {"user_id": "a", "post_id": "frame:10", "text": "x & y"}
    ]
    assert batch.rejected.drop_columns("source").to_pydict() == {
        "row": [11, 12],
        "reason": ["no_user", "no_text"],
    }
    assert read_table(table[:0], ReadOptions()).posts.schema == batch.posts.schema


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (r"one\ntwo \ud83d\ude02", "one two 😂"),
        (r"b'caf\xc3\xa9\nnow'", "café now"),
        ("caf<U+00E9> <ed><U+00A0><U+00BD><ed><U+00B8><U+0082> <f0><9f><98><82>", "café 😂 😂"),
        ("Iâ€™m at the cafÃ©", "I’m at the café"),
        ("<p>one<br>two &lt;3</p>", "one two <3"),
        ("['one', 'two']", "one two"),
        *(
            (text, text)
            for text in (r"see C:\new ¯\_(ツ)_/¯", "a <b> tag, x<y>z", "“CAFÉ” é", "['tis] b'day")
        ),
    ],
)
def test_damaged_text_is_decoded(cell, expected):
    assert read_table(pa.table({"user": ["a"], "text": [cell]}), ReadOptions()).posts["text"].to_pylist() == [
        expected
    ]


def test_backslashes_are_text_in_a_file_with_line_breaks(tmp_path):
    file = write_file(tmp_path / "p.csv", 'user,text\na,split at \\n\nb,"one\ntwo"\n')
    assert read_corpus(file)["text"] == [r"split at \n", "one two"]


def test_headerless_table_needs_column_names(tmp_path):
    write_file(tmp_path / "a.dat", '1;ana;"the user, and the text"\n2;bo;second\n')
    write_file(tmp_path / "b.csv", "user,text\ncy,third\n")
    with pytest.raises(InputError, match=r"a\.dat seems to have no header.*--column-names"):
        read_corpus(tmp_path)
    with pytest.raises(InputError, match=r"has 2 names, but .* 3 fields"):
        read_corpus(tmp_path / "a.dat", column_names=["user", "text"])
    assert read_corpus(tmp_path, column_names="id,user,text")["user_id"] == ["ana", "bo", "cy"]


def test_placeholder_is_no_user_and_decimal_id_is_an_integer(tmp_path):
    result = read_corpus(write_file(tmp_path / "p.csv", "user,text\nREDACTED,a\n101.0,b\n1.5,c\n"))
    assert (result["user_id"], result.reasons) == (["101", "1.5"], ["no_user"])


def test_date_column_does_not_replace_unreadable_times(tmp_path):
    file = write_file(
        tmp_path / "p.csv", "user,text,created_at,date\na,b,2021-05-01 15:30:00 IST,2021-05-01\n"
    )
    with pytest.raises(InputError, match="no time of day"):
        read_corpus(file)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["3,5", "4,125", "1.234,5", "#NULL!"], [3.5, 4.125, 1234.5, np.nan]),
        (["3.5", "4,125"], [3.5, np.inf]),
    ],
)
def test_decimal_comma_is_decided_per_column(cells, expected):
    np.testing.assert_equal(to_numbers(pa.array(cells)), expected)
