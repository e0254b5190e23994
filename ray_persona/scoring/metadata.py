"""The `--metadata` table of a run, stored once and sorted like the posts, so that a task reads one range."""

from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import get_column, hash_strings
from ray_persona.errors import InputError
from ray_persona.profiles.metadata import UserMetadata
from ray_persona.profiles.pseudonyms import Pseudonymizer, is_identifying_attribute
from ray_persona.scoring.options import ScoreOptions
from ray_persona.scoring.sources import hash_table
from ray_persona.scoring.spill import read_key_range, write_spill
from ray_persona.storage.location import Location


@dataclass(frozen=True, repr=False)
class MetadataLayout:
    """What tasks know about the table. It holds no rows, because every task receives a copy."""

    digest: str  # of the content, whatever the order of the rows
    id_column: str
    row_count: int
    output_names: dict[str, str]  # by column of the table, for the columns that reach the output
    group_names: dict[str, str]  # the output name for each name in `--group-by` that refers to the table
    hashed_names: list[str]  # the output names of the columns that `--pseudonymise` hashes

    @classmethod
    def create(cls, metadata: UserMetadata, options: ScoreOptions, reserved_names: Set[str]) -> Self:
        """Name the columns of `metadata` in the output, where `reserved_names` are taken."""
        columns, group_columns = metadata.columns, find_group_columns(metadata, options.group_by)
        for name, column in group_columns.items():
            if pa.types.is_nested(columns[column].type):
                raise InputError(
                    f"--group-by {name}: the column holds lists or objects. Name one with one value per user."
                )
        names = list(group_columns.values()) if options.groups_only else columns.column_names
        output_names = assign_output_names(names, reserved_names | {"_key"}, "metadata_")
        order = pc.sort_indices(metadata.user_ids)
        return cls(
            digest=hash_table(columns.append_column("", metadata.user_ids).take(order)),
            id_column=metadata.id_column,
            row_count=metadata.row_count,
            output_names=output_names,
            group_names={name: output_names[column] for name, column in group_columns.items()},
            hashed_names=[
                output_names[name]
                for name in names
                if options.pseudonymise
                and is_identifying_attribute(
                    name, columns[name], metadata.user_ids, is_group=name in group_columns.values()
                )
            ],
        )

    def write_rows(self, file: Location, metadata: UserMetadata, pseudonymizer: Pseudonymizer | None) -> None:
        """Store the rows of `metadata` for `look_up_users`, as they appear in the output."""
        columns = {name: metadata.columns[column] for column, name in self.output_names.items()}
        user_ids = metadata.user_ids
        if pseudonymizer:
            user_ids = pseudonymizer.hash_values(user_ids)
            for name, values in columns.items():
                columns[name] = pseudonymizer.mask_values(values, is_hashed=name in self.hashed_names)
        rows = pa.table({"user_id": user_ids, **columns, "_key": hash_strings(user_ids)})
        write_spill(file, rows.take(pc.sort_indices(rows["_key"])))


def look_up_users(file: Location, user_ids: pa.ChunkedArray, names: Collection[str]) -> tuple[pa.Table, int]:
    """Return the stored columns `names` for each of `user_ids`, and how many of those have a row.

    Only the range of the users' hashes is read, which is narrow for the users of one shard.
    """
    keys = hash_strings(pc.unique(user_ids))
    low, high = (int(keys.min()), int(keys.max()) + 1) if len(keys) else (0, 1)
    rows = read_key_range([file], low, high)
    indices = pc.index_in(user_ids, get_column(rows, "user_id"))
    return rows.select(list(dict.fromkeys(names))).take(indices), len(indices) - indices.null_count


def find_group_columns(metadata: UserMetadata, group_by: Sequence[str]) -> dict[str, str]:
    """Map each name in `group_by` that refers to a column of `metadata`, ignoring case, to that column."""
    names = metadata.columns.column_names
    columns = {name.casefold(): name for name in names} | {name: name for name in names}
    matches = {name: columns.get(name, columns.get(name.casefold())) for name in group_by}
    return {name: column for name, column in matches.items() if column is not None}


def assign_output_names(names: Sequence[str], reserved_names: Set[str], prefix: str) -> dict[str, str]:
    """Map each of `names` to itself or, if it is reserved, to an unused name that starts with `prefix`."""
    output_names, used_names = {}, {*reserved_names, *names}
    for name in names:
        output_name = name
        while name in reserved_names and output_name in used_names:
            output_name = prefix + output_name
        used_names.add(output_name)
        output_names[name] = output_name
    return output_names
