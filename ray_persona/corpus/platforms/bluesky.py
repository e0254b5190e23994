"""Bluesky: the events of Jetstream, the post views of the API, and minet's tables."""

from contextlib import suppress
from datetime import timedelta
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.corpus.platforms.base import (
    IS_EMPTY,
    NOT_A_POST,
    REPOST,
    Derived,
    Platform,
    RevisionFields,
    Rule,
    reject_unless,
)
from ray_persona.corpus.times import to_timestamps
from ray_persona.corpus.values import parse_nested_cell, to_string_array

_POST_COLLECTION = "app.bsky.feed.post"
_MAX_CLOCK_SKEW = timedelta(days=1)


def _build_uris(keys: pa.Array, users: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise("at:/", users, _POST_COLLECTION, keys, "/")


def _select_uris(operation: str, operations: pa.Array, collections: pa.Array, *parts: pa.Array) -> pa.Array:
    """Return the URI of each event that applies `operation` to a post, and null for other events."""
    is_selected = pc.and_(pc.equal(operations, operation), pc.equal(collections, _POST_COLLECTION))
    return pc.if_else(is_selected, _build_uris(*parts), None)


def _build_versions(operations: pa.Array, times: pa.Array, texts: pa.Array) -> pa.Array:
    instants = to_timestamps(times).cast(pa.string())
    return pc.binary_join_element_wise(operations, instants, texts, " ", null_handling="replace")


def _select_times(claimed_times: pa.Array, received_times: pa.Array) -> pa.Array:
    """Return the client's time, unless it is invalid or later than the time at which a server received it."""
    claimed, received = to_timestamps(claimed_times), to_timestamps(received_times)
    is_in_future = pc.fill_null(pc.greater(pc.subtract(claimed, received), _MAX_CLOCK_SKEW), False)
    return pc.if_else(is_in_future, received, pc.coalesce(claimed, received))


def _expand_links(texts: pa.Array, facet_lists: pa.Array) -> pa.Array:
    """Restore the full URLs. A truncated link, `example.com/sto...`, would be tokenized as words."""
    pairs = zip(texts.to_pylist(), facet_lists.to_pylist(), strict=True)
    return to_string_array(
        [_expand_text(text, facets) if text and "uri" in (facets or "") else text for text, facets in pairs]
    )


def _expand_text(text: str, facets: str) -> str:
    with suppress(AttributeError, KeyError, TypeError):  # malformed facets leave the text as it is
        links = [
            (facet["index"]["byteStart"], facet["index"]["byteEnd"], feature["uri"])
            for facet in parse_nested_cell(facets)
            for feature in facet["features"]
            if feature.get("uri")
        ]
        data, segments, offset = text.encode(), [], 0
        for start, end, uri in sorted(links):
            if start >= offset and data[start:end].decode(errors="replace").rstrip(".…") in uri:
                segments += [data[offset:start].decode(errors="replace"), uri]
                offset = end
        return "".join(segments) + data[offset:].decode(errors="replace")
    return text


def _list_paths(parent: str, path: str) -> str:
    return f"{parent}.{path} or {path}"


# The first protocol nests these fields in `commit`, and the current one does not.
_OPERATION, _COLLECTION, _KEY, _TEXT, _FACETS, _CREATED_AT = (
    _list_paths("commit", path)
    for path in ("operation", "collection", "rkey", "record.text", "record.facets", "record.createdAt")
)
_EVENT_TIME = "time_us or time"
_COMMIT = (_OPERATION, _COLLECTION, _KEY, "did")
_REVISIONS = RevisionFields(
    namespace="bluesky",
    line_pattern=rb'"(?:delete|update)"|active',
    deleted_id=Derived(partial(_select_uris, "delete"), _COMMIT),
    updated_id=Derived(partial(_select_uris, "update"), _COMMIT),
    version=Derived(_build_versions, (_OPERATION, _EVENT_TIME, _TEXT)),
    is_account_active=_list_paths("account", "active"),
    event_time=_EVENT_TIME,
)

JETSTREAM = Platform(
    name="bluesky",
    signature=("did", f"{_KEY} or account.active or identity.did or time_us or seq"),
    user="did",
    text=(Derived(_expand_links, (_TEXT, _FACETS)),),
    id=Derived(_build_uris, (_KEY, "did")),
    time=Derived(_select_times, (_CREATED_AT, _EVENT_TIME)),
    rules=(
        reject_unless(NOT_A_POST, _COLLECTION, _POST_COLLECTION),
        reject_unless(NOT_A_POST, _OPERATION, "create|update"),
    ),
    revisions=_REVISIONS,
)
BLUESKY_VIEW = Platform(  # a feed nests each post in `post`, and a search does not
    name="bluesky",
    signature=(_list_paths("post", "author.did"), _list_paths("post", "record.text")),
    user=_list_paths("post", "author.did"),
    text=(
        Derived(_expand_links, (_list_paths("post", "record.text"), _list_paths("post", "record.facets"))),
    ),
    id=_list_paths("post", "uri"),
    time=Derived(_select_times, (_list_paths("post", "record.createdAt"), _list_paths("post", "indexedAt"))),
    rules=(Rule(REPOST, "reason.$type or reason.py_type", ".*#reasonRepost"),),
    revisions=_REVISIONS,
)
BLUESKY_MINET = Platform(
    name="bluesky",
    signature=("user_did", "text"),
    user="user_did",
    text=("text",),
    id="uri",
    time="timestamp_utc",
    rules=(reject_unless(REPOST, "repost_by_user_did", IS_EMPTY),),
    revisions=_REVISIONS,
)
