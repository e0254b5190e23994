"""Round trips through every format, and fuzzing: a corrupt file yields posts or an InputError.

To fuzz for longer: FUZZ_CASES=20000 pytest tests/corpus/test_properties.py -k corrupt
"""

import csv
import html
import io
import json
import os
import random
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_persona.corpus import reading
from ray_persona.corpus.labels.corpus import open_labelled_corpus
from ray_persona.corpus.readers import streams
from ray_persona.errors import InputError
from ray_persona.text.normalization import clean_texts
from tests.corpus.helpers import COMPRESSORS, read_all_splits, read_corpus, to_json_lines, write_file

NAMES = ["user_id", "post_id", "created_at", "text"]
ids = st.sampled_from(["007", "7", "NA", "null", "1234567890123456789", "a,b", 'x"y', "ü"])
fragments = st.sampled_from([*",;|\t\"'\n\r\\ aя漢😀", '""', "\r\n", "&amp;", "text", '{"a": 1}', "<b>"])
texts = st.lists(fragments, max_size=12).map(lambda parts: "".join(parts) + "z")
times = st.integers(10**9, 2 * 10**9).map(lambda seconds: datetime.fromtimestamp(seconds, UTC))
tables = st.lists(st.tuples(ids, ids, times, texts), min_size=1, max_size=12)


def make_delimited_writer(separator, **dialect):
    def write_rows(rows):
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=separator, **dialect).writerows([NAMES, *rows])
        return buffer.getvalue()

    return write_rows


def write_parquet(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.table(list(map(list, zip(*rows, strict=True))), NAMES), buffer, row_group_size=5)
    return buffer.getvalue()


def make_json_writer(make_record, serialize=lambda records: to_json_lines(*records)):
    return lambda rows: serialize(
        [make_record(user, post, time.isoformat(), text) for user, post, time, text in rows]
    )


def make_plain_record(*values):
    return dict(zip(NAMES, values, strict=True))


def make_status(user, post, time, text):
    content = html.escape(html.unescape(text))
    return {
        "id": post,
        "account": {"id": user},
        "created_at": time,
        "content": content,
        "visibility": "public",
    }


def make_activity(user, post, time, text):
    note = {"id": post, "attributedTo": user, "published": time, "to": "as:Public"}
    return {"type": "Create", "object": note | {"content": html.escape(html.unescape(text))}}


WRITERS = {
    "csv": make_delimited_writer(","),
    "semicolons": make_delimited_writer(";", quoting=csv.QUOTE_ALL),
    "tsv": make_delimited_writer("\t"),
    "bars": make_delimited_writer("|"),
    "parquet": write_parquet,
    "jsonl": make_json_writer(make_plain_record),
    "json": make_json_writer(
        make_plain_record, lambda records: json.dumps(records, indent=1, ensure_ascii=False)
    ),
    "reddit": make_json_writer(
        lambda user, post, time, text: {"author": user, "id": post, "created_utc": time, "body": text}
    ),
    "x-v1": make_json_writer(
        lambda user, post, time, text: {
            "user": {"id_str": user},
            "id_str": post,
            "created_at": time,
            "text": text,
        }
    ),
    "x-v2": make_json_writer(
        lambda user, post, time, text: {
            "data": [{"author_id": user, "id": post, "created_at": time, "text": text}]
        }
    ),
    "statuses": make_json_writer(make_status),
    "outbox": make_json_writer(
        make_activity, lambda records: json.dumps({"@context": "", "orderedItems": records})
    ),
    "convokit": make_json_writer(
        lambda user, post, time, text: {
            "speaker": user,
            "id": post,
            "timestamp": time,
            "text": text,
            "root": post,
        }
    ),
}


@contextmanager
def patch_block_sizes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "BLOCK_BYTES", 97)
        patch.setattr(streams, "FIRST_BLOCK_BYTES", 256)
        patch.setattr(reading, "SPLIT_BYTES", 90)
        yield


@pytest.mark.parametrize("format_name", WRITERS)
@settings(max_examples=15)
@given(rows=tables, suffix=st.sampled_from(["", *COMPRESSORS]))
def test_table_round_trip(tmp_path_factory, format_name, rows, suffix):
    file = write_file(tmp_path_factory.getbasetemp() / f"posts{suffix}", WRITERS[format_name](rows))
    cleaned = clean_texts(pa.array([text for *_, text in rows])).to_pylist()
    expected = [
        (*row[:3], text, row_number)
        for row_number, (row, text) in enumerate(zip(rows, cleaned, strict=True), 1)
    ]
    assert read_corpus(file)[(*NAMES, "row")] == expected


CREATED_AT = datetime(2020, 3, 24, tzinfo=UTC)
ROWS = [
    (f"u{index % 3}", f"p{index}", CREATED_AT, f'post "{index}",\r\nя &amp; <b>' if index % 2 else "plain")
    for index in range(12)
]
POST = {"operation": "create", "collection": "app.bsky.feed.post", "rkey": "k"}
LINK = {"index": {"byteStart": 0, "byteEnd": 1}, "features": [{"uri": "https://x"}]}
SEEDS = {format_name: writer(ROWS) for format_name, writer in WRITERS.items()} | {
    "bluesky": to_json_lines(
        {"did": "d", "kind": "c", "commit": POST | {"record": {"text": "x", "facets": [LINK]}}}
    ),
    "archive": 'window.YTD.tweets.part0 = [{"tweet": {"id": "1", "created_at": "2020", "full_text": "x"}}]',
    "pan": '<?xml version="1.0" encoding="UTF-8"?><author><document><![CDATA[x]]></document></author>',
    "kaggle": "type,posts\nINFJ,'a|||b'\nESTP,c\n",
    "essays": "#AUTHID,TEXT,cEXT,cNEU,cAGR,cCON,cOPN\na,b,y,n,y,n,y\n",
    "lists": "user,text,date,labels,joy\na,b,24/03/2020 8:00 PM,\"['x', 'y']\",1\nb,c,Mar 3 2020,z,0\n",
}
MUTATION_BYTES = [
    *(bytes([byte]) for byte in b'",;|\t\r\n\\{}[]:\0\xff 0-/'),
    b"null",
    b"[]",
    b"{}",
    b"9" * 25,
    b"\\ud83d",
]


def corrupt_bytes(data, rng):
    for _ in range(rng.randint(1, 4)):
        offset = rng.randrange(len(data) + 1)
        match rng.randrange(5):
            case 0:
                data = data[:offset] + data[offset + rng.randint(1, 20) :]
            case 1:
                data = data[:offset] + data[rng.randrange(len(data) + 1) :][:40] + data[offset:]
            case 2 if (start := data.find(b'": "', offset)) > 0:  # a value of another type
                data = (
                    data[: start + 3]
                    + rng.choice(MUTATION_BYTES[-5:-1])
                    + data[data.find(b'"', start + 4) + 1 :]
                )
            case _:
                data = data[:offset] + rng.choice(MUTATION_BYTES) + data[offset:]
    return data


def read_raw_rows(corpus_file, spans):
    row_batches = [
        batch
        for span in spans
        for batch in corpus_file.reader.iter_rows(span, corpus_file.mapping.required_columns)
    ]
    cells = [
        text
        for batch in row_batches
        for text in batch.cells[corpus_file.mapping.columns.text[-1]].to_pylist()
    ]
    return (
        cells,
        [row_number for batch in row_batches for row_number in batch.row_numbers],
        sorted(row for batch in row_batches for row in batch.invalid_rows),
    )


@pytest.mark.parametrize("format_name", SEEDS)
def test_corrupt_file_is_read_or_refused_independently_of_splits(tmp_path, format_name):
    seed = SEEDS[format_name] if isinstance(SEEDS[format_name], bytes) else SEEDS[format_name].encode()
    assert read_corpus(write_file(tmp_path / "posts", seed), no_users=True).posts
    for case in range(int(os.environ.get("FUZZ_CASES", 20))):
        file = write_file(tmp_path / "posts", corrupt_bytes(seed, random.Random(case)))
        with suppress(InputError):
            if format_name in ("kaggle", "essays", "lists"):
                read_all_splits(open_labelled_corpus(file))
            options = reading.ReadOptions(no_users=format_name == "archive")
            corpus = reading.open_corpus(file, options)
            read_all_splits(corpus)
            expected = read_raw_rows(corpus.files[0], [streams.Span()])
            with patch_block_sizes():
                assert read_raw_rows(corpus.files[0], corpus.files[0].reader.compute_spans(90)) == expected, (
                    case
                )


@pytest.mark.parametrize("format_name", ["csv", "jsonl", "parquet"])
def test_splits_preserve_row_numbers(tmp_path, format_name):
    corpus = reading.open_corpus(
        write_file(tmp_path / "posts", WRITERS[format_name](ROWS * 5)), reading.ReadOptions(id_column="")
    )
    with patch_block_sizes():
        result = read_all_splits(corpus)
    assert len(corpus.splits) > 10
    assert result["post_id"] == [f"posts:{row}" for row in range(1, 61)]
    assert result["text"] == clean_texts(pa.array([text for *_, text in ROWS * 5])).to_pylist()
