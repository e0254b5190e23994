"""The columns that `--by` and `--control` name, and their encoding as numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.analysis.columns import read_column_names
from ray_persona.analysis.compare.options import CompareOptions
from ray_persona.arrays import get_column
from ray_persona.corpus.columns import format_names, require_column
from ray_persona.corpus.values import to_strings
from ray_persona.errors import InputError
from ray_persona.profiles.metadata import MetadataJoin, UserMetadata, infer_column_type
from ray_persona.profiles.run import FinishedRun

WORDS_PER_POST = "words_per_post"  # derived from the posts of each row
MAX_LEVELS = 50
_MAX_CONTROL_LEVELS = 100
_KEY_SEPARATOR = "\x1f"


@dataclass(frozen=True)
class Variable:
    """A numeric or categorical variable. A categorical one may cross several `columns`."""

    name: str
    source: str  # "metadata", "users", "posts" or "derived"
    columns: tuple[str, ...] = ()
    levels: list[str] = field(default_factory=list)  # empty for a numeric variable
    keys: pa.Array | None = None  # the distinct values as text; None if they are stored as numbers
    codes: np.ndarray | None = None  # the number or level index of each of `keys`, or NaN

    @classmethod
    def from_values(cls, name: str, source: str, values: pa.Array, *, is_categorical: bool = False) -> Self:
        """Infer the variable from the `values` of the column `name`."""
        if _is_number(values) and not is_categorical:
            return cls(name, source, (name,))
        keys = pc.unique(to_strings(values)).drop_null()
        parsed = infer_column_type(keys)
        if _is_number(parsed) and not is_categorical:
            return cls(name, source, (name,), keys=keys, codes=_to_finite_floats(parsed))
        levels = pc.unique(parsed).drop_null().sort()
        if not len(levels):
            raise InputError(f"The column {name!r} has no value for any user. Choose another column.")
        codes = _to_finite_floats(pc.index_in(parsed, levels))
        return cls(name, source, (name,), to_strings(levels).to_pylist(), keys, codes)

    @classmethod
    def from_groups(cls, name: str, source: str, groups: pa.Table, levels: list[str]) -> Self:
        """Create a variable with one of `levels` for each row of `groups`, which holds the key columns."""
        columns = tuple(groups.column_names)
        return cls(name, source, columns, levels, _join_keys(groups, columns), np.arange(float(len(groups))))

    def encode(self, table: pa.Table) -> np.ndarray:
        """Return each row's number or level index, or NaN if it has none."""
        if self.codes is None:
            return _to_finite_floats(get_column(table, self.columns[0]))
        indices = pc.fill_null(pc.index_in(_join_keys(table, self.columns), self.keys), -1)
        return np.append(self.codes, np.nan)[indices.to_numpy()]

    def expand_codes(self, codes: np.ndarray) -> np.ndarray:
        """Convert the result of `encode` to [terms, rows]: the number, or an indicator for each level."""
        return codes == np.arange(len(self.levels))[:, None] if self.levels else codes[None]

    def find_level(self, reference: str) -> int:
        """Return the index of the level `reference`. Case is ignored where that is unambiguous."""
        for normalize in (str, str.casefold, lambda text: text.removesuffix(".0")):
            indices = [
                index for index, level in enumerate(self.levels) if normalize(level) == normalize(reference)
            ]
            if len(indices) == 1:
                return indices[0]
        raise InputError(
            f"--reference {reference!r} is not a level of {self.name!r}. "
            f"Choose from: {format_names(self.levels)}."
        )


class VariableSource:
    """The columns of a run and of a metadata table. The table's take precedence."""

    def __init__(self, run: FinishedRun, options: CompareOptions | None = None) -> None:
        _require_users(run)
        self.run = run
        self.user_ids = self.read_user_columns(["user_id"])["user_id"]
        self.metadata: MetadataJoin | None = None
        if options and options.metadata is not None:
            table = UserMetadata.read(
                options.metadata, options.metadata_id_column, user_column=run.record["options"]["user_column"]
            )
            self.metadata = table.join(self.user_ids, run.record["key_check"])

    @cached_property
    def user_column_names(self) -> list[str]:
        """Return the column names of users/."""
        return read_column_names(self.run, "users")

    def read_user_columns(self, names: Sequence[str]) -> pa.Table:
        """Read the columns `names` of users/."""
        return pa.concat_tables(self.run.read("users", list(names)))

    def resolve_variable(self, requested_name: str, option: str, *, is_categorical: bool = False) -> Variable:
        """Find the column `requested_name`. Raise an InputError that names `option` if it is unusable."""
        record = self.run.record
        sources = dict.fromkeys(["language", "n_posts", "n_words"], "users") | {WORDS_PER_POST: "derived"}
        sources |= dict.fromkeys(record["kept_columns"], "posts") | dict.fromkeys(
            record["user_columns"], "users"
        )
        if requested_name in self.user_column_names:  # such as a score, which the error below does not list
            sources.setdefault(requested_name, "users")
        if self.metadata:
            sources |= dict.fromkeys(self.metadata.columns.column_names, "metadata")
        try:
            name = require_column(requested_name, list(sources), "The run", option)
        except InputError as error:
            raise InputError(f"{error} Add it with --metadata TABLE, or score again with --keep.") from None
        if (source := sources[name]) == "derived":
            return Variable(name, source)
        if source == "posts":
            chunks = [
                pc.unique(to_strings(get_column(posts, name))) for posts in self.run.read("posts", [name])
            ]
            values = pa.concat_arrays(chunks)
        else:
            values = get_column(self._read_columns(source, [name]), name)
        return Variable.from_values(name, source, values, is_categorical=is_categorical)

    def encode_users(self, variable: Variable) -> np.ndarray:
        """Encode a variable from the metadata or from users/ for every user."""
        return variable.encode(self._read_columns(variable.source, variable.columns))

    def _read_columns(self, source: str, names: Sequence[str]) -> pa.Table:
        return (
            self.metadata.columns if self.metadata and source == "metadata" else self.read_user_columns(names)
        )


@dataclass(frozen=True)
class Specification:
    """What to test. It has `by`, `split_time` or both."""

    by: Variable | None
    reference_index: int | None = None  # None selects the level with the most observations
    split_time: datetime | None = None
    controls: tuple[Variable, ...] = ()
    exclude_thin: bool = False

    @classmethod
    def from_options(cls, source: VariableSource, options: CompareOptions) -> Self:
        """Resolve the column names of `options`."""
        by, reference_index, split_time = None, None, options.split_time
        if options.by:
            by = source.resolve_variable(options.by, "--by", is_categorical=options.reference is not None)
            reference_index = None if options.reference is None else by.find_level(options.reference)
        resolved = (source.resolve_variable(name, "--control") for name in options.control)
        controls = {control.name: control for control in resolved}
        if by and by.name in controls:
            raise InputError(
                f"--control {by.name!r} is also --by, so the two are collinear. Remove the control."
            )
        for control in controls.values():
            if len(control.levels) > _MAX_CONTROL_LEVELS:
                raise InputError(
                    f"--control {control.name!r} is not numeric, and has {len(control.levels):,} levels "
                    f"such as {format_names(control.levels[-2:])}. Recode it as numbers, or as at most "
                    f"{_MAX_CONTROL_LEVELS} levels."
                )
        is_pseudonymised = source.run.record["options"]["pseudonymise"]
        if split_time and is_pseudonymised and split_time.time() != datetime.min.time():
            raise InputError(
                f"--split-at {options.split_at} is not midnight UTC, but --pseudonymise truncated the "
                "times of this run to the day. Pass a date."
            )
        return cls(by, reference_index, split_time, tuple(controls.values()), options.exclude_thin)

    @property
    def variables(self) -> list[Variable]:
        """Return `by`, if there is one, and the controls."""
        return [*([self.by] if self.by else []), *self.controls]

    @property
    def levels(self) -> list[str]:
        """Return the levels of `by`, which are empty unless it is categorical."""
        return self.by.levels if self.by else []

    @property
    def split_label(self) -> str:
        """Return `split_time` as a date, with the time of day unless that is midnight."""
        return f"{self.split_time:%Y-%m-%d %H:%M:%S} UTC".removesuffix(" 00:00:00 UTC")


def _require_users(run: FinishedRun) -> None:
    for option, consequence in (("groups_only", "has no row about a user"), ("no_users", "has no users")):
        if run.record["options"][option]:
            flag = "--" + option.replace("_", "-")
            raise InputError(
                f"{run.directory} was scored with {flag}, so it {consequence}, and `compare` analyses users. "
                f"Score again without {flag}."
            )
    if not run.list_files("users"):
        raise InputError(f"{run.directory} has no users. Score a corpus with user ids.")


def _is_number(values: pa.Array) -> bool:
    return pa.types.is_integer(values.type) or pa.types.is_floating(values.type)


def _to_finite_floats(values: pa.Array) -> np.ndarray:
    numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _join_keys(table: pa.Table, columns: Sequence[str]) -> pa.Array:
    return pc.binary_join_element_wise(
        *(to_strings(get_column(table, name)) for name in columns), _KEY_SEPARATOR
    )
