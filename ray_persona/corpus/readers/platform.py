"""Recognition of a platform in any container, and the reader that applies its rules."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import to_bool_mask
from ray_persona.corpus.changes import report_changes_on_error
from ray_persona.corpus.columns import DERIVED_SUFFIX, ColumnRoles, find_role_columns
from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.platforms.base import DELETED, NOT_A_POST, SUPERSEDED, Field, Platform, get_inputs
from ray_persona.corpus.platforms.generic import MARKED_RECORDS
from ray_persona.corpus.platforms.paths import PathIndex
from ray_persona.corpus.platforms.registry import OBJECT_FIELDS, detect_platform
from ray_persona.corpus.platforms.revisions import Revisions
from ray_persona.corpus.readers.base import Reader, RowBatch, WrappingReader
from ray_persona.corpus.readers.envelopes import ENVELOPE_KEYS, has_envelope_paths
from ray_persona.corpus.readers.records import JsonReader, NestedTableReader
from ray_persona.corpus.readers.streams import Span
from ray_persona.corpus.values import to_ids, to_string_array, to_strings
from ray_persona.text.normalization import fill_nulls

_SCAN_THREAD_COUNT = 4
_MISSING_VALUES = pa.array([None, "", "NA", "nan", "None"])  # as flattening tools write an absent field


class PlatformReader(WrappingReader):
    """Adds a column for each of a platform's roles to the rows of `source`, and rejects by its rules."""

    def __init__(self, source: Reader, platform: Platform, *, keep_deleted: bool) -> None:
        super().__init__(source)
        self.platform, self.format = platform, platform.name or source.format
        self.revisions = Revisions()  # of the whole corpus, once `share_revisions` has run
        self._keep_deleted = keep_deleted
        index = PathIndex(source.column_names)
        sampled_columns = {
            name: index.find_columns(name) for field in platform.fields for name in get_inputs(field)
        }
        self._source_columns = sampled_columns
        if source.has_open_schema:  # a rare field may be absent from the sample
            self._source_columns = {
                name: [column for path in name.split(" or ") for column in _find_or_keep(path, index)]
                for name in sampled_columns
            }
        self._role_fields: dict[str, Field] = {}
        has_text = any(sampled_columns[get_inputs(field)[0]] for field in platform.text)
        # A file may hold only events, such as deletions or reposts.
        has_only_events = not (has_text or find_role_columns("text", source.column_names)) and bool(
            platform.text and all(map(index.find_columns, platform.signature))
        )
        self._has_only_events = has_only_events and not source.has_open_schema

        def add_role(field: Field | None, is_optional: bool = False) -> str | None:
            if not field or not (sampled_columns[get_inputs(field)[0]] or is_optional or has_only_events):
                return None
            name = " or ".join(self._source_columns[get_inputs(field)[0]]) or get_inputs(field)[0]
            if isinstance(field, str) and name in source.column_names:
                return name  # the stored column keeps its type
            name += "" if isinstance(field, str) else DERIVED_SUFFIX
            self._role_fields[name] = field
            return name

        texts = (add_role(field, has_text and source.has_open_schema) for field in platform.text)
        has_named_user = platform.is_user_fallback and find_role_columns("user", source.column_names)
        self.columns = ColumnRoles(
            user=None if has_named_user else add_role(platform.user),
            text=tuple(filter(None, texts)),
            id=add_role(platform.id),
            time=add_role(platform.time),
            markup=platform.markup,
            is_partial=True,
            is_verbatim=has_text and isinstance(source, JsonReader),
        )

    def parse_rows(self, span: Span, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield the rows of `span` with their rejection reasons. A row that is no post is an invalid row."""
        fields = [self._role_fields[name] for name in names if name in self._role_fields]
        fields += [rule.field for rule in self.platform.rules]
        if self.revisions and self.platform.revisions:
            fields += filter(None, (self.platform.id, self.platform.user, self.platform.revisions.version))
        stored_names = [name for name in names if name not in self._role_fields]
        for row_batch in self.source.parse_rows(span, self._list_columns(fields, stored_names)):
            cells = {
                name: self._compute_field(self._role_fields[name], row_batch)
                if name in self._role_fields
                else row_batch.cells[name]
                for name in names
            }
            yield _assign_reasons(replace(row_batch, cells=cells), list(self._iter_rejections(row_batch)))

    def scan_revisions(self) -> Revisions:
        """Collect the deletions and edits that the file records."""
        revisions, fields = Revisions(), self.platform.revisions
        if not fields:
            return revisions
        markers = (fields.deleted_id, fields.edit_history, fields.updated_id, fields.is_account_active)
        if not any(map(self._has_field, markers)):
            return revisions
        names = self._list_columns([*filter(None, (self.platform.user, *fields[2:]))], [])
        for row_batch in self.source.search_rows(fields.line_pattern, names):

            def compute(field: Field | None, row_batch: RowBatch = row_batch) -> pa.Array:
                return self._compute_field(field, row_batch)

            revisions.add_deletions(self._compute_ids(fields.deleted_id, row_batch))
            revisions.add_edit_histories(compute(fields.edit_history))
            if fields.event_time:
                times = compute(fields.event_time)
                revisions.add_updates(compute(fields.updated_id), times, compute(fields.version))
                revisions.add_accounts(compute(self.platform.user), times, compute(fields.is_account_active))
        return revisions

    def _iter_rejections(self, row_batch: RowBatch) -> Iterator[tuple[str, np.ndarray]]:
        for reason, field, pattern, is_negated in self.platform.rules:
            if self._has_field(field) and not (reason == DELETED and self._keep_deleted):
                yield reason, _match_values(self._compute_field(field, row_batch), pattern) != is_negated
        if self._has_only_events:
            yield NOT_A_POST, np.ones(len(row_batch), bool)
        if self.revisions and self.platform.revisions:
            ids = self._compute_ids(self.platform.id, row_batch)
            if not self._keep_deleted:
                users = self._compute_field(self.platform.user, row_batch)
                yield DELETED, self.revisions.mark_deleted(ids, users)
            versions = self._compute_field(self.platform.revisions.version, row_batch)
            yield SUPERSEDED, self.revisions.mark_superseded(ids, versions)

    def _has_field(self, field: Field | None) -> bool:
        return bool(field and self._source_columns[get_inputs(field)[0]])

    def _list_columns(self, fields: Sequence[Field], stored_names: Sequence[str]) -> list[str]:
        columns = (self._source_columns[name] for field in fields for name in get_inputs(field))
        names = list(dict.fromkeys([*stored_names, *(name for group in columns for name in group)]))
        return names or list(self.source.column_names[:1])

    def _compute_ids(self, field: Field | None, row_batch: RowBatch) -> pa.Array:
        return to_ids(self._compute_field(field, row_batch), "id", self.name)

    def _compute_field(self, field: Field | None, row_batch: RowBatch) -> pa.Array:
        if field and not isinstance(field, str):
            return field.function(*(self._compute_field(name, row_batch) for name in field.inputs))
        columns = (row_batch.cells[name] for name in self._source_columns.get(field or "", ()))
        alternatives = [_to_exact_strings(values) for values in columns if values.null_count < len(values)]
        return reduce(_fill_missing, alternatives) if alternatives else pa.nulls(len(row_batch), pa.string())


def apply_platform(container: Reader, options: ReadOptions) -> Reader:
    """Wrap `container` in the reader of its platform, or return it unchanged if it has none."""
    if container.columns or options.format in ("json", "jsonl"):
        return container
    requested_format = options.format or container.platform_name
    if not container.has_open_schema:
        container = _unnest_table(container, requested_format, options)
    platform = detect_platform(container.column_names, requested_format)
    if not platform and container.has_open_schema:  # a marker may first occur after the sampled records
        platform = MARKED_RECORDS
    return PlatformReader(container, platform, keep_deleted=options.keep_deleted) if platform else container


def _unnest_table(table: Reader, requested_format: str | None, options: ReadOptions) -> Reader:
    """Return a reader of the records that are nested in `table`, if it has any, or else `table`."""
    names = table.column_names
    candidates = [name for name in names if name in OBJECT_FIELDS or name.rpartition(".")[2] in ENVELOPE_KEYS]
    first_batch = next(table.parse_rows(Span(), candidates), None) if candidates else None
    cells = first_batch.cells if first_batch else {}
    serialized_columns = [name for name, values in cells.items() if _may_hold_objects(name, values)]
    has_envelopes = has_envelope_paths(names) or any(
        pa.types.is_nested(values.type) for name, values in cells.items() if name in ENVELOPE_KEYS
    )
    platform = detect_platform(names)
    has_roles = bool(platform and platform.name)
    if not serialized_columns and (has_roles or not has_envelopes):
        return table
    nested_table = NestedTableReader(table, serialized_columns)
    lacks_text = not options.text_column and not find_role_columns("text", names)
    is_useful = detect_platform(nested_table.column_names, requested_format) or (
        lacks_text and find_role_columns("text", nested_table.column_names)
    )
    return nested_table if is_useful else table


def _may_hold_objects(name: str, values: pa.Array) -> bool:
    """Return whether the sampled `values` are serialized objects, or are empty, as a rare object is."""
    if values.type not in (pa.string(), pa.large_string(), pa.string_view()):
        return False
    texts = to_strings(values)
    if pc.match_substring_regex(texts, r"""^\[?\{["'][^"']*["']:""").true_count:
        return True
    return name in OBJECT_FIELDS and pc.is_in(texts, _MISSING_VALUES).false_count == 0


def _find_or_keep(path: str, index: PathIndex) -> list[str]:
    """Return `path`, which reads an object as a whole, and the first sampled columns for it."""
    return list(dict.fromkeys([path, *index.find_columns(path)[:2]]))


def _to_exact_strings(values: pa.Array) -> pa.Array:
    """Convert to strings. Arrow's cast would write a large float, which may be an id, with an exponent."""
    return to_string_array(values.to_pylist()) if pa.types.is_floating(values.type) else to_strings(values)


def _fill_missing(values: pa.Array, fallbacks: pa.Array) -> pa.Array:
    has_no_fallback = pc.and_(pc.is_in(fallbacks, _MISSING_VALUES), values.is_valid())
    return pc.if_else(pc.and_not(pc.is_in(values, _MISSING_VALUES), has_no_fallback), fallbacks, values)


def _match_values(values: pa.Array, pattern: str) -> np.ndarray:
    texts = (
        pa.array([""]) if values.null_count == len(values) else pc.utf8_trim_whitespace(fill_nulls(values))
    )
    return np.broadcast_to(
        to_bool_mask(pc.match_substring_regex(texts, rf"(?i)^(?:{pattern})(?:\.0)?$")), len(values)
    )


def _assign_reasons(row_batch: RowBatch, rejections: list[tuple[str, np.ndarray]]) -> RowBatch:
    """Set each row's first reason among `rejections`, and move events to the invalid rows."""
    if not any(mask.any() for _, mask in rejections):
        return row_batch
    reasons: Any = np.empty(len(row_batch), object)
    for reason, mask in reversed(rejections):
        reasons[mask] = reason
    if not (is_event := reasons == NOT_A_POST).any():
        return replace(row_batch, reasons=pa.array(reasons, pa.string()))
    indices = np.flatnonzero(~is_event)
    return RowBatch(
        {name: values.take(indices) for name, values in row_batch.cells.items()},
        row_batch.row_numbers[indices],
        row_batch.invalid_rows + [(row, NOT_A_POST) for row in row_batch.row_numbers[is_event].tolist()],
        pa.array(reasons[indices], pa.string()),
        row_batch.fraction_read,
    )


def share_revisions(readers: Sequence[Reader]) -> None:
    """Scan `readers` for deletions and edits, and make each apply those of all the others."""
    revisions_by_namespace: dict[str, Revisions] = defaultdict(Revisions)
    revised = [
        (reader, revisions_by_namespace[reader.platform.revisions.namespace])
        for reader in readers
        if isinstance(reader, PlatformReader) and reader.platform.revisions
    ]

    def scan_file(reader: PlatformReader) -> Revisions:
        with report_changes_on_error(reader.files):
            return reader.scan_revisions()

    context = copy_context()  # threads do not inherit `redact_input_values`
    with ThreadPoolExecutor(_SCAN_THREAD_COUNT) as pool:
        results = pool.map(lambda pair: context.copy().run(scan_file, pair[0]), revised)
        for (reader, shared_revisions), revisions in zip(revised, results, strict=True):
            shared_revisions.update(revisions)
            reader.revisions = shared_revisions
