"""The per-user sample, against sorting in plain Python."""

import numpy as np
import pyarrow as pa
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from ray_persona.text.sampling import select_sample_candidates, select_sample_rows


@given(st.lists(st.tuples(st.integers(0, 2), st.text("aAb", max_size=2))), st.integers(1, 4))
def test_sample_rows_have_smallest_keys(posts, sample_size):
    def get_sort_key(row):
        text = posts[row][1]
        return xxhash.xxh3_64_intdigest(text.lower().encode()), text

    expected = []
    for user in range(3):
        rows = [row for row, post in enumerate(posts) if post[0] == user]
        expected += sorted(rows, key=get_sort_key)[:sample_size]
    user_indices = np.array([user for user, _ in posts], np.int64)
    texts = pa.array([text for _, text in posts], pa.string())
    assert select_sample_rows(user_indices, texts, sample_size).tolist() == expected


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 9), st.booleans(), st.booleans()), min_size=1))
def test_candidates_of_parts_contain_the_first_readable_posts(rows):
    users, keys, readable, in_first_part = map(np.array, zip(*rows, strict=True))
    posts = pa.table(
        {
            "user_id": users,
            "_sample_key": keys,
            "_masked": [f"{key} {value}" for key, value in zip(keys, readable, strict=True)],
            "_readable ": np.ones(len(rows), bool),
            "_readable en": readable,
        }
    )
    sizes = {(): 2, ("en",): 3}
    parts = [select_sample_candidates(posts.filter(part), sizes) for part in (in_first_part, ~in_first_part)]
    candidates = select_sample_candidates(pa.concat_tables(parts), sizes).to_pandas()
    for user in set(users):
        user_rows = candidates[candidates.user_id == user]
        assert (
            list(user_rows._sample_key[user_rows["_readable en"]])[:3]
            == sorted(keys[(users == user) & readable])[:3]
        )
        assert list(user_rows._sample_key.unique())[:2] == sorted(set(keys[users == user]))[:2]
