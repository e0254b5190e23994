"""Repeat removal, against a search in plain Python."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from ray_persona.arrays import compute_sort_indices
from ray_persona.text.deduplication import mark_repeats


@given(st.lists(st.tuples(st.sampled_from(["ann", "bo", None]), st.sampled_from("xyz"))))
def test_repeats_are_later_copies_by_same_user(posts):
    schema = pa.schema({"user_id": pa.string(), "text": pa.string()})
    keys = pa.table([[user for user, _ in posts], [text for _, text in posts]], schema=schema)
    expected = [post[0] is not None and post in posts[:row] for row, post in enumerate(posts)]
    order = compute_sort_indices(keys, keys.column_names)
    assert mark_repeats(keys, order).tolist() == expected
    assert mark_repeats(keys.take(order)).tolist() == [expected[row] for row in order]
