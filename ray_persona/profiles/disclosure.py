"""Disclosure control for --groups-only: no linear combination of published values isolates a few users.

The rows of one table cover disjoint posts, so scores and post counts can be subtracted only between levels:
a group minus its periods, and the totals of `run.json` minus the top table. The users who have posts in the
parent but in none of its published children are its remainder. They are in every such difference, so a
remainder of MIN_USERS is safe, and suppressing one more child always makes it that large.

An empty remainder is not enough. A group's mean weights each user's periods by their fraction of that user's
posts, so a multiple of each period's row cancels all users who have equal fractions, and leaves the others.

A per-user model has one score for all of a user's posts, which would cancel between any rows that share
users. Its columns are therefore only in `groups/`, and only if each user is in at most one group.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import compute_ranks_in_runs, get_column, hash_strings, mark_run_starts
from ray_persona.models.config import ModelConfig
from ray_persona.profiles.groups import (
    build_group_rows,
    compute_model_columns,
    find_row_indices,
)
from ray_persona.profiles.sums import sum_by_keys
from ray_persona.profiles.users import STATUSES, get_user_indices

MIN_USERS = 10

MembershipReader = Callable[[], Iterable[pa.Table]]  # yields `build_memberships` of each block of users


def build_memberships(
    sums: pa.Table, fingerprints: pa.Table, configs: Sequence[ModelConfig], keys: Sequence[str]
) -> pa.Table:
    """Return a row per user and `keys`, missing keys included, with post counts and the user's identity."""
    user_indices = get_user_indices(sums, fingerprints)
    columns = {"user": user_indices, **{key: sums[key] for key in keys}, "posts": sums["all:posts"]}
    columns["identity"] = hash_strings(get_column(fingerprints, "user_id"))[user_indices]
    for config in configs:
        columns[f"posts:{config.name}"] = sums[f"count:{config.name}"]
        columns[f"identity:{config.name}"] = fingerprints[f"fingerprint:{config.name}"].take(user_indices)
    return pa.table(columns)


def build_publishable_tables(
    sums: dict[str, pa.Table],
    names: dict[str, dict[str, str]],
    configs: Mapping[str, Sequence[ModelConfig]],
    read_memberships: MembershipReader,
) -> dict[str, pa.Table]:
    """Return `build_group_rows` of each table in `sums`, without the rows and values that are unsafe.

    `names` maps each table to its keys and their output columns, and `configs` to its models.
    """
    top_table = "groups" if "groups" in sums else "trends"
    levels = {table: _TableSums(sums[table], list(names[table])) for table in sums}
    hierarchy = _Hierarchy(levels["groups"], levels["trends"], read_memberships) if len(sums) > 1 else None

    visible = {table: level.get_counts("all:users") >= MIN_USERS for table, level in levels.items()}
    if hierarchy:
        visible["trends"] = hierarchy.suppress_complements(visible["trends"], None)
    has_post_count = {table: np.ones(len(rows), bool) for table, rows in sums.items()}
    has_post_count[top_table] = _find_safe_post_counts(
        levels[top_table], visible[top_table], read_memberships
    )
    if hierarchy:
        has_post_count["trends"] = has_post_count["groups"][hierarchy.parent_indices]

    tables = {}
    for table, level in levels.items():
        rows = build_group_rows(level.sums, [], names[table])
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        columns["n_posts"] = pc.if_else(has_post_count[table], rows["n_posts"], None)
        for config in configs[table]:
            has_scores = visible[table] & (level.get_counts(f"count:{config.name}") >= MIN_USERS)
            if hierarchy and table == "trends":
                has_scores = hierarchy.suppress_complements(has_scores, config.name)
            # A status belongs to the user, not to a post, so it cancels between any rows that share users.
            has_thin_count = (table == top_table) & (
                level.get_counts(f"exclusive:{config.name}") >= MIN_USERS
            )
            for name, values in compute_model_columns(level.sums, config).items():
                mask = has_scores & has_thin_count if name == f"{config.name}_n_thin_users" else has_scores
                columns[name] = pc.if_else(mask, values, None)
        tables[table] = pa.table(columns).filter(pa.array(visible[table]))
    return tables


def suppress_user_totals(counts: dict[str, Any]) -> None:
    """Remove the totals of per-user attributes from `counts`: minus the rows, they describe hidden users."""
    counts["languages"] = {}
    counts["statuses"] = {model: dict.fromkeys(STATUSES) for model in counts["statuses"]}
    for moments in counts["moments"].values():
        if moments[0, 0].sum() < MIN_USERS:
            moments[:] = 0
    if counts["users"] < MIN_USERS:
        counts.pop("word_counts", None)


@dataclass(frozen=True)
class _TableSums:
    """The sums behind one table, sorted by `keys`."""

    sums: pa.Table
    keys: list[str]

    def get_counts(self, name: str) -> np.ndarray:
        """Return the column `name` of the sums."""
        return self.sums[name].to_numpy()

    def find_rows(self, table: pa.Table) -> np.ndarray:
        """Return the index of the row with the same keys as each row of `table`, or -1."""
        return find_row_indices(table, self.sums, self.keys)


class _RemainderCounter:
    """Counts distinct identities per parent up to MIN_USERS, so that memory does not grow with the users."""

    def __init__(self) -> None:
        self._pairs = np.zeros((0, 2), np.uint64)

    def add(self, parent_indices: np.ndarray, identities: np.ndarray) -> None:
        """Record that each of `identities` is in the remainder of the corresponding parent."""
        pairs = np.column_stack([parent_indices.astype(np.uint64), identities])
        pairs = np.unique(np.concatenate([self._pairs, pairs]), axis=0)
        self._pairs = pairs[compute_ranks_in_runs(mark_run_starts(pairs[:, 0])) < MIN_USERS]

    def get_counts(self, parent_count: int) -> np.ndarray:
        """Return the size of each parent's remainder, capped at MIN_USERS."""
        return np.bincount(self._pairs[:, 0].astype(np.int64), minlength=parent_count)


def _find_safe_post_counts(
    level: _TableSums, visible: np.ndarray, read_memberships: MembershipReader
) -> np.ndarray:
    """Return which rows may show `n_posts`, given that `run.json` has the number of all posts."""
    remainder = _RemainderCounter()
    for memberships in read_memberships():
        is_hidden = ~np.append(visible, False)[level.find_rows(memberships)]
        remainder.add(np.zeros(is_hidden.sum(), np.int64), memberships["identity"].to_numpy()[is_hidden])
    is_unsafe = np.isin(remainder.get_counts(1), range(1, MIN_USERS))
    return _suppress_smallest(level, visible, np.zeros(len(visible), np.int64), is_unsafe)


def _suppress_smallest(
    level: _TableSums, visible: np.ndarray, parent_indices: np.ndarray, is_unsafe: np.ndarray
) -> np.ndarray:
    """Return `visible` without each unsafe parent's visible row of fewest users (the last, if tied)."""
    candidates = np.flatnonzero(visible & is_unsafe[parent_indices])[::-1]
    candidates = candidates[np.argsort(level.get_counts("all:users")[candidates], kind="stable")]
    result = visible.copy()
    result[candidates[np.unique(parent_indices[candidates], return_index=True)[1]]] = False
    return result


class _Hierarchy:
    """The rows of `groups/` as the parents of the rows of `trends/`."""

    def __init__(self, groups: _TableSums, trends: _TableSums, read_memberships: MembershipReader) -> None:
        self._groups, self._trends, self._read_memberships = groups, trends, read_memberships
        self.parent_indices = groups.find_rows(trends.sums)

    def suppress_complements(self, visible: np.ndarray, model: str | None) -> np.ndarray:
        """Return `visible` minus one row of each unsafe group, for `model` or, if None, for the counts."""
        if not visible.any():
            return visible
        group_count = len(self._groups.sums)
        remainders, multi_period_counts, fraction_counts = self._scan_memberships(visible, model)
        duplicate_counts = np.zeros(group_count, np.int64)
        if model:
            duplicate_counts += self._groups.get_counts(f"users:{model}")
            duplicate_counts -= self._groups.get_counts(f"count:{model}")

        # User counts and sums of squares cancel for exactly the users who have one period.
        is_safe = multi_period_counts - duplicate_counts >= MIN_USERS
        if model:
            uncancelled_counts = self._compute_uncancelled_bounds(fraction_counts)
            is_safe &= (uncancelled_counts == 0) | (uncancelled_counts - duplicate_counts >= MIN_USERS)
        # Variances take duplicates once and means do not, so a full decomposition would expose them.
        is_safe |= (multi_period_counts == 0) & (duplicate_counts == 0)
        is_safe |= np.bincount(self.parent_indices[visible], minlength=group_count) == 1
        is_safe = np.where(remainders > 0, remainders >= MIN_USERS, is_safe)
        return _suppress_smallest(self._trends, visible, self.parent_indices, ~is_safe)

    def _scan_memberships(
        self, visible: np.ndarray, model: str | None
    ) -> tuple[np.ndarray, np.ndarray, pa.Table]:
        """Count each group's remainder and multi-period users, and each period's users by post fraction."""
        group_count, suffix = len(self._groups.sums), f":{model}" if model else ""
        remainder, multi_period_counts = _RemainderCounter(), np.zeros(group_count, np.int64)
        fraction_counts: list[pa.Table] = []
        for memberships in self._read_memberships():
            groups, rows = self._groups.find_rows(memberships), self._trends.find_rows(memberships)
            posts = memberships[f"posts{suffix}"].to_numpy()
            selected = (groups >= 0) & (posts > 0)
            groups, rows, posts = groups[selected], rows[selected], posts[selected]
            users, identities = (
                memberships[name].to_numpy()[selected] for name in ("user", f"identity{suffix}")
            )
            is_hidden = ~np.append(visible, False)[rows]
            remainder.add(groups[is_hidden], identities[is_hidden])

            _, first_indices, member_indices, period_counts = np.unique(
                users.astype(np.int64) * group_count + groups,
                return_index=True,
                return_inverse=True,
                return_counts=True,
            )
            multi_period_counts += np.bincount(
                groups[first_indices[period_counts > 1]], minlength=group_count
            )
            is_first = np.zeros(len(rows), np.int64)
            is_first[first_indices] = 1
            fraction_keys = {
                "row": rows,
                "fraction": posts / np.bincount(member_indices, posts)[member_indices],
            }
            counts = pa.table(fraction_keys | {"all:users": np.ones_like(is_first), "first:users": is_first})
            fraction_counts = [
                sum_by_keys(
                    pa.concat_tables([*fraction_counts, counts.filter(~is_hidden)]), list(fraction_keys)
                )
            ]
        return remainder.get_counts(group_count), multi_period_counts, fraction_counts[0]

    def _compute_uncancelled_bounds(self, fraction_counts: pa.Table) -> np.ndarray:
        """Return per group a lower bound on the users left by any multiples of its periods; 0 is exact.

        One multiple of a period cancels at most the users with the modal fraction in it. The others are a
        bound for each period, and they add up over periods if each user counts only in their first.
        """
        totals = fraction_counts.group_by("row").aggregate(
            [(name, function) for name in ("all:users", "first:users") for function in ("sum", "max")]
        )
        parents = self.parent_indices[totals["row"].to_numpy()]
        bounds = np.zeros((2, len(self._groups.sums)), np.int64)
        for bound, name, combine in zip(
            bounds, ("all:users", "first:users"), (np.maximum, np.add), strict=True
        ):
            combine.at(bound, parents, totals[f"{name}_sum"].to_numpy() - totals[f"{name}_max"].to_numpy())
        return bounds.max(axis=0)
