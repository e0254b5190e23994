"""Principal component analysis of post vectors."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from ray_persona.arrays import get_column

_MIN_POSTS, _MAX_POSTS = 3, 4_000


@dataclass(frozen=True)
class PCAProjection:
    """Post vectors projected onto their first two principal components."""

    posts: pa.Table
    points: np.ndarray  # [posts, 2]
    explained_variance_ratio: np.ndarray  # [2]

    @classmethod
    def from_sample(cls, sample: pa.Table, vector_column: str) -> Self | None:
        """Project `vector_column`, or return None if its vectors are too few, constant or 1-dimensional."""
        posts = sample.filter(sample[vector_column].is_valid())[:_MAX_POSTS]
        if len(posts) < _MIN_POSTS:
            return None
        vectors = (
            get_column(posts, vector_column).flatten().to_numpy().reshape(len(posts), -1).astype(np.float64)
        )
        vectors -= vectors.mean(axis=0)
        eigenvalues, eigenvectors = np.linalg.eigh(vectors.T @ vectors)  # in ascending order
        if len(eigenvalues) < 2 or eigenvalues[-1] <= 0:
            return None
        return cls(posts, vectors @ eigenvectors[:, :-3:-1], eigenvalues[:-3:-1] / eigenvalues.sum())
