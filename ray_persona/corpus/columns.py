"""Detection of the columns that hold the user, the text, the id and the time."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import pyarrow as pa

from ray_persona.errors import SensitiveInputError

# The first tier with a match takes precedence. Two matches in one tier are ambiguous.
_ROLE_NAME_TIERS = {
    "user": (
        "useridstr",
        "userid authorid authid accountid speakerid authordid userdid authorchannelid",
        "user author username screenname authorname speaker handle userscreenname authorusername"
        " userusername authorhandle userhandle",
        "uid did account participant participantid personid subjectid userkey",
    ),
    "text": (
        "text body fulltext content message tweet tweettext posttext commenttext rawcontent messagetext",
        "post comment utterance caption sentence document essay selftext posts",
        "status",
    ),
    "id": ("idstr", "postid commentid", "tweetid statusid messageid", "id", "uri"),
    "time": (
        "createdat",
        "createdutc timestamputc",
        "timestamp datetime created createdtime createddate postedat publishedat published tweetcreatedat",
        "date timestampms",
        "time",
    ),
}


_ENVELOPE_PREFIX = re.compile(
    r"^(?:data|payload|tweet|thread|messages|feed|results|items|snippet\.topLevelComment)\."
)
DERIVED_SUFFIX = (
    " (derived)"  # distinguishes a platform's computed column from the one that it is computed from
)


@dataclass(frozen=True)
class ColumnRoles:
    """The name of the column that has each role."""

    user: str | None = None
    text: tuple[str, ...] = ()  # concatenated, such as a title and a body
    id: str | None = None
    time: str | None = None
    markup: Callable[[pa.Array], pa.Array] | None = None  # strips markup, except for entities
    is_partial: bool = False  # a platform's roles: one that is unset is detected by name
    is_verbatim: bool = False  # the text is as the platform's API delivered it, so it has no escapes


def list_stored_columns(role_column: str) -> list[str]:
    """Return the stored columns behind `role_column`, which may be derived or have alternatives."""
    return role_column.removesuffix(DERIVED_SUFFIX).split(" or ")


def normalize_column_name(name: str) -> str:
    """Normalize `name`: fold its case, and remove punctuation and a duplicate suffix such as " (2)"."""
    return re.sub(r" \(\d+\)$|[\W_]", "", name.casefold())


def find_role_columns(role: str, names: Sequence[str]) -> list[list[str]]:
    """Return the columns with a conventional name for `role`, grouped by tier in priority order."""
    normalized_names = [(name, normalize_column_name(name)) for name in names]
    tiers = (
        [name for name, key in normalized_names if key in tier.split()] for tier in _ROLE_NAME_TIERS[role]
    )
    return [tier for tier in tiers if tier]


def detect_role_column(
    role: str, names: Sequence[str], source: str, are_equal: Callable[[list[str]], bool] | None = None
) -> str | None:
    """Return the best column for `role`, if any.

    Raise InputError if several are equally good, unless `are_equal` finds that they hold the same values.
    """
    candidates = next(iter(find_role_columns(role, names)), [])
    if sorted(map(normalize_column_name, candidates)) == ["fulltext", "text"]:  # X truncates `text`
        return max(candidates, key=len)
    if len(candidates) > 1 and not (are_equal and are_equal(candidates)):
        quoted_names = format_names(candidates)
        raise SensitiveInputError(
            f"{source}: the {role} column is ambiguous: {quoted_names}. Choose one with --{role}-column.",
            quoted_names,
        )
    return candidates[0] if candidates else None


def find_column(requested_name: str, names: Sequence[str]) -> str | None:
    """Return the one column that matches `requested_name`, or None.

    Case is ignored, and a nested column matches by the suffix of its path. A path may start with the key
    of an envelope that the reader has removed, as in `data.text`.
    """
    if requested_name in names:
        return requested_name
    suffix = "." + requested_name.strip().casefold()
    matches = [name for name in names if f".{name}".casefold().endswith(suffix)]
    if not matches and (inner_path := _ENVELOPE_PREFIX.sub("", requested_name)) != requested_name:
        return find_column(inner_path, names)
    shallowest = [name for name in matches if name.count(".") == min(other.count(".") for other in matches)]
    return shallowest[0] if len(shallowest) == 1 else None


def require_column(requested_name: str, names: Sequence[str], source: str, option: str) -> str:
    """Return the result of `find_column`, or raise an InputError that names `source` and `option`."""
    if column := find_column(requested_name, names):
        return column
    hint = "".join(f" Did you mean {name!r}?" for name in get_close_matches(requested_name, names, n=1))
    columns = f"{hint} Its columns: {format_names(names)}".lstrip()
    raise SensitiveInputError(f"{source} has no column {requested_name!r} for {option}. {columns}.", columns)


def format_names(names: Sequence[str], max_count: int = 40) -> str:
    """Format up to `max_count` quoted and truncated `names` for a message."""
    formatted = ", ".join(repr(name[:40]) for name in names[:max_count])
    return formatted + (f" and {len(names) - max_count} more" if len(names) > max_count else "")
