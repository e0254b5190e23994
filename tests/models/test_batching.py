"""Batching by length."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from ray_persona.models.batching import (
    iterate_token_batches,
    make_packed_batches,
    make_padded_batches,
    restore_input_order,
)

SEQUENCE_LENGTHS = st.lists(st.integers(1, 22), min_size=1, max_size=40).map(np.array)


def assert_restores_input_order(batches, sequence_count):
    restored = restore_input_order(list(map(torch.tensor, batches)), batches)
    assert restored.tolist() == list(range(sequence_count))


@given(SEQUENCE_LENGTHS, st.integers(1, 9), st.integers(1, 60))
def test_token_batches_respect_limits_and_keep_all_tokens(lengths, max_sequences, max_tokens):
    sequence_indices = np.repeat(np.arange(len(lengths)), lengths)
    pairs = list(iterate_token_batches(sequence_indices, lengths, max_sequences, max_tokens))
    for batch, tokens in pairs:
        assert len(batch) <= max_sequences
        assert len(batch) == 1 or len(batch) * lengths[batch].max() <= max_tokens
        assert tokens.tolist() == np.repeat(batch, lengths[batch]).tolist()
    assert_restores_input_order([batch for batch, _ in pairs], len(lengths))


def test_padded_batches_count_padding():
    batches = make_padded_batches(np.array([2, 9, 3, 4, 2, 1]), max_tokens=8)
    assert [batch.tolist() for batch in batches] == [[1], [3, 2], [0, 4, 5]]


def test_bucketed_batch_sizes_round_down():
    lengths = np.ones(40, np.int64)
    assert list(map(len, make_padded_batches(lengths, 19))) == [19, 19, 2]
    assert list(map(len, make_padded_batches(lengths, 19, bucketed=True))) == [18, 18, 4]


@given(SEQUENCE_LENGTHS, st.integers(1, 60))
def test_packed_batches_are_sorted_and_full(lengths, max_tokens):
    batches = make_packed_batches(lengths, max_tokens)
    assert lengths[np.concatenate(batches)].tolist() == sorted(lengths)
    for index, batch in enumerate(batches):
        assert len(batch) == 1 or lengths[batch].sum() <= max_tokens
        if index + 1 < len(batches):
            assert lengths[batch].sum() + lengths[batches[index + 1][0]] > max_tokens
    assert_restores_input_order(batches, len(lengths))
