"""Mastodon: the ActivityPub outbox of an account's archive, and the statuses of the REST API."""

import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.corpus.platforms.base import (
    IS_EMPTY,
    NOT_A_POST,
    PRIVATE,
    REPOST,
    Derived,
    Platform,
    Rule,
    reject_unless,
)
from ray_persona.text.markup import strip_html

_HAS_PUBLIC_ADDRESS = r"""(?:.*[\s"'])?(?:https://www\.w3\.org/ns/activitystreams#|as:)?Public(?:[\s"'].*)?"""


def _normalize_accounts(urls: pa.Array) -> pa.Array:
    """Rewrite a profile's URL as the actor's, so that statuses and outboxes name the same user."""
    return pc.replace_substring_regex(urls, r"^(https?://[^/]+)/@([^/@]+)$", r"\1/users/\2")


def _join_addresses(recipients: pa.Array, copies: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(recipients, copies, " ", null_handling="replace")


def _escape_html(texts: pa.Array) -> pa.Array:
    """Escape a content warning, which is plain text, because it is joined with HTML."""
    return pc.replace_substring(texts, "<", "&lt;")


MASTODON_OUTBOX = Platform(
    name="mastodon",
    signature=("type", "object.content or object.attributedTo or actor", "object"),
    user="object.attributedTo or actor",
    text=("object.summary", "object.content"),
    id="object.id or id",
    time="object.published or published",
    markup=strip_html,
    rules=(
        Rule(REPOST, "type", "Announce"),
        reject_unless(NOT_A_POST, "type", "Create"),
        reject_unless(
            PRIVATE, Derived(_join_addresses, ("object.to or to", "object.cc or cc")), _HAS_PUBLIC_ADDRESS
        ),
    ),
)
MASTODON_STATUS = Platform(
    name="mastodon",
    signature=("content", "visibility", "account.id or account.url or account.uri or spoiler_text or reblog"),
    # `account.id` and `id` are local to the server that was asked.
    user=Derived(_normalize_accounts, ("account.uri or account.url or account.id",)),
    text=(Derived(_escape_html, ("spoiler_text",)), "content"),
    id="uri or url or id",
    time="created_at",
    markup=strip_html,
    rules=(
        reject_unless(REPOST, "reblog or reblog.id", IS_EMPTY),
        reject_unless(PRIVATE, "visibility", "public|unlisted"),
    ),
)
