"""Splits and overlap of shards."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from ray_persona.datasets.shards import LocalShards, count_overlap, mark_held_out


@given(st.lists(st.integers(0, 40), min_size=1, max_size=200), st.integers(2, 7), st.integers(0, 9))
def test_folds_partition_people_evenly(people, fold_count, seed):
    posts = pa.table({"person": sorted(map(str, people))})
    masks = [mark_held_out(posts, i / fold_count, (i + 1) / fold_count, seed) for i in range(fold_count)]
    fold_sizes = [len(set(posts.filter(mask)["person"].to_pylist())) for mask in masks]
    assert (np.sum(masks, axis=0) == 1).all()
    assert sum(fold_sizes) == len(set(people))
    assert max(fold_sizes) - min(fold_sizes) <= 1


def test_overlap_counts_people_and_texts():
    def make_posts(user_ids, texts):
        return pa.table({"person": user_ids, "user_id": user_ids, "text": texts})

    shards = LocalShards([make_posts(["a", "b"], ["x", "y"]), make_posts(["c"], ["x"])])
    assert count_overlap(shards, make_posts(["c", "c", "d"], ["x", "z", "y"])) == {"people": 1, "texts": 2}
