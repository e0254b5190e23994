"""Escaping of control characters in untrusted text, for terminals and the model card."""

import re

_CONTROL_CHARACTER = re.compile(
    r"["
    r"\x00-\x1f\x7f-\x9f"  # C0 controls, DEL and C1 controls
    r"\u2028\u2029"  # line and paragraph separators
    r"\u202a-\u202e\u2066-\u2069"  # bidirectional embeddings, overrides and isolates
    r"\ud800-\udfff"  # lone surrogates: undecodable bytes in a path, which stdout would write back raw
    r"]"
)


def escape_control_characters(text: str) -> str:
    """Replace each control character in `text`, newline and tab included, with its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode("ascii"), text)


def escape_lines(text: str) -> str:
    """Escape the control characters of each line of `text`, and keep the newlines between the lines."""
    return "\n".join(escape_control_characters(line) for line in text.split("\n"))
