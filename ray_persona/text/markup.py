"""Removal of platform markup. HTML entities are kept, because `clean_texts` decodes them exactly once."""

import pyarrow as pa

from ray_persona.text.regex import replace_patterns

MARKDOWN_MEDIA = r"!\[(?:gif|img|video)\]\([^()]*\)"
_MARKDOWN_RULES = (
    (r"(?m)^[ \t]*(?:&gt;|>)(?:[^!\n].*)?$", ""),  # quotations of other users; ">!" starts a spoiler
    (MARKDOWN_MEDIA, " "),
    (r"\[([^\[\]]*)\] ?\((?:https?:|/|#|www\.)(?:[^()\s\\]|\\.|\([^()\s]*\))*(?: \"[^\"]*\")?\)", r"\1"),
    (r"&amp;(?:#x200[Bb]|nbsp);", " "),  # the editor's empty paragraphs, escaped twice
)
_DISCORD_RULES = (
    (r"(?m)^> .*$|^>>> (?s:.*)|<(?:#|t:)\d+(?::\w)?>", " "),  # quotations, channels and times
    (r"<@[!&]?(\d+)>", r"@\1"),
    (r"<a?(:\w+:)\d+>", r"\1"),
)
_HTML_RULES = (
    (r'(?is)<blockquote\b.*?</blockquote>|<p class="quote-inline">.*?</p>', " "),
    (r"(?i)<(?:br|/?(?:p|div|li|pre|h[1-6]))\b[^<>]*>", " "),
    (r"</?[A-Za-z][^<>]*>", ""),
)


def strip_markdown(texts: pa.Array) -> pa.Array:
    """Remove quoted lines, media and link targets from Reddit's Markdown."""
    return replace_patterns(texts, *_MARKDOWN_RULES)


def strip_html(texts: pa.Array) -> pa.Array:
    """Remove quotations and tags from HTML. A block-level tag becomes a space."""
    return replace_patterns(texts, *_HTML_RULES)


def strip_discord_markup(texts: pa.Array) -> pa.Array:
    """Remove quotations, and rewrite `<@id>` as a mention and `<:name:id>` as `:name:`."""
    return replace_patterns(texts, *_DISCORD_RULES)
