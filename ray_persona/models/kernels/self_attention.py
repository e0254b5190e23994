"""Multi-head self-attention within each post of a packed batch, in blocks of `LANES` queries."""

from numpy import ndarray

from ray_persona.models.kernels import device_function, kernel
from ray_persona.models.kernels.activations import ONE, ZERO, exp
from ray_persona.models.kernels.tiles import LANES, multiply_small_matrices


@kernel
def compute_self_attention(
    qkv: ndarray, lengths: ndarray, query_counts: ndarray, queries: ndarray, scores: ndarray, out: ndarray
) -> None:
    """Write a row of `out` for each of the first `query_counts[post]` tokens of each post.

    `qkv` is [tokens, 3 * width], and the head size is a multiple of `LANES`. `queries` [head size,
    heads * LANES] and `scores` [max length + 2, heads * LANES] are scratch arrays.
    """
    head_size, width, post_offset, out_row = len(queries), out.shape[1], 0, 0
    for post in range(len(lengths)):
        length = lengths[post]
        tokens = qkv[post_offset : post_offset + length]
        for block in range(0, query_counts[post], LANES):
            block_size = min(query_counts[post] - block, LANES)
            for head in range(width // head_size):
                column, lane = head * head_size, head * LANES
                _transpose(tokens[block : block + block_size, column : column + head_size], queries[:, lane:])
                keys = tokens[:, width + column : width + column + head_size]
                multiply_small_matrices(keys, queries[:, lane:], scores[:length, lane : lane + LANES])
            _apply_column_softmax(scores[:length], scores[length], scores[length + 1])
            for head in range(width // head_size):
                column, lane = head * head_size, head * LANES
                weights, values = scores[:length, lane : lane + block_size].T, tokens[:, 2 * width + column :]
                multiply_small_matrices(weights, values, out[out_row:, column : column + head_size])
            out_row += block_size
        post_offset += length


@device_function
def _transpose(matrix: ndarray, out: ndarray) -> None:
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            out[column, row] = matrix[row, column]


@device_function
def _apply_column_softmax(scores: ndarray, maxima: ndarray, totals: ndarray) -> None:
    """Apply the softmax to each column in place. `maxima` and `totals` are scratch rows."""
    for i in range(len(maxima)):
        maxima[i], totals[i] = scores[0, i], ZERO
    for row in range(len(scores)):
        values = scores[row]
        for i in range(len(maxima)):
            maxima[i] = values[i] if values[i] > maxima[i] else maxima[i]
    for row in range(len(scores)):
        values = scores[row]
        for i in range(len(maxima)):
            values[i] = exp(values[i] - maxima[i])
            totals[i] += values[i]
    for i in range(len(maxima)):
        totals[i] = ONE / totals[i]
    for row in range(len(scores)):
        values = scores[row]
        for i in range(len(maxima)):
            values[i] *= totals[i]
