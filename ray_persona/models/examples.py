"""Network inputs: the windows of each post, or a sample of each user's posts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import build_list_array, find_run_offsets
from ray_persona.models.settings import Settings
from ray_persona.text.sampling import select_sample_rows
from ray_persona.text.tokenization import split_into_windows

WindowSplitter = Callable[[pa.Array], tuple[pa.Array, np.ndarray]]  # the windows, and each one's text index


@dataclass(frozen=True)
class Examples:
    """Network inputs, and the mapping back to the group (a post or a user) that each comes from."""

    inputs: pa.Array  # strings, or for a per-user task lists of strings
    group_indices: np.ndarray  # ascending
    weights: np.ndarray  # each input's weight in its group's score

    @property
    def lengths(self) -> np.ndarray:
        """The character count of each input."""
        texts = self.inputs if pa.types.is_string(self.inputs.type) else pc.binary_join(self.inputs, "")
        return pc.utf8_length(texts).to_numpy()

    @property
    def n_posts(self) -> np.ndarray | None:
        """The size of each user's sample, or None if the inputs are single texts."""
        return None if pa.types.is_string(self.inputs.type) else pc.list_value_length(self.inputs).to_numpy()

    def average(self, values: np.ndarray) -> np.ndarray:
        """Reduce `values` [inputs, columns] to weighted means [groups, columns]."""
        if not len(self.group_indices) or self.group_indices[-1] + 1 == len(self.group_indices):
            return values  # one input per group
        return np.add.reduceat(values * self.weights[:, None], find_run_offsets(self.group_indices))


def make_examples(
    masked: pa.Array, settings: Settings, split_windows: WindowSplitter | None = None
) -> Examples:
    """Build the network inputs for masked posts, or for one list of masked posts per user."""
    if not pa.types.is_string(masked.type):
        return Examples(_sample_posts(masked, settings), np.arange(len(masked)), np.ones(len(masked)))
    windows, post_indices = split_into_windows(masked, settings.window, settings.max_pieces)
    if split_windows:
        windows, window_indices = split_windows(windows)
        post_indices = post_indices[window_indices]
    if windows is masked:
        return Examples(masked, post_indices, np.ones(len(masked)))
    lengths = np.maximum(pc.utf8_length(windows).to_numpy(), 1)
    return Examples(windows, post_indices, lengths / np.bincount(post_indices, lengths)[post_indices])


def _sample_posts(users: pa.ListArray, settings: Settings) -> pa.ListArray:
    """Select `posts_per_user` posts of each user, and truncate them to one window."""
    posts, post_counts = users.flatten(), pc.list_value_length(users).to_numpy()
    rows = select_sample_rows(np.repeat(np.arange(len(users)), post_counts), posts, settings.posts_per_user)
    sample = pc.utf8_slice_codeunits(posts.take(rows), 0, settings.window)
    return build_list_array(sample, np.minimum(post_counts, settings.posts_per_user))
