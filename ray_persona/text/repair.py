"""Decoding of the damage that exporting tools do to a text: escapes, mojibake, HTML and serialized lists."""

import ast
import codecs
import json
import re
import warnings

import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.text.markup import strip_html
from ray_persona.text.normalization import transform_matching_texts
from ray_persona.text.regex import match_pattern

_LIST = r"""^\[\s*\{?\s*["']"""
_BYTES_LITERAL = r"""^b['"]"""
_R_ESCAPE = r"<U\+([0-9A-F]{4}|000[0-9A-F]{5})>|<([c-f][0-9a-f])>(?=<)|(?<=>)<([89ab][0-9a-f])>"
_HAS_R_ESCAPE = r"<U\+[0-9A-F]{4,8}>|<[c-f][0-9a-f]><[89ab][0-9a-f]>"
_HAS_BACKSLASH_ESCAPE = r"\\(?:n|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|x[0-9a-fA-F]{2})"
_BACKSLASH_ESCAPE = re.compile(rf"""\\[\\rt"']|{_HAS_BACKSLASH_ESCAPE}""")
# An unescaped line break, a Windows path, a backslash before a letter that is no escape, or a UNC path.
_LITERAL_BACKSLASH = re.compile(r"\n|\b[A-Za-z]:\\|\\[a-mo-qsvwyzA-TV-Z]|(?<!\S)\\\\[^\W_]")
# A UTF-8 lead byte and a continuation byte, as Latin-1 or cp1252 shows them.
_MOJIBAKE = "[Â-ô][\x80-¿ŒœŠšŸŽžƒˆ˜–—‘’‚“”„†‡•…‰‹›€™]"
# A word in capitals that ends in an accented letter before punctuation, as in `PÅ…`, also matches _MOJIBAKE.
_ACCENTED_WORD_END = re.compile(r"(?<=[A-Z])(?:Ã[…”»]|[Ä-ß][…”“’»™–—])(?![^\W\d_])")
_TAG_NAME = "(?:a|b|i|p|em|strong|span|div|li|blockquote)"
_HTML = rf"(?is:<br ?/?>|<{_TAG_NAME}(?:\s[^<>]*)?>.*</{_TAG_NAME}>|</{_TAG_NAME}>\s*(?:<|$))"
_ANY_DAMAGE = "|".join((_LIST, _BYTES_LITERAL, _HAS_R_ESCAPE, _HAS_BACKSLASH_ESCAPE, _MOJIBAKE, _HTML))
_LITERAL_ERRORS = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


def repair_texts(texts: pa.Array, *, may_have_backslash_escapes: bool, may_be_html: bool) -> pa.Array:
    """Decode each text that shows damage, independently of the others."""
    if not (is_damaged := match_pattern(texts, _ANY_DAMAGE)).any():
        return texts
    damaged = transform_matching_texts(texts.filter(is_damaged), _LIST, _join_list)
    damaged = transform_matching_texts(damaged, _BYTES_LITERAL, _decode_bytes_literal)
    damaged = transform_matching_texts(damaged, _HAS_R_ESCAPE, _decode_r_escapes)
    if may_have_backslash_escapes:
        damaged = transform_matching_texts(damaged, _HAS_BACKSLASH_ESCAPE, _decode_backslash_escapes)
    damaged = transform_matching_texts(damaged, _MOJIBAKE, _decode_mojibake)
    if may_be_html:
        damaged = pc.if_else(match_pattern(damaged, _HTML), strip_html(damaged), damaged)
    return pc.replace_with_mask(texts, is_damaged, damaged)


def _parse_literal(text: str) -> object:
    """Parse JSON or a Python literal. Return None if `text` is neither."""
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                return parse(text)
        except _LITERAL_ERRORS:
            continue
    return None


def _join_list(text: str) -> str:
    """Join a serialized list of strings, or of strings and `{"text": ...}` spans, as Telegram writes it."""
    if not isinstance(items := _parse_literal(text), list):
        return text
    separator = "" if any(isinstance(item, dict) for item in items) else " "
    spans = [item.get("text") if isinstance(item, dict) else item for item in items]
    strings = [span for span in spans if isinstance(span, str)]
    return _fix_surrogates(separator.join(strings)) if len(strings) == len(spans) else text


def _decode_bytes_literal(text: str) -> str:
    return data.decode(errors="replace") if isinstance(data := _parse_literal(text), bytes) else text


def _decode_r_escapes(text: str) -> str:
    """Decode `<U+00E9>`, and `<c3><a9>` to the mojibake that is decoded next."""
    return _fix_surrogates(re.sub(_R_ESCAPE, lambda match: chr(int(match[match.lastindex or 0], 16)), text))


def _decode_backslash_escapes(text: str) -> str:
    if _LITERAL_BACKSLASH.search(text):
        return text
    return _fix_surrogates(
        _BACKSLASH_ESCAPE.sub(lambda match: codecs.decode(match[0], "unicode-escape"), text)
    )


def _decode_mojibake(text: str) -> str:
    import ftfy

    if not re.search(_MOJIBAKE, _ACCENTED_WORD_END.sub(" ", text)):
        return text
    return _fix_surrogates(ftfy.fix_encoding(text))


def _fix_surrogates(text: str) -> str:
    """Combine surrogate pairs, and replace lone surrogates."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
