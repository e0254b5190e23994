"""Escaping of untrusted text for the model card."""

import re
import shlex

from ray_persona.text.escaping import escape_control_characters

_SYNTAX_CHARACTER = re.compile(
    r"""
    [\\`*\[\]<>&|$~^#{}@]                 # inline markup, HTML, tables, math, headings and templates
    | (?<![^\W_])_ | _(?![^\W_])          # emphasis; an underscore inside a word is literal
    | :(?=\S) | (?<=www)\.                # autolinks and emoji codes
    | ^[-+=:] | ^\ (?=\W|\d|$)            # lists, rules, front matter and indented code
    """,
    re.VERBOSE | re.IGNORECASE,
)
_ORDERED_LIST_MARKER = re.compile(r"^(\d+)([.)])(?= |$)")
_CODE_SPAN = re.compile(r"((?<!`)`[^`]+`(?!`))")


def escape_text(text: str) -> str:
    """Return one line of Markdown that renders as `text`, with control characters as escape sequences.

    It uses character references, because renderers differ on backslash escapes: some read `\\[` as math.
    """
    escaped = _SYNTAX_CHARACTER.sub(lambda match: f"&#{ord(match[0])};", escape_control_characters(text))
    return _ORDERED_LIST_MARKER.sub(lambda match: f"{match[1]}&#{ord(match[2])};", escaped)


def escape_paragraphs(text: str) -> str:
    """Escape `text`, keeping the blank lines between its paragraphs."""
    paragraphs = re.split(r"\n\s*\n", text.strip())
    return "\n\n".join(escape_text(" ".join(paragraph.split())) for paragraph in paragraphs)


def escape_outside_code_spans(text: str) -> str:
    """Escape `text`, keeping its single-backtick code spans, whose content is literal already."""
    parts = _CODE_SPAN.split(escape_control_characters(text))
    return "".join(part if index % 2 else escape_text(part) for index, part in enumerate(parts))


def format_command(argument_groups: list[list[str]]) -> str:
    """Quote a command for a POSIX shell, with a line per group of arguments.

    Each line starts with the program or a flag, so no argument can close a fenced code block.
    """
    return " \\\n  ".join(shlex.join(map(escape_control_characters, group)) for group in argument_groups)
