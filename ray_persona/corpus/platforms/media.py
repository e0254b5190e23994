"""Video and photo sites: YouTube's comments, and the captions that Zeeschuimer saves."""

import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.corpus.platforms.base import PRIVATE, Derived, Platform, Rule
from ray_persona.text.markup import strip_html

_ORIGINAL_TEXT, _HTML_TEXT = "snippet.textOriginal or textOriginal", "snippet.textDisplay or textDisplay"


def _select_plain_texts(_: pa.Array, original_texts: pa.Array, html_texts: pa.Array) -> pa.Array:
    return pc.coalesce(original_texts, strip_html(html_texts))


YOUTUBE = Platform(
    name="youtube",
    signature=(
        f"{_ORIGINAL_TEXT} or {_HTML_TEXT}",
        # A table of translations may also have a column `text_original`.
        f"snippet.textOriginal or {_HTML_TEXT} or authorChannelId or authorDisplayName",
    ),
    user="snippet.authorChannelId.value or authorChannelId.value",
    text=(Derived(_select_plain_texts, (f"{_ORIGINAL_TEXT} or {_HTML_TEXT}", _ORIGINAL_TEXT, _HTML_TEXT)),),
    id="id",
    time="snippet.publishedAt or publishedAt",
)
TIKTOK = Platform(
    name="tiktok",
    signature=("desc", "createTime", "author.id"),
    user="author.id",
    text=("desc",),
    id="id",
    time="createTime",
    rules=(Rule(PRIVATE, "author.privateAccount"),),
)
INSTAGRAM = Platform(
    name="instagram",
    signature=("caption.text", "taken_at", "user.pk or user.id"),
    user="user.pk or user.id",
    text=("caption.text",),
    id="pk or id",
    time="taken_at",
    rules=(Rule(PRIVATE, "user.is_private"),),
)
