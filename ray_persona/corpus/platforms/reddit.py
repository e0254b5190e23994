"""Reddit comments and submissions, from the Pushshift and Arctic Shift dumps and from the API."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.corpus.platforms.base import NOT_A_POST, Derived, Platform, Rule
from ray_persona.corpus.platforms.generic import DELETED_LATER_RULE
from ray_persona.text.markup import strip_markdown


def _normalize_authors(authors: pa.Array) -> pa.Array:
    """Remove `u/`, and replace `None`, which PRAW writes for a deleted account, with null."""
    if pc.match_substring(authors, "/").true_count:
        authors = pc.replace_substring_regex(authors, "^/?u/", "")
    return pc.if_else(pc.equal(authors, "None"), None, authors)


REDDIT = Platform(
    name="reddit",
    signature=("author", "body or selftext", "created_utc or subreddit or permalink or link_id"),
    user=Derived(_normalize_authors, ("author",)),
    text=("title", "selftext", "body"),
    id="id",
    time="created_utc",
    markup=strip_markdown,
    rules=(Rule(NOT_A_POST, "kind", "more"), DELETED_LATER_RULE),
)
REDDIT_CSV = replace(  # the columns of the usual script that converts a dump
    REDDIT, signature=("author", "score", "created", "link", "body or text"), text=("title", "body or text")
)
