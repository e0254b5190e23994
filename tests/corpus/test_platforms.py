"""The rules of each platform, on invented records."""

import json
from datetime import UTC, datetime

import pytest

from ray_persona.errors import InputError
from tests.corpus.helpers import read_corpus, to_json_lines, write_file

CREATED_AT = datetime(2018, 10, 10, 20, 19, 24, tzinfo=UTC)
ISO, EPOCH, X_TIME = "2018-10-10T20:19:24.000Z", 1539202764, "Wed Oct 10 20:19:24 +0000 2018"
PUBLIC = "https://www.w3.org/ns/activitystreams#Public"
FIELDS = ("user_id", "post_id", "created_at", "text")


def test_reddit(tmp_path):
    def make_comment(author, body, **fields):
        return {"id": "c1", "author": author, "body": body, "created_utc": EPOCH, "subreddit": "tea"} | fields

    body = "&gt; their words\n\nSee [the guide](https://example.org/a_(b)) &amp; `&amp;lt;`\n\n&amp;#x200B;"
    submission = {
        "id": "s1",
        "author": "bo",
        "title": "A title",
        "created_utc": str(EPOCH),
        "subreddit": "Jam",
    }
    file = write_file(
        tmp_path / "RC_2018-10.zst",
        to_json_lines(
            make_comment("ana", body),
            make_comment("[deleted]", "orphan"),
            make_comment("ana", "[removed]"),
            make_comment("AutoModerator", "rules"),
            make_comment("ana", "&gt; only a quote"),
            submission | {"selftext": "and more"},
            submission | {"selftext": "[deleted]"},
        ),
    )
    result = read_corpus(file)
    assert result[FIELDS] == [
        ("ana", "c1", CREATED_AT, "See the guide & `&lt;`"),
        ("bo", "s1", CREATED_AT, "A title and more"),
        ("bo", "s1", CREATED_AT, "A title"),
    ]
    assert result.rejected == [(2, "no_user"), (3, "no_text"), (4, "automoderator"), (5, "no_text")]
    selected = read_corpus(file, where="subreddit=jam", keep=["subreddit", "text"])
    assert selected["subreddit", "kept_text"] == [("Jam", "A title and more"), ("Jam", "A title")]
    assert (selected.filtered, selected.rejected) == (5, [])
    table = write_file(tmp_path / "p.csv", f'id,author,body,created_utc\nc1,ana,"{body}",{EPOCH}\n')
    assert read_corpus(table)[(*FIELDS, "text_hash")] == result[(*FIELDS, "text_hash")][:1]


@pytest.mark.parametrize("serialize", [lambda records: to_json_lines(*records), json.dumps])
def test_x_v1(tmp_path, serialize):
    user = {"id_str": "1234567890123456789", "screen_name": "ana"}
    tweet = {
        "id": 1.1e18,
        "id_str": "11",
        "user": user,
        "created_at": X_TIME,
        "text": "short…",
        "source": "web",
    }
    records = [
        {"delete": {"status": {"id_str": "9"}}},
        tweet | {"extended_tweet": {"full_text": "extended"}},
        tweet | {"full_text": "full"},
        tweet | {"retweeted_status": tweet},
        tweet | {"user": user | {"protected": True}},
        {"limit": {"track": 3}},
    ]
    file = write_file(tmp_path / "stream", serialize(records))
    result = read_corpus(file)
    assert result[FIELDS] == [(user["id_str"], "11", CREATED_AT, text) for text in ("extended", "full")]
    assert result.rejected == [(1, "not_a_post"), (4, "repost"), (5, "private"), (6, "not_a_post")]
    assert read_corpus(file, user_column="screen_name", keep="source")["user_id", "kept_source"][0] == (
        "ana",
        "web",
    )


def test_x_v2(tmp_path):
    def make_tweet(post_id, text, **fields):
        return {"id": str(post_id), "author_id": "7", "created_at": ISO, "text": text} | fields

    page = [
        make_tweet(1, "cut…", note_tweet={"text": "whole"}),
        make_tweet(2, "theirs", referenced_tweets=[{"type": "retweeted", "id": "9"}]),
        make_tweet(3, "my remark", referenced_tweets=[{"type": "quoted", "id": "9"}]),
        make_tweet(4, "typpo", edit_history_tweet_ids=["4"]),
    ]
    includes = {"tweets": [make_tweet(9, "other people's")], "users": [{"id": "7", "username": "ana"}]}
    file = write_file(
        tmp_path / "twarc.jsonl",
        to_json_lines(
            {"data": page, "includes": includes},
            {"data": make_tweet(5, "typo", edit_history_tweet_ids=["4", "5"])},
            {"errors": [{"title": "disconnect"}]},
            make_tweet(6, "flat"),
        ),
    )
    result = read_corpus(file, keep="author.username")
    texts = {"1": "whole", "3": "my remark", "5": "typo", "6": "flat"}
    assert result[FIELDS] == [("7", post_id, CREATED_AT, text) for post_id, text in texts.items()]
    assert result.rejected == [(1, "repost"), (1, "superseded"), (3, "not_a_post")]
    assert result["author.username"][0] == "ana"


def test_x_archive(tmp_path):
    def write_part(name, content_type, key, *items):
        content = json.dumps([{key: item} for item in items], indent=2)
        return write_file(tmp_path / "data" / name, f"window.YTD.{content_type}.part0 = {content}")

    full_text = "A long thought about tea & jam that goes on for more than a post may hold, to its end."
    tweet = {"id_str": "1", "created_at": X_TIME}
    write_part("account.js", "account", "account", {"accountId": "42"})
    truncated_text = "@bo " + full_text[:70].replace("&", "&amp;") + "… https://t.co/x"
    write_part(
        "tweets.js",
        "tweets",
        "tweet",
        tweet | {"full_text": truncated_text},
        tweet | {"full_text": "RT @bo: theirs"},
    )
    write_part("tweets-part1.js", "tweets", "tweet", tweet | {"id_str": "2", "full_text": "another"})
    write_part("note-tweet.js", "note_tweet", "noteTweet", {"createdAt": ISO, "core": {"text": full_text}})
    messages = write_part("direct-messages.js", "direct_messages", "dmConversation", {"text": "secret"})
    write_file(tmp_path / "data" / "direct_messages_media" / "list.csv", "user,text\na,secret\n")
    for path in (tmp_path, tmp_path / "data" / "*.js"):
        result = read_corpus(path)
        assert sorted(result[FIELDS]) == [
            ("42", "1", CREATED_AT, full_text),
            ("42", "2", CREATED_AT, "another"),
        ]
        assert result.reasons == ["repost"]
    with pytest.raises(InputError, match="never read"):
        read_corpus(messages)


def test_bluesky(tmp_path):
    def make_event(operation="create", collection="app.bsky.feed.post", **record):
        commit = {"operation": operation, "collection": collection, "rkey": "k"}
        return {
            "did": "did:plc:a",
            "kind": "commit",
            "commit": commit | {"record": record | {"createdAt": ISO}},
        }

    link = {"index": {"byteStart": 6, "byteEnd": 23}, "features": [{"uri": "https://example.org/story"}]}
    file = write_file(
        tmp_path / "jetstream.jsonl",
        to_json_lines(
            make_event(collection="app.bsky.feed.like"),
            make_event(text="Café example.org/st... now", facets=[link], langs=["fr", "en"]),
            make_event("delete", collection="app.bsky.feed.like"),
            {"did": "did:plc:a", "kind": "identity"},
            make_event(text="hola", langs=["es"]),
            {"did": "did:plc:a", "kind": "commit", "commit": 5},
        ),
    )
    result = read_corpus(file, where="langs=en")
    uri = "at://did:plc:a/app.bsky.feed.post/k"
    assert result[FIELDS] == [("did:plc:a", uri, CREATED_AT, "Café https://example.org/story now")]
    assert (result.reasons, result.filtered) == (["not_a_post"] * 4, 1)


HTML = (
    '<p><span class="h-card"><a href="https://example.org/@bo">@<span>bo</span></a></span> 1 &lt;b&gt; 2</p>'
    "<blockquote><p>theirs</p></blockquote><p>next<br />line &amp;amp;</p>"
)
PLAIN_TEXT = "@bo 1 <b> 2 next line &amp;"


@pytest.mark.parametrize("indent", [None, 2])
def test_mastodon_outbox(tmp_path, indent):
    def make_note(to, cc):
        post = {"id": "n1", "attributedTo": "ana", "content": HTML, "published": ISO, "to": to, "cc": cc}
        return {"type": "Create", "object": post}

    items = [
        make_note([PUBLIC], []),
        make_note(["ana/followers"], [PUBLIC]),
        make_note(["ana/followers"], []),
        make_note(["bo"], None),
        {"type": "Announce", "actor": "ana", "object": "https://example.org/1", "to": [PUBLIC]},
    ]
    write_file(
        tmp_path / "outbox.json",
        json.dumps({"@context": [], "orderedItems": items, "id": "o"}, indent=indent),
    )
    write_file(
        tmp_path / "likes.json", json.dumps({"@context": [], "orderedItems": ["https://example.org/2"]})
    )
    result = read_corpus(tmp_path)
    assert result[FIELDS] == [("ana", "n1", CREATED_AT, PLAIN_TEXT)] * 2
    assert result.rejected == [(3, "private"), (4, "private"), (5, "repost")]


def test_mastodon_statuses(tmp_path):
    status = {"id": "1", "account": {"id": "7"}, "content": HTML, "created_at": ISO, "reblog": None}
    statuses = [
        status | {"visibility": visibility} for visibility in ("public", "unlisted", "private", "direct")
    ]
    file = write_file(tmp_path / "s.jsonl", to_json_lines(statuses, statuses[0] | {"reblog": statuses[0]}))
    result = read_corpus(file)
    assert result[FIELDS] == [("7", "1", CREATED_AT, PLAIN_TEXT)] * 2
    assert result.reasons == ["private", "private", "repost"]
    assert read_corpus(file, format="jsonl").rejected == []


@pytest.mark.parametrize("key", ["speaker", "user"])
def test_convokit(tmp_path, key):
    utterance = {"id": "u", "text": "&gt; theirs\nmine", "timestamp": EPOCH, "reply-to": None}
    utterance["meta"] = {"subreddit": "tea"}
    write_file(
        tmp_path / "utterances.jsonl", to_json_lines(utterance | {key: "ana"}, utterance | {key: "[deleted]"})
    )
    write_file(tmp_path / "speakers.json", '{"ana": {}}')
    result = read_corpus(tmp_path, keep="subreddit")
    assert (result[(*FIELDS, "subreddit")], result.reasons) == (
        [("ana", "u", CREATED_AT, "mine", "tea")],
        ["no_user"],
    )


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    ("message", "private_chat", "group_chat"),
    [
        (
            {"from_id": "user1", "date_unixtime": str(EPOCH), "type": "message", "text": "hi"},
            {"type": "personal_chat"},
            {"type": "public_supergroup"},
        ),
        (
            {"author": {"id": "user1"}, "timestamp": ISO, "content": "hi"},
            {"channel": {"type": "DirectTextChat"}},
            {"channel": {"type": "GuildTextChat"}},
        ),
        (
            {"sender_name": "user1", "timestamp_ms": EPOCH * 1000, "content": "hi"},
            {"participants": [{"name": name} for name in "ab"]},
            {"participants": [{"name": name} for name in "abc"]},
        ),
    ],
)
def test_one_to_one_chats_are_private(tmp_path, indent, message, private_chat, group_chat):
    chats = [chat | {"messages": [message]} for chat in (private_chat, group_chat)]
    for index, chat in enumerate([*chats, {"about": "Two chats", "chats": {"list": chats}}]):
        write_file(tmp_path / f"{index}.json", json.dumps(chat, indent=indent))
    result = read_corpus(tmp_path)
    assert result["user_id", "created_at", "text"] == [("user1", CREATED_AT, "hi")] * 2
    assert result.reasons == ["private"] * 2


def test_replies_in_threads_are_posts(tmp_path):
    def make_listing(kind, **fields):
        return {"kind": "Listing", "data": {"children": [{"kind": kind, "data": fields}]}}

    def make_reddit_thread(body, replies):
        return make_listing("t1", author="a", body=body, created_utc=EPOCH, replies=replies)

    def make_comment(text):
        return {"snippet": {"textOriginal": text, "authorChannelId": {"value": "a"}}}

    def make_view(text):
        return {"post": {"author": {"did": "a"}, "record": {"text": text}}}

    threads = [
        make_reddit_thread("1", make_reddit_thread("2", make_listing("more", children=["x"]))),
        {"snippet": {"topLevelComment": make_comment("3")}, "replies": {"comments": [make_comment("4")]}},
        {"thread": make_view("5") | {"replies": [make_view("6")]}},
        {"user": "a", "toots": [{"text": "7"}]},
    ]
    for index, thread in enumerate(threads):
        write_file(tmp_path / f"{index}.json", json.dumps(thread))
    result = read_corpus(tmp_path)
    assert (result["text"], result.reasons) == (list("1234567"), ["not_a_post"])
