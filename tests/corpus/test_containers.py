"""A platform's records give the same posts in every container."""

import json
import zipfile
from collections import Counter
from datetime import UTC, datetime

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pyarrow import feather

from ray_persona.corpus.frames import convert_frame, materialize_input
from ray_persona.corpus.options import ReadOptions
from ray_persona.scoring.sources import TableSource
from tests.corpus.helpers import read_corpus, to_json_lines, write_file

CREATED_AT = datetime(2025, 6, 2, 10, tzinfo=UTC)
ISO, EPOCH, X_TIME = "2025-06-02T10:00:00.000Z", 1748858400, "Mon Jun 02 10:00:00 +0000 2025"
PUBLIC = "https://www.w3.org/ns/activitystreams#Public"
USER = "1234567890123456789"
ACTOR = "https://a.example/users/ana"
POST = "app.bsky.feed.post"

# Each function returns the user's id, and (record, rejection reason) pairs. The accepted record has `text`.


def make_reddit(text):
    comment = {"id": "c", "author": "ana", "body": "other", "created_utc": EPOCH, "subreddit": "tea"}
    return "ana", [
        (comment | {"body": f"&gt; theirs\n\n{text}"}, None),
        (comment | {"_meta": {"was_deleted_later": True}}, "deleted"),
        (comment | {"author": "tea-ModTeam"}, "moderator"),
        (comment | {"body": "[ Removed by Reddit on account of a notice. ]"}, "removal_notice"),
        (comment | {"body": "a b *This post was mass deleted and anonymized with Redact*"}, "redacted"),
        (comment | {"body": "![gif](giphy|abc) ![img](emote|1)"}, "media_only"),
    ]


def make_x_v1(text):
    def make_tweet(post_id, **fields):
        user = {"id_str": USER, "protected": False}
        return {"id_str": post_id, "user": user, "created_at": X_TIME, "text": "other"} | fields

    return USER, [
        (make_tweet("1"), "superseded"),
        (make_tweet("3", retweeted_status={"id_str": "9", "text": "other"}), "repost"),
        (make_tweet("4", user={"id_str": "5", "protected": True}), "private"),
        (make_tweet("5"), "deleted"),
        ({"delete": {"status": {"id_str": "5"}}}, "not_a_post"),
        (
            make_tweet("2", extended_tweet={"full_text": text}, edit_history={"edit_tweet_ids": ["1", "2"]}),
            None,
        ),
    ]


def make_x_v2(text):
    def make_tweet(post_id, **fields):
        tweet = {"id": post_id, "author_id": USER, "created_at": ISO, "text": "other"}
        return tweet | {"edit_history_post_ids": [post_id]} | fields

    return USER, [
        (make_tweet("1"), "superseded"),
        (make_tweet("3", referenced_posts=[{"type": "reposted", "id": "9"}]), "repost"),
        (make_tweet("4", author={"id": USER, "protected": True}), "private"),
        (make_tweet("2", note_post={"text": text}, edit_history_post_ids=["1", "2"]), None),
    ]


def make_zeeschuimer(text):
    def make_item(**fields):
        legacy = {"user_id_str": USER, "created_at": X_TIME, "full_text": text} | fields
        return {"item_id": "1", "source_platform": "x.com", "data": {"rest_id": "1", "legacy": legacy}}

    return USER, [
        (make_item(), None),
        (make_item(retweeted_status_result={"result": {"rest_id": "9"}}), "repost"),
    ]


def make_jetstream(text):
    def make_event(operation, key, text=None, did="did:plc:a"):
        commit = {"operation": operation, "collection": POST, "rkey": key}
        commit |= {"record": {"text": text, "createdAt": "2099-01-01T00:00:00Z"}} if text else {}
        return {"did": did, "time_us": EPOCH * 10**6, "kind": "commit", "commit": commit}

    account = {"did": "did:plc:b", "time_us": EPOCH * 10**6, "kind": "account"}
    return "did:plc:a", [
        (make_event("create", "a", "other"), "deleted"),
        (make_event("create", "b", "other"), "superseded"),
        (make_event("create", "c", "other", "did:plc:b"), "deleted"),
        (make_event("update", "b", "other"), "superseded"),
        (make_event("update", "b", text), None),
        (make_event("delete", "a"), "not_a_post"),
        (account | {"account": {"active": False, "status": "deleted"}}, "not_a_post"),
    ]


def make_jetstream_frames(text):
    user, rows = make_jetstream(text)
    payloads = (
        {"did": event["did"], "seq": 1, "time": ISO} | (event.get("commit") or {"account": event["account"]})
        for event, _ in rows
    )
    return user, [
        ({"$type": "message", "payload": payload}, reason)
        for payload, (_, reason) in zip(payloads, rows, strict=True)
    ]


def make_bluesky_feed(text):
    item = {
        "post": {"uri": "at://1", "author": {"did": "did:plc:a"}, "record": {"text": text, "createdAt": ISO}}
    }
    return "did:plc:a", [
        (item | {"reason": {"$type": "app.bsky.feed.defs#reasonPin"}}, None),
        (item | {"reason": {"$type": "app.bsky.feed.defs#reasonRepost"}}, "repost"),
    ]


def make_statuses(text):
    status = {
        "id": "1",
        "created_at": ISO,
        "visibility": "public",
        "content": f"<p>{text}</p>",
        "reblog": None,
    }
    status["account"] = {"id": "7", "url": "https://a.example/@ana"}
    return ACTOR, [
        (status, None),
        (status | {"visibility": "direct"}, "private"),
        (status | {"reblog": {"id": "9"}}, "repost"),
    ]


def make_activities(text):
    def make_activity(*addresses):
        note = {"id": "n", "attributedTo": ACTOR, "content": text, "published": ISO, "to": list(addresses)}
        return {"type": "Create", "actor": ACTOR, "object": note}

    return ACTOR, [
        (make_activity("bo", PUBLIC), None),
        (make_activity("https://a.example/users/Public"), "private"),
        ({"type": "Announce", "actor": ACTOR, "object": "https://b.example/1"}, "repost"),
    ]


def make_telegram(text):
    message = {"id": 1, "type": "message", "date_unixtime": str(EPOCH), "from_id": "user1", "text": "other"}
    return "user1", [
        (message | {"text": [text[:1], {"type": "bold", "text": text[1:]}]}, None),
        (message | {"type": "service"}, "not_a_post"),
        (message | {"forwarded_from": "Bo"}, "repost"),
        (message | {"chat": {"type": "personal_chat"}}, "private"),
    ]


def make_discord(text):
    message = {"id": "1", "type": "Default", "timestamp": ISO, "content": f"> theirs\n{text}"}
    message["author"] = {"id": USER, "isBot": False}
    return USER, [
        (message, None),
        (message | {"type": "GuildMemberJoin"}, "not_a_post"),
        (message | {"author": {"id": "2", "isBot": True}}, "bot"),
        (message | {"channel": {"type": "DirectTextChat"}}, "private"),
    ]


def make_youtube(text):
    snippet = {"textDisplay": f"<b>{text}</b>", "authorChannelId": {"value": "UC1"}, "publishedAt": ISO}
    return "UC1", [
        ({"id": "t", "snippet": {"topLevelComment": {"id": "t", "snippet": snippet | fields}}}, reason)
        for fields, reason in (({}, None), ({"textDisplay": "<br>"}, "no_text"))
    ]


def make_rtweet(text):
    row = {"user_id": USER, "status_id": "1", "created_at": ISO, "screen_name": "ana", "text": text}
    row |= {"is_retweet": False, "protected": False}
    return USER, [(row, None), (row | {"is_retweet": True}, "repost"), (row | {"protected": True}, "private")]


PLATFORMS = [
    *(make_reddit, make_x_v1, make_x_v2, make_zeeschuimer, make_rtweet),
    *(make_jetstream, make_jetstream_frames, make_bluesky_feed, make_statuses, make_activities),
    *(make_telegram, make_discord, make_youtube),
]


def iter_files(directory, records):
    """Yield the path of `records` in each container."""
    nested, flat = pd.DataFrame(records), pd.json_normalize(records)
    yield write_file(directory / "lines.jsonl", to_json_lines(*records))
    yield write_file(directory / "array.json", json.dumps(records))
    yield write_file(directory / "page.json", json.dumps({"data": records, "next": "x"}, indent=1))
    yield write_file(directory / "flat.jsonl", flat.to_json(orient="records", lines=True))
    yield write_file(directory / "flat.csv", flat.to_csv(index=False))
    yield write_file(directory / "nested.csv", nested.to_csv(index=False))
    for name, frame in (("nested", nested), ("flat", flat)):
        pq.write_table(convert_frame(frame), path := directory / f"{name}.parquet")
        yield path
    with materialize_input(pd.DataFrame({"items": [records], "page": [1]})) as path:
        yield path
    feather.write_feather(convert_frame(nested), path := directory / "nested.feather")
    yield path
    flat.to_excel(path := directory / "flat.xlsx", index=False)
    yield path
    with zipfile.ZipFile(path := directory / "both.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/a.jsonl", to_json_lines(*records[:1]))
        archive.writestr("export/b.csv", flat[1:].to_csv(index=False))
    yield path


def read_chunks(table):
    """Read `table` with a chunk per row, as the blocks of a Ray Dataset."""
    chunks = [table.slice(index, 1) for index in range(len(table))]
    source = TableSource(chunks, [1] * len(chunks), [], pa.table, ReadOptions())
    batches = [batch for index in range(source.plan_units()) for batch in source.read(index)]
    posts = [post for batch in batches for post in batch.posts.to_pylist()]
    return posts, [reason for batch in batches for reason in batch.rejected["reason"].to_pylist()]


@pytest.mark.parametrize("make_rows", PLATFORMS)
@settings(max_examples=2, phases=[Phase.generate])
@given(
    words=st.lists(
        st.sampled_from(["soup,", "it's", '"hot"', "café", "漢😀", "a;b|c"]), min_size=2, max_size=5
    )
)
def test_every_container_gives_the_same_posts(tmp_path_factory, make_rows, words):
    user, rows = make_rows(text := " ".join(words))
    records = [record for record, _ in rows]
    expected = [(user, CREATED_AT, text)], Counter(reason for _, reason in rows if reason)
    results = {
        "nested frame": read_chunks(convert_frame(pd.DataFrame(records))),
        "page as a frame": read_chunks(convert_frame(pd.DataFrame({"results": records, "next": "x"}))),
        "flat frame": read_chunks(convert_frame(pd.json_normalize(records))),
    }
    for path in iter_files(tmp_path_factory.mktemp("containers"), records):
        result = read_corpus(path)
        results[str(path).rpartition("/")[2]] = result.posts, result.reasons
    for container, (posts, reasons) in results.items():
        actual = [(post["user_id"], post["created_at"], post["text"]) for post in posts], Counter(reasons)
        assert actual == expected, container


@pytest.mark.parametrize("make_rows", [make_reddit, make_x_v1, make_jetstream])
def test_keep_deleted_scores_only_deleted_posts_in_addition(tmp_path, make_rows):
    _, rows = make_rows("some words")
    for index, (record, _) in enumerate(rows):
        write_file(tmp_path / f"{index}.jsonl.gz", to_json_lines(record))
    reasons = [reason for _, reason in rows if reason]
    assert read_corpus(tmp_path).reasons == reasons
    assert read_corpus(tmp_path, keep_deleted=True).reasons == [name for name in reasons if name != "deleted"]
