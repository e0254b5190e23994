"""Real exports and corpora, compared with reference parsers that use only the standard library."""

import csv
import json
import re
from collections import Counter
from compression import zstd

import pytest

from ray_persona.corpus.labels.corpus import open_labelled_corpus
from ray_persona.corpus.options import LabelOptions
from tests.corpus.helpers import read_all_splits, read_corpus


def read_json_lines(file):
    data = file.read_bytes()
    if file.suffix == ".zst":
        data = zstd.decompress(data, options={zstd.DecompressionParameter.window_log_max: 31})
    return [json.loads(line) for line in data.splitlines()]


def is_own_reddit_text(author, body):
    own_lines = [
        line for line in body.splitlines() if line.strip() and not line.strip().startswith(("&gt;", ">"))
    ]
    return author not in ("[deleted]", "AutoModerator") and own_lines not in (
        [],
        ["[deleted]"],
        ["[removed]"],
    )


def list_x_v2_rows(file):
    for tweet in (tweet for line in read_json_lines(file) for tweet in line.get("data", [line])):
        reference_types = [other["type"] for other in tweet.get("referenced_tweets", [])]
        yield "retweeted" not in reference_types and (tweet["author_id"], tweet["id"])


def list_bluesky_rows(file):
    for event in read_json_lines(file):
        commit = event.get("commit", {})
        is_post = commit.get("operation") == "create" and commit["collection"] == "app.bsky.feed.post"
        uri = (
            is_post
            and commit["record"]["text"]
            and f"at://{event['did']}/app.bsky.feed.post/{commit['rkey']}"
        )
        yield uri and (event["did"], uri)


def list_outbox_rows(file):
    for item in json.loads(file.read_text())["orderedItems"]:
        is_public = item["type"] == "Create" and any(to.endswith("#Public") for to in item["to"] + item["cc"])
        yield is_public and item["object"]["content"] and (item["actor"], item["object"]["id"])


def list_archive_rows(directory):
    account, tweets = (
        json.loads((directory / "data" / name).read_text().partition("=")[2])
        for name in ("account.js", "tweet.js")
    )
    for tweet in (item["tweet"] for item in tweets):
        yield not tweet["full_text"].startswith("RT @") and (
            account[0]["account"]["accountId"],
            tweet["id_str"],
        )


def list_reddit_rows(file):
    return [
        is_own_reddit_text(comment["author"], comment["body"]) and (comment["author"], comment["id"])
        for comment in read_json_lines(file)
    ]


EXPORTS = {  # for each row: its user and id if it should be scored
    "reddit/RC_2005-12.zst": list_reddit_rows,
    "reddit/RC_2019-sample.zst": list_reddit_rows,
    "convokit/utterances.jsonl": lambda file: [
        is_own_reddit_text(utterance["speaker"], utterance["text"])
        and (utterance["speaker"], utterance["id"])
        for utterance in read_json_lines(file)
    ],
    "x-api-v1/timeline.json": lambda file: [
        "retweeted_status" not in tweet and (tweet["user"]["id_str"], tweet["id_str"])
        for tweet in json.loads(file.read_text())
    ],
    "x-api-v2/pages.jsonl": list_x_v2_rows,
    "x-api-v2/flattened.jsonl": list_x_v2_rows,
    "x-api-v2/edited.jsonl": list_x_v2_rows,
    "x-archive": list_archive_rows,
    "bluesky/jetstream-v1.jsonl": list_bluesky_rows,
    "mastodon/outbox.json": list_outbox_rows,
    "mastodon/statuses.jsonl": lambda file: [
        status["visibility"] in ("public", "unlisted")
        and not status["reblog"]
        and (status["uri"].partition("/statuses/")[0], status["uri"])
        for status in read_json_lines(file)
    ],
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_matches_reference(real_data, name):
    rows = list(EXPORTS[name](real_data / "exports" / name))
    result = read_corpus(real_data / "exports" / name)
    assert result["user_id", "post_id"] == [row for row in rows if row]
    assert len(result.posts) + len(result.rejected) == len(rows)
    assert None not in result["created_at"]


def test_directory_of_all_exports(real_data):
    expected = Counter(
        row for name, rows in EXPORTS.items() for row in rows(real_data / "exports" / name) if row
    )
    assert Counter(read_corpus(real_data / "exports")["user_id", "post_id"]) == expected


@pytest.mark.parametrize(
    ("name", "task", "targets", "users"),
    [
        ("pan15/english-test", "traits", 5, 142),
        ("pan15/spanish-train", "traits", 5, 100),
        ("pan15/italian-train", "traits", 5, 38),
        ("pan15/dutch-train", "traits", 5, 34),
        ("kaggle-mbti/dev.csv", "types", 4, 410),
        ("essays/test.csv", "traits", 5, 519),
        ("persuasion/test.csv", "traits", 5, 317),
    ],
)
def test_labelled_users(real_data, name, task, targets, users):
    table = real_data / "persuasion" / "users.csv" if "persuasion" in name else None
    labelled = open_labelled_corpus(real_data / name, None, LabelOptions(labels=table))
    result = read_all_splits(labelled)
    assert (labelled.task, len(labelled.targets), len(set(result["user_id"]))) == (task, targets, users)
    assert set(result.reasons) <= {"no_text", "repost"}


@pytest.mark.parametrize(
    "name",
    ["goemotions/dev.tsv", "reuters/test.jsonl", *(f"brighter/{x}-test.csv" for x in ("chn", "eng", "esp"))],
)
def test_labelled_posts(real_data, name):
    file = real_data / name
    with file.open(newline="") as text:
        if file.suffix == ".tsv":
            names = (file.parent / "emotions.txt").read_text().split()
            expected = [
                {names[int(n)] for n in re.findall(r"\d+", row[1])} for row in csv.reader(text, "excel-tab")
            ]
        elif file.suffix == ".csv":
            expected = [
                {label for label, value in row.items() if value == "1"} for row in csv.DictReader(text)
            ]
        else:
            expected = [set(row["labels"]) for row in read_json_lines(file)]
    labelled = open_labelled_corpus(file)
    label_rows = read_all_splits(labelled)["truth"]
    assert [
        {name for name, is_positive in zip(labelled.targets, row, strict=True) if is_positive}
        for row in label_rows
    ] == expected
