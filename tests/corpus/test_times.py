"""Parsing of times, time zones and sentinels."""

import json
from datetime import UTC, date, datetime, timedelta

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_persona.cli import main
from ray_persona.corpus import times
from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.reading import open_corpus, read_table
from ray_persona.corpus.times import to_timestamps
from tests.corpus.helpers import read_corpus, write_file

TEXTS_BY_INSTANT = {
    "2024-02-01T04:30Z": [
        "2024-01-31T23:30:00-05:00",
        "2024-01-31 23:30:00 EST",
        "Wed, 31 Jan 2024 23:30:00 -0500",
        "Wed, 31 Jan 2024 23:30:00 EST",
        "Wed Jan 31 23:30:00 EST 2024",
        "Wed Jan 31 23:30:00 -0500 2024",
        "2024-01-31 23:30:00 -0500",
        "2024-01-31 23:30:00-05",
        "2024-01-31 23:30:00 UTC-5",
        "Wed Jan 31 2024 23:30:00 GMT-0500 (Eastern Standard Time)",
        "2024-01-31T23:30:00-05:00[America/New_York]",
        "2024-01-31 23:30:00 America/New_York",
        "1/31/2024 11:30 PM EST",
        "Jan 31, 2024 at 11:30 PM ET",
        "2024-02-01 10:00 UTC+5:30",
        "2024-02-01 13:30:00 JST",
        "2024-02-01T04:30:00Z[UTC]",
        "2024-02-01t04:30:00z",
        "2024-02-01 04:30:00 UTC",
        "20240201T053000+0100",
    ],
    "2024-08-01T03:30Z": ["2024-07-31 23:30:00 America/New_York"],
    "2024-02-01T07:30Z": ["2024-01-31 23:30:00 PST"],
    "2024-01-31T22:30Z": ["2024-01-31 23:30:00 CET"],
    "2024-01-31T23:30Z": [
        "1/31/2024 11:30 PM",
        "Jan 31, 2024 11:30 PM",
        "2024-01-31 11:30:00 PM",
        "20240131233000",
        "202401312330",
        "31.01.2024 23.30.00",
    ],
    "2024-01-31T00:00Z": ["20240131", "31-Jan-24", "2024/01/31"],
    "2024-02-01T04:30:00.5Z": [
        "1706761800.5",
        "2024-02-01T05:30:00.500000001+01:00",
        "2024-02-01 04:30:00.5000001",
    ],
}
UNREADABLE_TEXTS = [
    *("2024", "202401", "2024-01", "2024-W05", "Fri Jan 2024"),
    *("0", "-1", "9999-12-31", "0001-01-01", "1970-01-01T00:00:00Z", "1969-12-31 19:00:00", "1900-01-01"),
    *("2024-02-30", "20240230", "202402301200", "20240131250000", "Fri Feb 30 10:00:00 +0000 2024"),
    *("2024013123", "310120242330", "1.70676E+09", "2147483647", "03 04 2020", "2024-01-31-05:00"),
    *(f"2024-01-31 23:30 {zone}" for zone in ("CST", "IST", "BST", "Mars/Base", "(Eastern Standard Time)")),
    "2024-11-03 01:30 America/New_York",  # repeated
    "2024-03-10 02:30 America/New_York",  # skipped
]
EXPECTED = {
    text: datetime.fromisoformat(instant) for instant, texts in TEXTS_BY_INSTANT.items() for text in texts
} | dict.fromkeys(UNREADABLE_TEXTS)


@pytest.mark.parametrize(("text", "expected"), EXPECTED.items())
def test_text_gives_its_instant_or_null(text, expected):
    assert to_timestamps(pa.array([text])).to_pylist() == [expected]


@given(st.lists(st.sampled_from(list(EXPECTED)), min_size=2, max_size=30))
def test_result_is_independent_of_the_other_rows(texts):
    assert to_timestamps(pa.array(texts)).to_pylist() == [EXPECTED[text] for text in texts]


@pytest.mark.parametrize("data_type", [pa.int64(), pa.float64(), pa.decimal128(20, 0)])
def test_numeric_columns_match_their_text(data_type):
    texts = [text for text in EXPECTED if text.lstrip("-").isdigit()]
    values = pa.array(map(int, texts), pa.int64()).cast(data_type)
    assert to_timestamps(values).to_pylist() == [EXPECTED[text] for text in texts]


@pytest.mark.parametrize(
    "time_format",
    ["%FT%TZ", "%FT%T+00:00", "%F %T", "%F %T UTC", "%a %b %d %T +0000 %Y", "%Y%m%d%H%M%S", "%Y%m%d%H%M"],
)
def test_common_formats_are_vectorized_for_every_day(time_format, monkeypatch):
    scalar_texts = []
    monkeypatch.setattr(times, "_parse_time", lambda text, _: scalar_texts.append(text))
    start = datetime(1995, 1, 1, tzinfo=UTC)
    instants = [start + timedelta(days=index, minutes=index % 1440) for index in range(15_000)]
    texts = pa.array([instant.strftime(time_format) for instant in instants] + ["2023-02-29 10:00:00"])
    assert to_timestamps(texts).to_pylist() == [*instants, None]
    assert scalar_texts == ["2023-02-29 10:00:00"]


def test_file_counts_its_unreadable_times(tmp_path, capsys):
    rows = [f'a,post {index},"{text}"\n' for index, text in enumerate([*EXPECTED, "", " ", "NaT"])]
    file = write_file(tmp_path / "p.csv", "user,text,created_at\n" + "".join(rows) + ",rejected,soon\n")
    assert read_corpus(file)["created_at"] == [*EXPECTED.values(), None, None, None]
    assert main(["inspect", str(file), "--no-timing", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["unreadable_times"] == len(UNREADABLE_TEXTS)
    main(["inspect", str(file), "--no-timing"])
    assert f"unreadable: {len(UNREADABLE_TEXTS)}." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("sentinel", "valid"),
    [(0, 20240131), ("0001-01-01", "2024-01-31"), (date(9999, 12, 31), date(2024, 1, 31))],
)
def test_leading_sentinels_do_not_disable_the_column(sentinel, valid):
    table = pa.table({"user": ["a"] * 201, "text": ["b"] * 201, "date": [sentinel] * 200 + [valid]})
    batch = read_table(table, ReadOptions(time_column="date"))
    assert batch.posts["created_at"].drop_null().to_pylist() == [datetime(2024, 1, 31, tzinfo=UTC)]
    assert batch.unreadable_times == 200


def test_column_of_years_is_counted_as_unreadable(tmp_path):
    corpus = open_corpus(write_file(tmp_path / "p.csv", "user,text,date\na,b,2023\na,c,2024\na,d,\n"))
    (batch,) = corpus.read(corpus.splits[0])
    assert (batch.posts["created_at"].null_count, batch.unreadable_times) == (3, 2)
