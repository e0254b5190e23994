"""Conversion of rows to posts. Each row is accepted, rejected with a reason, or filtered out."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import to_bool_mask
from ray_persona.corpus.mapping import ColumnMapping, get_requested_fields
from ray_persona.corpus.options import POST_COLUMNS, ReadOptions
from ray_persona.corpus.platforms.base import NO_USER, NOT_A_POST, REPOST
from ray_persona.corpus.readers.base import LINE_TOO_LONG, NOT_UTF8, UNPARSEABLE, RowBatch
from ray_persona.corpus.selection import Selection
from ray_persona.corpus.times import TIMESTAMP, drop_missing_times, to_timestamps
from ray_persona.corpus.values import to_ids, to_strings
from ray_persona.errors import InputError
from ray_persona.text.markup import MARKDOWN_MEDIA
from ray_persona.text.normalization import clean_texts, count_words, fill_nulls, hash_texts
from ray_persona.text.regex import may_contain
from ray_persona.text.repair import repair_texts

# docs/formats.md states these limits.
MAX_POST_BYTES = 1 << 20
TOLERATED_UNPARSEABLE_ROWS = 100  # accepted whatever their fraction, unless no other row exists

_COLUMN_TYPES = {"created_at": TIMESTAMP, "n_words": pa.int32(), "row": pa.int64()}
POSTS_SCHEMA = pa.schema([(name, _COLUMN_TYPES.get(name, pa.string())) for name in POST_COLUMNS])
REJECTED_SCHEMA = pa.schema([("source", pa.string()), ("row", pa.int64()), ("reason", pa.string())])

_DELETION_MARKERS = pa.array(["[deleted]", "[removed]", "[deleted by user]", "[ Removed by Reddit ]"])
_PLACEHOLDER_USERS = pa.array(
    [
        *_DELETION_MARKERS.to_pylist(),
        "u/[deleted]",
        *(
            template.format(convert_case(word))
            for word in (
                "redacted",
                "anonymous",
                "anonymized",
                "anonymised",
                "deleted user",
                "deleted account",
            )
            for template in ("{}", "[{}]", "<{}>")
            for convert_case in (str.lower, str.upper, str.title)
        ),
    ]
)
_AUTOMODERATORS = pa.array(["AutoModerator", "u/AutoModerator"])
_REMOVAL_NOTICE = r"(?is)^\[ ?Removed by .*\]\s*$"
_REDACTION_FILLER = (
    r"\[Redact\]\(https?://(?:www\.)?redact\.dev|mass deleted/edited with \[?redact\.dev"
    r"|This \w+ (?:was|has been) [\w ]{0,30}(?:deleted|anonymi[sz]ed) (?:with|using) \[?Redact\b"
    r"|This (?:comment|post) has been overwritten by an open source script|github\.com/j0be/PowerDeleteSuite"
)


@dataclass(frozen=True)
class ReadResult:
    """The outcome of one batch of rows."""

    posts: pa.Table
    rejected: pa.Table
    filtered: int  # the number of rows that the selection excluded
    unreadable_times: int = 0  # the number of posts whose time cell is present but unreadable


def build_posts(
    row_batch: RowBatch, mapping: ColumnMapping, selection: Selection, *, keep_reposts: bool = False
) -> tuple[ReadResult, np.ndarray]:
    """Convert `row_batch` to posts. Return the result, and each post's index in `row_batch`."""
    columns, cells, source = mapping.columns, row_batch.cells, mapping.source
    nulls = pa.nulls(len(row_batch), pa.string())
    users = to_ids(cells[columns.user], columns.user, source) if columns.user else nulls
    times = to_timestamps(cells[columns.time], mapping.date_order) if columns.time else nulls.cast(TIMESTAMP)
    text_parts = [to_strings(cells[name]) for name in columns.text]
    notice_masks = [_mark_removal_notices(part) for part in text_parts] if mapping.repairs_text else []
    for index, is_notice in enumerate(notice_masks):
        if is_notice.true_count:
            text_parts[index] = pc.if_else(is_notice, None, text_parts[index])
    raw_texts = _join_texts(text_parts)
    fields = {
        name: cells.get(mapping.fields.get(name, ""), nulls)
        for name in get_requested_fields(selection.options)
    }
    is_selected = selection.compute_mask(fields, users, times, raw_texts)

    reasons = _RejectionReasons(is_selected, row_batch.reasons)
    if columns.user:
        reasons.add(NO_USER, pc.or_kleene(users.is_null(), pc.is_in(users, _PLACEHOLDER_USERS)))
        reasons.add("automoderator", pc.is_in(users, _AUTOMODERATORS))
        reasons.add("moderator", pc.ends_with(users, "-ModTeam"))
    for is_notice in notice_masks:
        if is_notice.true_count:  # a title remains the author's text
            reasons.add("removal_notice", pc.and_(is_notice, pc.equal(fill_nulls(raw_texts), "")))
    cleaned_texts = _clean_and_validate(raw_texts, reasons, mapping, keep_reposts)

    indices = np.flatnonzero(reasons.is_accepted)
    cleaned_texts = cleaned_texts.take(indices)
    ids = (to_ids(cells[columns.id], columns.id, source) if columns.id else nulls).take(indices)
    if ids.null_count:
        ids = pc.coalesce(ids, _generate_ids(source, row_batch.row_numbers, indices))
    post_columns = [
        users.take(indices),
        ids,
        times.take(indices),
        *build_text_columns(cleaned_texts).values(),
        pa.repeat(source, len(indices)),
        row_batch.row_numbers[indices],
    ]
    posts = pa.table(post_columns, POSTS_SCHEMA.names).cast(POSTS_SCHEMA)
    for name, column in selection.options.kept_columns.items():
        is_cleaned = name == "text" and mapping.text_is_cleaned
        values = cleaned_texts if is_cleaned else _normalize_string_type(fields[name]).take(indices)
        posts = posts.append_column(column, values)

    rejected = _build_rejected_table(row_batch, is_selected & ~reasons.is_accepted, reasons.names, source)
    filtered_count = len(row_batch) - int(is_selected.sum())
    unreadable_time_count = 0
    if times.null_count and (time_column := columns.time or mapping.unreadable_time_column):
        untimed_indices = indices[to_bool_mask(times.is_null())[indices]]
        unreadable_time_count = len(drop_missing_times(cells[time_column].take(untimed_indices)))
    return ReadResult(posts, rejected, filtered_count, unreadable_time_count), indices


def build_text_columns(cleaned_texts: pa.Array) -> dict[str, pa.Array]:
    """Build the `text`, `text_hash` and `n_words` columns."""
    return {
        "text": cleaned_texts,
        "text_hash": hash_texts(cleaned_texts),
        "n_words": count_words(cleaned_texts),
    }


def clean_and_validate_texts(texts: pa.Array) -> tuple[pa.Array, list[str | None]]:
    """Return the cleaned text of the accepted `texts`, and each input's rejection reason or None."""
    reasons = _RejectionReasons(np.ones(len(texts), bool))
    cleaned_texts = _clean_and_validate(_join_texts([texts]), reasons)
    if not reasons.is_accepted.all():
        cleaned_texts = cleaned_texts.filter(reasons.is_accepted)
    return cleaned_texts, reasons.names.tolist()


def check_unparseable(
    rows_read: int, rejected: Mapping[str, int], options: ReadOptions, filtered: int = 0
) -> None:
    """Raise InputError if too many rows are unparseable. The counts cover the whole input."""
    row_count = rows_read + filtered - rejected.get(NOT_A_POST, 0)
    unparseable_count = sum(rejected.get(reason, 0) for reason in (UNPARSEABLE, NOT_UTF8, LINE_TOO_LONG))
    max_count = max(TOLERATED_UNPARSEABLE_ROWS, options.max_unparseable * row_count)
    if not unparseable_count or (unparseable_count != row_count and unparseable_count <= max_count):
        return
    remedy = "set --encoding" if rejected.get(NOT_UTF8, 0) > unparseable_count / 2 else "set --format"
    if unparseable_count != row_count:
        remedy += (
            f", or accept the loss with --max-unparseable {min(unparseable_count / row_count + 0.01, 1):.2f}"
        )
    raise InputError(
        f"{unparseable_count:,} of {row_count:,} rows cannot be parsed. "
        f"Locate them with `ray-persona inspect`, then repair the input or {remedy}."
    )


class _RejectionReasons:
    """The first rejection reason of each row."""

    def __init__(self, is_selected: np.ndarray, initial_reasons: pa.Array | None = None) -> None:
        if initial_reasons is None:
            self.is_accepted = is_selected
            self.names = np.empty(len(is_selected), object)
        else:
            self.is_accepted = is_selected & to_bool_mask(initial_reasons.is_null())
            self.names = initial_reasons.to_numpy(zero_copy_only=False)

    def add(self, name: str, mask: pa.Array) -> None:
        """Reject the rows in `mask` that are still accepted, with the reason `name`."""
        if mask.true_count:
            is_rejected = self.is_accepted & to_bool_mask(mask)
            self.names[is_rejected] = name
            self.is_accepted = self.is_accepted & ~is_rejected


def _build_rejected_table(
    row_batch: RowBatch, is_rejected: np.ndarray, reasons: np.ndarray, source: str
) -> pa.Table:
    """Build the table of the rejected and the invalid rows of `row_batch`, in row order."""
    indices = np.flatnonzero(is_rejected)
    rejected_rows = zip(row_batch.row_numbers[indices].tolist(), reasons[indices], strict=True)
    rejections = sorted([*row_batch.invalid_rows, *rejected_rows])
    columns = [
        [source] * len(rejections),
        [row for row, _ in rejections],
        [reason for _, reason in rejections],
    ]
    return pa.table(columns, schema=REJECTED_SCHEMA)


def _clean_and_validate(
    raw_texts: pa.Array,
    reasons: _RejectionReasons,
    mapping: ColumnMapping | None = None,
    keep_reposts: bool = False,
) -> pa.Array:
    """Return the cleaned texts, and add the text-dependent rejections to `reasons`."""
    if raw_texts.get_total_buffer_size() > MAX_POST_BYTES:
        reasons.add("too_long", pc.greater(pc.binary_length(raw_texts), MAX_POST_BYTES))
    if not reasons.is_accepted.all():  # skip the cleaning of rejected rows
        raw_texts = pc.if_else(reasons.is_accepted, raw_texts, "")
    texts = raw_texts
    if mapping and mapping.repairs_text:
        if may_contain(texts, "edact", "open source script", "PowerDeleteSuite"):
            reasons.add("redacted", pc.match_substring_regex(texts, _REDACTION_FILLER))
        if pc.starts_with(texts, "![").true_count:
            reasons.add("media_only", pc.match_substring_regex(texts, rf"^(?:{MARKDOWN_MEDIA}\s*)+$"))
        texts = repair_texts(
            texts,
            may_have_backslash_escapes=mapping.may_have_backslash_escapes,
            may_be_html=mapping.may_be_html,
        )
    markup = mapping.columns.markup if mapping else None
    cleaned_texts = clean_texts(markup(texts) if markup else texts)
    reasons.add("no_text", pc.equal(cleaned_texts, ""))
    if not keep_reposts:
        reasons.add(REPOST, pc.starts_with(cleaned_texts, "RT @"))
    return cleaned_texts


def _mark_removal_notices(texts: pa.Array) -> pa.Array:
    has_bracket = pc.starts_with(texts, "[")
    return pc.match_substring_regex(texts, _REMOVAL_NOTICE) if has_bracket.true_count else has_bracket


def _join_texts(parts: list[pa.Array]) -> pa.Array:
    parts = [_replace_deleted_with_null(part) for part in parts]
    non_null_parts = [fill_nulls(part) for part in parts if part.null_count < len(part)] or parts[:1]
    return (
        non_null_parts[0]
        if len(non_null_parts) == 1
        else pc.utf8_trim(pc.binary_join_element_wise(*non_null_parts, "\n"), "\n")
    )


def _replace_deleted_with_null(texts: pa.Array) -> pa.Array:
    is_deleted = pc.is_in(texts, _DELETION_MARKERS)
    return pc.if_else(is_deleted, None, texts) if is_deleted.true_count else texts


def _generate_ids(source: str, row_numbers: np.ndarray, accepted_indices: np.ndarray) -> pa.Array:
    """Generate the id `file:row`, or `file:row:2` for the second post of a row."""
    ordinals = accepted_indices - np.searchsorted(row_numbers, row_numbers[accepted_indices]) + 1
    suffixes = pa.array(ordinals, mask=ordinals == 1).cast(pa.string())
    row_labels = pa.array(row_numbers[accepted_indices]).cast(pa.string())
    return pc.binary_join_element_wise(source, row_labels, suffixes, ":", null_handling="skip")


def _normalize_string_type(values: pa.Array) -> pa.Array:
    is_string_like = values.type in (pa.null(), pa.large_string(), pa.string_view())
    return values.cast(pa.string()) if is_string_like else values
