"""Attention and pooling over packed tokens, with so few queries per post that a matmul is mostly overhead.

Tokens are packed by time step: token `t` of post `p` is `states[step_offsets[t] + post_ranks[p]]`.
"""

from numpy import float32, ndarray

from ray_persona.models.kernels import kernel
from ray_persona.models.kernels.activations import ZERO, exp


@kernel
def attend_to_tokens(
    queries: ndarray,
    states: ndarray,
    step_offsets: ndarray,
    post_ranks: ndarray,
    lengths: ndarray,
    out: ndarray,
) -> None:
    """Write each query's attention context over its post's `states`. Posts have equally many `queries`.

    This is an online softmax: the running sums are rescaled whenever the maximum score rises.
    """
    for row in range(len(queries)):
        query, context, post = queries[row], out[row], row * len(post_ranks) // len(queries)
        max_score, total = float32(-3e38), ZERO
        for i in range(len(query)):
            context[i] = ZERO
        for token in range(lengths[post]):
            state, score = states[step_offsets[token] + post_ranks[post]], ZERO
            for i in range(len(query)):
                score += query[i] * state[i]
            new_max = max(max_score, score)
            correction, weight = exp(max_score - new_max), exp(score - new_max)
            max_score, total = new_max, total * correction + weight
            for i in range(len(query)):
                context[i] = context[i] * correction + weight * state[i]
        for i in range(len(query)):
            context[i] /= total


@kernel
def max_pool_tokens(
    states: ndarray, step_offsets: ndarray, post_ranks: ndarray, lengths: ndarray, out: ndarray
) -> None:
    """Write the elementwise maximum of each post's `states` to its row of `out`."""
    for post in range(len(post_ranks)):
        maxima = out[post]
        for token in range(lengths[post]):
            state = states[step_offsets[token] + post_ranks[post]]
            for i in range(len(maxima)):
                maxima[i] = state[i] if token == 0 or state[i] > maxima[i] else maxima[i]
