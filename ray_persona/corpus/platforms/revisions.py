"""The deletions and edits that a corpus records, which may be in another file than their posts."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.corpus.times import to_timestamps
from ray_persona.corpus.values import to_numbers

_Event = tuple[int, str]  # its time in microseconds, and its value
_INACTIVE = "inactive"


@dataclass
class Revisions:
    """The revisions on one platform. Of two events with the same time, the one added later holds."""

    deleted_ids: set[str] = field(default_factory=set)
    superseded_ids: set[str] = field(default_factory=set)
    latest_versions: dict[str, _Event] = field(default_factory=dict)  # by post id
    account_states: dict[str, _Event] = field(default_factory=dict)  # by user id

    def __bool__(self) -> bool:
        return bool(self.deleted_ids or self.superseded_ids or self.latest_versions or self.account_states)

    def add_deletions(self, ids: pa.Array) -> None:
        """Add the non-null `ids` of deleted posts."""
        self.deleted_ids.update(ids.drop_null().to_pylist())

    def add_edit_histories(self, histories: pa.Array) -> None:
        """Add all but the highest id of each serialized list in `histories`. Ids increase with time."""
        for history in histories.filter(pc.match_substring_regex(histories, r"\d\D+\d")).to_pylist():
            ids = set(re.findall(r"\d+", history))
            self.superseded_ids.update(sorted(ids, key=lambda post_id: (len(post_id), post_id))[:-1])

    def add_updates(self, ids: pa.Array, times: pa.Array, versions: pa.Array) -> None:
        """Add the new versions of the posts with non-null `ids`."""
        _keep_latest(self.latest_versions, _list_events(ids, times, versions))

    def add_accounts(self, users: pa.Array, times: pa.Array, is_active: pa.Array) -> None:
        """Add the account events, which are the rows with a value in `is_active`."""
        flags = to_numbers(is_active)
        states = pa.array(np.where(flags == 0, _INACTIVE, ""), pa.string(), mask=np.isnan(flags))
        _keep_latest(self.account_states, _list_events(users, times, states))

    def update(self, other: Revisions) -> None:
        """Add the revisions of `other`."""
        self.deleted_ids |= other.deleted_ids
        self.superseded_ids |= other.superseded_ids
        _keep_latest(self.latest_versions, other.latest_versions.items())
        _keep_latest(self.account_states, other.account_states.items())

    def mark_deleted(self, ids: pa.Array, users: pa.Array) -> np.ndarray:
        """Mark the posts that were deleted, or whose account was inactive at its last event."""
        is_deleted = _mark_members(ids, self.deleted_ids)
        for index in np.flatnonzero(_mark_members(users, self.account_states)):
            is_deleted[index] |= self.account_states[users[index].as_py()][1] == _INACTIVE
        return is_deleted

    def mark_superseded(self, ids: pa.Array, versions: pa.Array) -> np.ndarray:
        """Mark the posts that have a later version."""
        is_superseded = _mark_members(ids, self.superseded_ids)
        for index in np.flatnonzero(_mark_members(ids, self.latest_versions)):
            is_superseded[index] |= self.latest_versions[ids[index].as_py()][1] != versions[index].as_py()
        return is_superseded


def _list_events(keys: pa.Array, times: pa.Array, values: pa.Array) -> Iterable[tuple[str, _Event]]:
    events = pa.table([keys, times, values], ["key", "time", "value"]).filter(
        pc.and_(keys.is_valid(), values.is_valid())
    )
    microseconds = to_timestamps(events["time"].combine_chunks()).cast(pa.int64()).fill_null(0).to_pylist()
    return zip(
        events["key"].to_pylist(), zip(microseconds, events["value"].to_pylist(), strict=True), strict=True
    )


def _keep_latest(latest_events: dict[str, _Event], events: Iterable[tuple[str, _Event]]) -> None:
    for key, event in events:
        if event[0] >= latest_events.get(key, event)[0]:
            latest_events[key] = event


def _mark_members(values: pa.Array, members: Container[str]) -> np.ndarray:
    if not members:
        return np.zeros(len(values), bool)
    return np.fromiter(map(members.__contains__, values.to_pylist()), bool, len(values))
