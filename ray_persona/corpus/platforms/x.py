"""X (Twitter): API v1.1 and v2, the archive, the web client's records, and the tables of collection tools."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.corpus.platforms.base import (
    IS_EMPTY,
    NOT_A_POST,
    PRIVATE,
    REPOST,
    Derived,
    Platform,
    RevisionFields,
    Rule,
    reject_unless,
)
from ray_persona.corpus.platforms.generic import MARKER_RULES
from ray_persona.corpus.times import to_timestamps

_V1_TEXT = "extended_tweet.full_text or full_text or text"
_V2_REFERENCES = "referenced_tweets or referenced_posts"
_V2_HISTORY = "edit_history_tweet_ids or edit_history_post_ids"
_DELETED_ID = "delete.status.id_str or delete.status.id or delete.tweet.id or delete.post.id"
_AUTHOR = "core.user_results.result"
_REVISIONS = RevisionFields(
    namespace="x",
    line_pattern=rb'(?i)edit\w*ids"[^\]]*,|"delete',
    deleted_id=_DELETED_ID,
    edit_history=f"{_V2_HISTORY} or edit_history.edit_tweet_ids"
    " or edit_info.initial.editTweetIds or edit_info.edit.editControlInitial.editTweetIds"
    " or edit_control.edit_tweet_ids or edit_control.edit_control_initial.edit_tweet_ids",
)


def _convert_twint_times(times: pa.Array, offsets: pa.Array) -> pa.Array:
    """Read local times that end in a zone's name. If the name is ambiguous, use the column of offsets."""
    local_times = pc.replace_substring_regex(times, r"(\d:\d\d) [^\d]+$", r"\1")
    # A frame holds +0530 as the number 530.
    signed_offsets = pc.replace_substring_regex(offsets, r"^(\d)", r"+\1")
    padded_offsets = pc.replace_substring_regex(signed_offsets, r"^([+-])(\d{3})$", r"\10\2")
    with_offsets = pc.binary_join_element_wise(local_times, padded_offsets, " ")
    return pc.coalesce(to_timestamps(times), to_timestamps(with_offsets))


X_V1 = Platform(
    name="x-v1",
    signature=("id_str", "user.id_str or user.id or user.screen_name", _V1_TEXT),
    user="user.id_str or user.id",
    text=(_V1_TEXT,),
    id="id_str or id",
    time="created_at",
    rules=(Rule(NOT_A_POST, f"id_str or {_V1_TEXT}", ""), *MARKER_RULES),
    revisions=_REVISIONS,
)
X_DELETIONS = replace(X_V1, signature=(_DELETED_ID,))
X_ARCHIVE = replace(
    X_V1, name="x-archive", signature=("full_text", "edit_info or accountId"), user="accountId"
)
X_V2 = Platform(
    name="x-v2",
    signature=(
        "id",
        "text",
        f"{_V2_REFERENCES} or {_V2_HISTORY} or note_tweet or note_post or public_metrics or author.protected",
    ),
    user="author_id or author.id",
    text=("note_tweet.text or note_post.text or text",),
    id="id",
    time="created_at",
    rules=(
        Rule(NOT_A_POST, "id or text", ""),
        *MARKER_RULES,
    ),
    revisions=_REVISIONS,
)
X_V2_PAGE = replace(X_V2, signature=("id", "text", "author_id", "meta.result_count or author.username"))
X_WEB = Platform(  # as Zeeschuimer saves them
    name="x-web",
    signature=("legacy.full_text",),
    user=f"legacy.user_id_str or {_AUTHOR}.rest_id",
    text=("note_tweet.note_tweet_results.result.text or legacy.full_text",),
    id="rest_id or legacy.id_str",
    time="legacy.created_at",
    rules=(
        reject_unless(REPOST, "legacy.retweeted_status_result or legacy.retweeted_status_id_str", IS_EMPTY),
        Rule(PRIVATE, f"{_AUTHOR}.privacy.protected or {_AUTHOR}.legacy.protected"),
    ),
    revisions=_REVISIONS,
)
RTWEET = Platform(
    name="x-v1",
    signature=("status_id", "screen_name", "text"),
    id="status_id",
    rules=(*MARKER_RULES, Rule(PRIVATE, "protected")),
    revisions=_REVISIONS,
)
TWINT = Platform(
    name="twint",
    signature=("tweet", "created_at", "timezone"),
    text=("tweet",),
    time=Derived(_convert_twint_times, ("created_at", "timezone")),
    rules=MARKER_RULES,
)
