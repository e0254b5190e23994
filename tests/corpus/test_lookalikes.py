"""Ordinary tables and texts that resemble a platform's, and markers in unusual layouts."""

import pandas as pd
import pytest

from tests.corpus.helpers import read_corpus, to_json_lines, write_file


def read_row(directory, **row):
    return read_corpus(write_file(directory / "p.csv", pd.DataFrame([row]).to_csv(index=False)))


@pytest.mark.parametrize(
    "text",
    [
        r"$\nu = \frac{a}{\tau}$",
        r"open \\node\new",
        "close it with </div> if a<b and c>d",
        '["a", 1, 2]',
        '[{"a": 1}]',
        "NU KÖR VI PÅ…",
        "“MINHA IRMÃ”",
        "I had my old posts deleted with Redact",
    ],
)
def test_undamaged_text_is_unchanged(tmp_path, text):
    assert read_row(tmp_path, user="a", text=text)["text"] == [text]


@pytest.mark.parametrize(
    "row",
    [
        {"user_id": "7", "text": "one", "text_original": "eins"},
        {"user_id": "7", "text": "one", "response_id": "r", "start_date": "2020-01-01"},
        {"user_id": "7", "text": "one", "id": "1", "user": "Ana", "reply_to": "0"},
        {"author_id": "7", "content": "one", "mentions": "", "type": "2"},
        {"user_id": "7", "text": "one", "retweeted_status": "no"},
        *({"user_id": "7", "text": "one", "retweeted_id": value} for value in ("-1", "0.0", "N/A", r"\N")),
    ],
)
def test_ordinary_table_keeps_its_user_and_text(tmp_path, row):
    assert read_row(tmp_path, **row)["user_id", "text"] == [("7", "one")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"author.id": "7", "content": "one", "channel.type": 1.0}, "private"),
        ({"author": "a", "body": "one", "subreddit": "tea", "was_deleted_later": True}, "deleted"),
        ({"tweet_id": 1, "user": "a", "text": "one", "referenced_tweets": [{"type": "retweeted"}]}, "repost"),
        ({"id": 1, "user": "a", "text": "one", "referenced_tweets.0.type": "retweeted"}, "repost"),
        ({"user": "a", "text": "a b -- mass deleted/edited with redact.dev"}, "redacted"),
    ],
)
def test_marked_row_is_rejected(tmp_path, row, expected):
    assert read_row(tmp_path, **row).reasons == [expected]


def test_discord_csv_is_recognized(tmp_path):
    result = read_row(tmp_path, AuthorID="7", Author="a", Content="hi <@8>", Attachments="", Reactions="")
    assert result["user_id", "text"] == [("7", "hi @8")]


def test_marker_after_the_sampled_records_is_applied(tmp_path):
    post = {"user": "a", "text": "one"}
    lines = to_json_lines(*[post] * 1500, post | {"visibility": "direct"}, post | {"is_retweet": True})
    assert read_corpus(write_file(tmp_path / "p.jsonl", lines)).reasons == ["private", "repost"]


def test_record_with_the_text_column_is_not_unwrapped(tmp_path):
    lines = to_json_lines(
        {"user": "a", "answer": "one", "results": []},
        {"user": "b", "answer": "two", "comments": [{"user": "c", "text": "three"}]},
    )
    result = read_corpus(write_file(tmp_path / "p.jsonl", lines), text_column="answer")
    assert result["user_id", "text"] == [("a", "one"), ("b", "two")]
