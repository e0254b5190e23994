"""Properties of the shard plan."""

from hypothesis import given
from hypothesis import strategies as st

from ray_persona.scoring.plan import plan_shards


@given(
    st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0, 256, 2**31, 2**32 - 256])), min_size=1),
    st.integers(1, 8),
)
def test_shards_cover_all_keys_and_split_user_has_own_block(posts, shard_size):
    keys = [(user_index * (2**32 - 1) // 5 << 32) + text_key for user_index, text_key in posts]
    shards, blocks = plan_shards([(key, 1.0) for key in keys], len(keys), 2, shard_size)
    assert [shard.low for shard in shards] + [2**64] == [0] + [shard.high for shard in shards]
    assert all(shard.low < shard.high for shard in shards)
    assert sum(shard.work for shard in shards) == len(keys)
    for block in blocks:
        low, high = shards[block[0]].low, shards[block[-1]].high
        assert low % 2**32 == high % 2**32 == 0
        assert len(block) == 1 or high - low == 2**32
