"""The time zone in a timestamp's text: a UTC offset, an IANA name or an abbreviation."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

_MAX_OFFSET = timedelta(hours=14)
# AST, BST, CDT, CST, GST and IST are absent, because each is in use for several offsets.
_ABBREVIATIONS_BY_HOURS = {
    -10: "HST",
    -9: "AKST",
    -8: "PST AKDT",
    -7: "MST PDT",
    -6: "MDT",
    -5: "EST",
    -4: "EDT",
    -3: "BRT",
    0: "UTC UT GMT Z WET",
    1: "CET MEZ WEST WAT",
    2: "CEST MESZ EET SAST CAT",
    3: "EEST EAT",
    5: "PKT",
    7: "WIB",
    8: "HKT SGT AWST",
    9: "JST KST",
    9.5: "ACST",
    10: "AEST",
    10.5: "ACDT",
    11: "AEDT",
    12: "NZST",
    13: "NZDT",
}
_FIXED_ZONES = {
    abbreviation: timezone(timedelta(hours=hours))
    for hours, abbreviations in _ABBREVIATIONS_BY_HOURS.items()
    for abbreviation in abbreviations.split()
}
_IANA_ALIASES = {"ET": "America/New_York", "PT": "America/Los_Angeles", "MSK": "Europe/Moscow"}

_OFFSET = re.compile(
    r"(?P<clock>(?:\d:\d\d|T(?:\d\d){1,3})(?:[.,]\d+)?(?: ?[AaPp][Mm])?) ?(?:GMT|UTC)? ?"
    r"(?:[Zz]|(?P<sign>[+\u2212-])(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d))?)(?![\w:./-])"
    r"(?: ?\([^()]*\)|\[[^\[\]]*\]| [A-Z]{3,4}$)?"  # a name after the offset only describes it
)
_NAME = re.compile(
    r"[\[(]?(?<![A-Za-z/])"
    rf"(?P<name>[A-Z][A-Za-z]+(?:/[A-Z][\w+-]*)+|{'|'.join([*_FIXED_ZONES, *_IANA_ALIASES])})"
    r"(?![\w/+-])[\])]?"
)


def split_time_zone(text: str) -> tuple[str, tzinfo]:
    """Return `text` without its time zone, and that zone: UTC if none is recognised.

    An unrecognised zone stays in the text. Raise ValueError for an impossible offset or IANA name.
    """
    if match := _OFFSET.search(text):
        offset = timedelta(hours=int(match["hours"] or 0), minutes=int(match["minutes"] or 0))
        if offset > _MAX_OFFSET:
            raise ValueError(f"The UTC offset {offset} exceeds {_MAX_OFFSET}.")
        remainder = text[: match.end("clock")] + text[match.end() :]
        return remainder, timezone(offset if match["sign"] == "+" else -offset)
    if match := _NAME.search(text):
        return (text[: match.start()] + text[match.end() :]).strip(), _get_named_zone(match["name"])
    return text, UTC


def convert_to_utc(local_time: datetime, zone: tzinfo) -> datetime:
    """Return the instant of `local_time`. Raise ValueError if a transition of `zone` skips or repeats it."""
    if zone.utcoffset(local_time) != zone.utcoffset(local_time.replace(fold=1)):
        raise ValueError(f"The local time has no unique UTC offset in {zone}.")
    return local_time.replace(tzinfo=zone).astimezone(UTC)


def _get_named_zone(name: str) -> tzinfo:
    try:
        return _FIXED_ZONES.get(name) or ZoneInfo(_IANA_ALIASES.get(name, name))
    except KeyError, OSError:
        raise ValueError("The time zone is not in the IANA database.") from None
