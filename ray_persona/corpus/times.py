"""Conversion of times in any common format to UTC timestamps. A time without a zone is read as UTC."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from ray_persona.arrays import to_bool_mask
from ray_persona.corpus.time_zones import convert_to_utc, split_time_zone
from ray_persona.corpus.values import to_strings

TIMESTAMP = pa.timestamp("us", "UTC")

_MAX_TEXT_LENGTH = 96
_MISSING = r"(?i)^\s*(?:na[nt]?|n/a|null|none)?\s*$"
_SENTINEL = (
    r"^\s*(?:-?[01](?:\.0+)?\s*$|000[01]-|9999-|1970-01-01|1969-12-31|1900-01-01|1899-12-3|1753-01-01)"
)
_DAY_AND_MONTH = r"^\s*(?P<first>\d\d?)[/-](?P<second>\d\d?)[/-](?:\d\d){1,2}\b"
_EARLIEST, _LATEST = (datetime(year, 1, 1, tzinfo=UTC) for year in (1700, 2250))
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_UTC_OFFSET = timedelta(hours=14)
# The zero dates of SQL Server and of spreadsheets, and the maximum of a 32-bit Unix time.
_SENTINEL_TIMES = (
    pa.array(["1753-01-01", "1899-12-30", "1899-12-31", "1900-01-01", "2038-01-19 03:14:07"])
    .cast(pa.timestamp("us"))
    .cast(TIMESTAMP)
)
# From 1980 to 2100. A smaller number is more likely a year, a duration or a compact date than a Unix time.
_MIN_UNIX_SECONDS, _MAX_UNIX_SECONDS = 315_532_800, 4_102_444_800

# The vectorised patterns match valid dates only: Arrow either fails on a whole array for one invalid date,
# or turns 30 February into a day in March.
_YEAR, _LEAP_YEAR = r"(?:19|20)\d\d", r"(?:19[2468][048]|20[02468][048]|(?:19|20)[13579][26])"
_DAY_UP_TO_28 = r"(?:0[1-9]|1\d|2[0-8])"
_HOUR_AND_MINUTE, _OFFSET_HOURS = r"(?:[01]\d|2[0-3]):[0-5]\d", r"[+-](?:0\d|1[0-3])"
_OFFSET = rf"{_OFFSET_HOURS}(?::?[0-5]\d)?"
_ISO_DATE = (
    rf"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-{_DAY_UP_TO_28}|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    rf"|{_LEAP_YEAR}-02-29)"
)
_ISO_CLOCK = rf"[T ]{_HOUR_AND_MINUTE}(?::[0-5]\d(?:\.\d{{1,6}})?)?"
_ISO_NANOSECOND_TIME = rf"{_ISO_DATE}[T ]{_HOUR_AND_MINUTE}:[0-5]\d\.\d{{7,9}}"
_X_CLOCK = rf"{_HOUR_AND_MINUTE}:[0-5]\d {_OFFSET_HOURS}[0-5]\d"
_LONG_MONTH, _SHORT_MONTH = "Jan|Mar|May|Jul|Aug|Oct|Dec", "Apr|Jun|Sep|Nov"
_X_TIME = (
    rf"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) (?:Feb 29 {_X_CLOCK} {_LEAP_YEAR}"
    rf"|(?:(?:{_LONG_MONTH}|{_SHORT_MONTH}|Feb) {_DAY_UP_TO_28}|(?:{_SHORT_MONTH}) (?:29|30)"
    rf"|(?:{_LONG_MONTH}) (?:29|3[01])) {_X_CLOCK} {_YEAR})"
)
# A spreadsheet rounds to six digits, as in 1.70676E+09, which is up to 83 minutes off.
_NUMBER = r"\d{1,19}(?:\.\d+)?(?:e\+?\d\d?)?|\d\.\d{6,}E\+?\d\d?"
_VECTORIZED_FORMATS = (  # in descending order of frequency
    (_NUMBER, lambda texts: _convert_numbers(texts.cast(pa.float64()).to_numpy())),
    (rf"{_ISO_DATE}{_ISO_CLOCK}(?:Z|{_OFFSET})", lambda texts: texts.cast(TIMESTAMP)),
    (rf"{_ISO_DATE}(?:{_ISO_CLOCK})?", lambda texts: texts.cast(pa.timestamp("us"))),
    (_X_TIME, lambda texts: pc.strptime(texts, "%a %b %d %T %z %Y", "us")),
    (
        rf"{_ISO_DATE}{_ISO_CLOCK} (?:UTC|{_OFFSET})",
        lambda texts: _normalize_zone_suffix(texts).cast(TIMESTAMP),
    ),
    (rf"{_ISO_NANOSECOND_TIME}(?:Z|{_OFFSET})", lambda texts: texts.cast(pa.timestamp("ns", "UTC"))),
    (_ISO_NANOSECOND_TIME, lambda texts: texts.cast(pa.timestamp("ns"))),
)

# dateutil would find a date in a number, and take the offset after an XML Schema date for a clock time.
_MISLEADING_TEXT = re.compile(r"[+-]?\d*[.,]?\d*(?:[eE][+-]?\d+)?|\d{4}-\d\d-\d\d-\d\d:\d\d")
# `fromisoformat` alone also accepts a week without a day, and any character between date and time.
_LOCAL_ISO_TIME = re.compile(
    r"\d{4}-?(?:\d\d-?\d\d|W\d\d-?\d)(?:[Tt ]\d\d(?::?\d\d(?::?\d\d(?:[.,]\d+)?)?)?)?"
)
_NUMERIC_DATE = re.compile(r"(?<![\w:./-])(\d\d?)([./-])(\d\d?)\2((?:\d\d){1,2})\b,?")
_YEAR_FIRST_DATE = re.compile(r"(?<![\d:])(?:\d{4}([./ -])\d\d?\1\d|\d{8})")
_DOTTED_CLOCK = re.compile(r"(?<=[T ])(\d\d?)\.([0-5]\d)(?:\.([0-5]\d))?(?![\d.])")


def to_timestamps(values: pa.Array, order: str | None = None) -> pa.Array:
    """Convert each value, independently of the others, to its instant.

    An invalid, incomplete or ambiguous time and a sentinel become null. A date such as 03/04/2020 is
    ambiguous unless `order` is "dmy" or "mdy".
    """
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        times = values.cast(TIMESTAMP, safe=False)
    elif values.type == pa.float32():  # its Unix times are rounded to two minutes
        return pa.nulls(len(values), TIMESTAMP)
    else:
        times = _convert_texts(pc.utf8_trim_whitespace(to_strings(values)), order)
    is_in_range = pc.and_(pc.greater(times, _EARLIEST), pc.less(times, _LATEST))
    is_unix_zero = pc.less_equal(pc.abs(pc.subtract(times, _UNIX_EPOCH)), _MAX_UTC_OFFSET)  # in any zone
    is_sentinel = pc.or_(is_unix_zero, pc.is_in(times, _SENTINEL_TIMES))
    return pc.if_else(pc.and_not(is_in_range, is_sentinel), times, None)


def drop_missing_times(values: pa.Array) -> pa.Array:
    """Return the cells that are not null, blank or a missing-value marker such as `NaT`."""
    return values.drop_null() if pa.types.is_temporal(values.type) else _drop_matches(values, _MISSING)


def drop_sentinel_times(values: pa.Array) -> pa.Array:
    """Return the cells that are not a usual placeholder for an unknown time, such as 0 or 9999-12-31."""
    return _drop_matches(values, _SENTINEL)


def find_date_orders(values: pa.Array) -> set[str] | None:
    """Return the orders ("dmy", "mdy") that fit all `values`, or None if no value depends on one."""
    if pa.types.is_temporal(values.type):
        return None
    parts = pc.extract_regex(to_strings(values), _DAY_AND_MONTH).drop_null()
    if not len(parts):
        return None
    months = {"mdy": parts.field("first"), "dmy": parts.field("second")}
    return {order for order, month in months.items() if pc.max(month.cast(pa.int8())).as_py() <= 12}


def _drop_matches(values: pa.Array, pattern: str) -> pa.Array:
    texts = to_strings(values)
    mask = pc.invert(pc.match_substring_regex(texts, pattern))
    return (values if pa.types.is_primitive(values.type) else texts).filter(mask)


def _convert_texts(texts: pa.Array, order: str | None) -> pa.Array:
    times = pa.nulls(len(texts), TIMESTAMP)
    is_unparsed = to_bool_mask(pc.not_equal(texts, ""))
    for pattern, convert in _VECTORIZED_FORMATS:
        if (
            matching := is_unparsed & to_bool_mask(pc.match_substring_regex(texts, f"^(?:{pattern})$"))
        ).any():
            converted = convert(texts.filter(matching)).cast(TIMESTAMP, safe=False)  # drops nanoseconds
            times = pc.replace_with_mask(times, matching, converted)
            is_unparsed = is_unparsed & ~matching
        if not is_unparsed.any():
            return times
    encoded = texts.filter(is_unparsed).dictionary_encode()
    distinct = pa.array([_parse_time(text, order) for text in encoded.dictionary.to_pylist()], TIMESTAMP)
    return pc.replace_with_mask(times, is_unparsed, distinct.take(encoded.indices))


def _normalize_zone_suffix(texts: pa.Array) -> pa.Array:
    """Rewrite " UTC" and " +0100" as ISO 8601 has them."""
    for spaced, iso in ((" UTC", "Z"), (" +", "+"), (" -", "-")):
        texts = pc.replace_substring(texts, spaced, iso)
    return texts


def _convert_numbers(numbers: np.ndarray) -> pa.Array:
    """Read each number, by its magnitude, as a Unix time, a spreadsheet's day number or a compact date."""
    microseconds_per_unit = np.select([numbers < 1e11, numbers < 1e14, numbers < 1e17], [1e6, 1e3, 1], 1e-3)
    microseconds = numbers * microseconds_per_unit
    microseconds[(microseconds < _MIN_UNIX_SECONDS * 1e6) | (microseconds >= _MAX_UNIX_SECONDS * 1e6)] = (
        np.nan
    )
    is_day_number = (numbers >= 20_000) & (numbers < 80_000)
    microseconds[is_day_number] = np.round((numbers[is_day_number] - 25_569) * 86_400) * 1e6
    for digit_count in (8, 12, 14):
        scale = 10.0 ** (digit_count - 4)
        if (is_compact := (numbers >= 1900 * scale) & (numbers < 2100 * scale)).any():
            microseconds[is_compact] = _convert_compact_dates(numbers[is_compact], digit_count)
    # YYYYMMDDHH has as many digits as Unix seconds, so a number that is valid as both is ambiguous.
    candidates = np.flatnonzero((numbers >= 1990e6) & (numbers < 2100e6))
    microseconds[candidates[~np.isnan(_convert_compact_dates(numbers[candidates], 10))]] = np.nan
    is_invalid = np.isnan(microseconds)
    return pa.array(np.round(np.where(is_invalid, 0, microseconds)).astype(np.int64), TIMESTAMP, is_invalid)


def _convert_compact_dates(numbers: np.ndarray, digit_count: int) -> np.ndarray:
    """Return Unix microseconds for the first `digit_count` digits of YYYYMMDDHHMMSS; NaN if invalid."""
    digits = numbers.astype(np.int64) * 10 ** (14 - digit_count)
    month, day, hour, minute, second = (digits // 10**exponent % 100 for exponent in (8, 6, 4, 2, 0))
    months = ((digits // 10**10 - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    is_valid = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    is_valid &= (hour < 24) & (minute < 60) & (second < 60) & ((digit_count == 14) | (numbers % 1 == 0))
    seconds = days.astype(np.int64) * 86_400 + hour * 3600 + minute * 60 + second
    return np.where(is_valid, seconds * 1e6, np.nan)


def _parse_time(text: str, order: str | None) -> datetime | None:
    if len(text) > _MAX_TEXT_LENGTH or _MISLEADING_TEXT.fullmatch(text):
        return None
    try:
        text = " ".join(text.split())
        text = _NUMERIC_DATE.sub(lambda date: _format_iso_date(date, order), text, count=1)
        text = _DOTTED_CLOCK.sub(lambda clock: ":".join(filter(None, clock.groups())), text)
        text, zone = split_time_zone(text)
        return convert_to_utc(_parse_local_time(text), zone)
    except ValueError, ArithmeticError:
        return None


def _format_iso_date(date: re.Match[str], order: str | None) -> str:
    first, separator, second, year = date.groups()
    if separator == ".":
        order = "dmy"
    elif order is None:
        if int(first) != int(second) and max(int(first), int(second)) <= 12:
            raise ValueError("The order of day and month is ambiguous.")
        order = "dmy" if int(first) > 12 else "mdy"
    day, month = (first, second) if order == "dmy" else (second, first)
    full_year = int(year) if len(year) == 4 else datetime.strptime(year, "%y").year
    return datetime(full_year, int(month), int(day)).date().isoformat()


def _parse_local_time(text: str) -> datetime:
    if _LOCAL_ISO_TIME.fullmatch(text):
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    # dateutil fills in missing fields and guesses the order of day and month. A date is complete and
    # unambiguous if other defaults and the other order give the same result.
    result = parser.parse(text, default=datetime(2001, 1, 1), tzinfos=_reject_zone)
    day_first = not _YEAR_FIRST_DATE.search(text)
    if result != parser.parse(text, default=datetime(2003, 3, 28), dayfirst=day_first, ignoretz=True):
        raise ValueError("The date is incomplete or ambiguous.")
    return result


def _reject_zone(name: str | None, offset: int | None) -> None:
    if name is not None or offset is not None:
        raise ValueError("The time zone is unknown or ambiguous.")
