"""Row selection by field value, period, user list and sample."""

import csv
from collections import defaultdict

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from ray_persona.arrays import hash_strings, to_bool_mask
from ray_persona.corpus.columns import find_role_columns
from ray_persona.corpus.files import find_single_file
from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.readers.streams import FileStream
from ray_persona.corpus.values import to_ids, to_strings
from ray_persona.errors import InputError

_SAMPLE_SEED = 0x5A3D1E  # a separate seed, so that the sample is independent of shards and splits


class Selection:
    """The row filters of `options`, with the `only_users` file loaded."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.users = _read_user_ids(options.only_users) if options.only_users else None

    @property
    def fingerprint(self) -> str:
        """A hash of the `only_users` ids, because the options hold only that file's path."""
        return "" if self.users is None else xxhash.xxh3_64_hexdigest(orjson.dumps(sorted(self.users)))

    def compute_mask(
        self, fields: dict[str, pa.Array], users: pa.Array, times: pa.Array, texts: pa.Array
    ) -> np.ndarray:
        """Return a boolean mask of the rows that pass every filter."""
        is_selected = np.ones(len(users), bool)
        values: dict[tuple[str, bool], list[str]] = defaultdict(list)
        for name, is_equality, value in self.options.conditions:
            values[name, is_equality].append(value)
        for (name, is_equality), accepted_values in values.items():
            is_selected &= _match_values(fields[name], accepted_values) == is_equality
        for bound, compare in zip(self.options.period, (pc.greater_equal, pc.less), strict=True):
            if bound:
                is_selected &= to_bool_mask(compare(times, bound))
        if self.users is not None:
            is_selected &= np.fromiter(map(self.users.__contains__, users.to_pylist()), bool, len(users))
        if self.options.sample is not None:
            keys = hash_strings(pc.coalesce(users, texts, ""), _SAMPLE_SEED)
            is_selected &= keys / 2**64 <= self.options.sample
        return is_selected


def _match_values(cells: pa.Array, values: list[str]) -> np.ndarray:
    """Mark the `cells` that equal one of `values`, ignoring case. A JSON list matches by any item."""
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(pc.fill_null(to_strings(cells), "")))
    expected_values = pc.utf8_lower(pa.array(values, pa.string()))
    is_match = to_bool_mask(pc.is_in(texts, expected_values))
    if (is_list := to_bool_mask(pc.starts_with(texts, '["'))).any():
        for value in expected_values.to_pylist():
            is_match = is_match | (
                is_list & to_bool_mask(pc.match_substring(texts, orjson.dumps(value).decode()))
            )
    return is_match


def _read_user_ids(path: str) -> frozenset[str]:
    """Read a file with one id per line, or a table with a user column."""
    file = find_single_file(path)
    lines = [line for line in FileStream.from_file(file).read_text().splitlines() if line.strip()]
    separator = next((candidate for candidate in "\t,;" if lines and candidate in lines[0]), ",")
    try:
        rows = list(csv.reader(lines, delimiter=separator))
    except csv.Error:
        rows = []
    tiers = find_role_columns("user", rows[0]) if rows else []
    column_index = rows[0].index(tiers[0][0]) if tiers and len(rows[0]) > 1 else 0
    ids = pa.array([row[column_index] for row in rows if len(row) > column_index], pa.string())
    if not len(ids):
        raise InputError(f"--only-users {file} lists no users. Write one id per line.")
    return frozenset(to_ids(ids, "--only-users", str(file)).drop_null().to_pylist())
