"""ConvoKit: the utterances of a corpus."""

from dataclasses import replace

from ray_persona.corpus.platforms.base import Platform
from ray_persona.text.markup import strip_markdown

CONVOKIT = Platform(
    name="convokit",
    signature=("id", "text", "reply-to or root", "speaker or user"),
    text=("text",),
    id="id",
    time="timestamp",
)
CONVOKIT_REDDIT = replace(CONVOKIT, signature=(*CONVOKIT.signature, "meta.subreddit"), markup=strip_markdown)
