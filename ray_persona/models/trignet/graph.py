"""Construction and batching of each user's tripartite graph of posts, words and lexicon categories."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from tokenizers import Tokenizer
from torch import Tensor

from ray_persona.arrays import compute_start_offsets
from ray_persona.errors import InputError
from ray_persona.models.devices import to_device
from ray_persona.models.lexicon import Lexicon
from ray_persona.models.trignet.config import TrigNetSettings
from ray_persona.models.vocabulary import UNKNOWN, Vocabulary
from ray_persona.text.tokenization import Tokens, tokenize

_WORD_CACHE_SIZE = 200_000


@dataclass(frozen=True)
class UserGraph:
    """One user's graph. Each edge array is [2, edges], with the index of a word node in its first row."""

    post_count: int
    word_count: int
    word_post_edges: np.ndarray
    word_category_edges: np.ndarray
    word_token_edges: np.ndarray  # from each word to the encoder's token ids for it
    term_ids: np.ndarray  # [words]: the vocabulary row of each word


class GraphBuilder:
    """Builds users' graphs. A word is a node if it is in the lexicon or in the vocabulary."""

    def __init__(
        self, lexicon: Lexicon, vocabulary: Vocabulary, tokenizer: Tokenizer, max_nodes: int
    ) -> None:
        self.lexicon = lexicon
        self.vocabulary = vocabulary
        self.tokenizer = tokenizer
        self.max_nodes = max_nodes
        self._lookup_word_cached = lru_cache(_WORD_CACHE_SIZE)(self._lookup_word)

    def build_graphs(self, posts: pa.Array, post_counts: np.ndarray) -> list[UserGraph]:
        """Build a graph per user from the users' concatenated `posts`."""
        tokens = tokenize_words(posts)
        # Alphabetical word ids make the ties at `max_nodes` independent of the post order and the batch.
        alphabetical_order = pc.sort_indices(tokens.vocabulary).to_numpy()
        words = tokens.vocabulary.take(alphabetical_order).to_pylist()
        entries, term_ids = list(map(self._lookup_word_cached, words)), self.vocabulary.get_row_indices(words)
        categories = _RaggedArray([category_indices for category_indices, _ in entries])
        token_ids = _RaggedArray([word_token_ids for _, word_token_ids in entries])

        # The distinct (post, word) pairs, sorted by post.
        word_ids = np.argsort(alphabetical_order)[tokens.ids]
        post_indices = np.repeat(np.arange(len(posts)), tokens.lengths)
        stride = max(len(words), 1)
        is_node = (categories.lengths > 0) | (term_ids != UNKNOWN)
        pair_keys = np.unique((post_indices * stride + word_ids)[is_node[word_ids]])
        post_indices, word_ids = np.divmod(pair_keys, stride)

        graphs = []
        for post_count, start in zip(post_counts.tolist(), compute_start_offsets(post_counts), strict=True):
            pairs = slice(*np.searchsorted(post_indices, [start, start + post_count]))
            distinct_ids, post_frequencies = np.unique(word_ids[pairs], return_counts=True)
            max_words = max(self.max_nodes - post_count - len(self.lexicon.categories), 0)
            node_ids = np.sort(distinct_ids[np.argsort(-post_frequencies, kind="stable")[:max_words]])
            edges = np.stack([np.searchsorted(node_ids, word_ids[pairs]), post_indices[pairs] - start])
            graphs.append(
                UserGraph(
                    post_count=post_count,
                    word_count=len(node_ids),
                    word_post_edges=edges[:, np.isin(word_ids[pairs], node_ids)].astype(np.int32),
                    word_category_edges=categories.select_edges(node_ids),
                    word_token_edges=token_ids.select_edges(node_ids),
                    term_ids=term_ids[node_ids],
                )
            )
        return graphs

    def _lookup_word(self, word: str) -> tuple[Sequence[int], Sequence[int]]:
        """Return the category indices and the token ids of `word`. Both are empty unless it is a node."""
        if not (category_indices := self.lexicon.lookup(word)) and word not in self.vocabulary.row_indices:
            return (), ()
        # Byte-level tokenizers split a word differently when no space precedes it.
        return category_indices, self.tokenizer.encode(f" {word}", add_special_tokens=False).ids


def tokenize_words(posts: pa.Array) -> Tokens:
    """Split `posts` into words in the lexicon's form: lower case, with ASCII apostrophes."""
    return tokenize(pc.replace_substring(pc.utf8_lower(posts), "’", "'"))


class _RaggedArray:
    """Lists of integers, concatenated."""

    def __init__(self, lists: list[Sequence[int]]) -> None:
        self.lengths = np.array([len(values) for values in lists], np.int64)
        self.offsets = compute_start_offsets(self.lengths)
        self.values = np.array([value for values in lists for value in values], np.int64)

    def select_edges(self, list_indices: np.ndarray) -> np.ndarray:
        """Return [2, edges] of pairs: a position in `list_indices`, and a value of the list there."""
        lengths = self.lengths[list_indices]
        positions = np.repeat(np.arange(len(list_indices)), lengths)
        shifts = self.offsets[list_indices] - compute_start_offsets(lengths)
        values = self.values[np.arange(len(positions)) + shifts[positions]]
        return np.stack([positions, values]).astype(np.int32)


@dataclass(frozen=True)
class Edges:
    """Directed edges, sorted by target. The edges of target i start at `offsets[i]`."""

    targets: Tensor
    sources: Tensor
    offsets: Tensor

    @classmethod
    def from_pairs(
        cls, targets: np.ndarray, sources: np.ndarray, target_count: int, device: torch.device
    ) -> Self:
        """Sort the edges `sources[i]` -> `targets[i]`, and move them to `device`."""
        order = np.argsort(targets, kind="stable")
        offsets = np.searchsorted(targets[order], np.arange(target_count))
        return cls(*(to_device(values, device) for values in (targets[order], sources[order], offsets)))


class GraphBatch:
    """The disjoint union of users' graphs."""

    def __init__(self, graphs: Sequence[UserGraph], category_count: int, device: torch.device) -> None:
        self.user_count = len(graphs)
        post_counts = np.array([graph.post_count for graph in graphs])
        word_counts = np.array([graph.word_count for graph in graphs])
        category_counts = np.full(self.user_count, category_count)

        def concat_edges(edges: list[np.ndarray], neighbor_counts: np.ndarray) -> np.ndarray:
            """Concatenate the users' edges, and offset their node indices by the preceding users' nodes."""
            offsets = np.stack([compute_start_offsets(word_counts), compute_start_offsets(neighbor_counts)])
            return np.concatenate(edges, 1) + np.repeat(offsets, [array.shape[1] for array in edges], 1)

        words, posts = concat_edges([graph.word_post_edges for graph in graphs], post_counts)
        self.words_from_posts = Edges.from_pairs(words, posts, word_counts.sum(), device)
        self.posts_from_words = Edges.from_pairs(posts, words, post_counts.sum(), device)

        words, categories = concat_edges([graph.word_category_edges for graph in graphs], category_counts)
        self.words_from_categories = Edges.from_pairs(words, categories, word_counts.sum(), device)
        self.categories_from_words = Edges.from_pairs(categories, words, category_counts.sum(), device)

        # All users share the embedding table, so token ids get no offset.
        no_offsets = np.zeros(self.user_count, np.int64)
        words, token_ids = concat_edges([graph.word_token_edges for graph in graphs], no_offsets)
        self.words_from_tokens = Edges.from_pairs(words, token_ids, word_counts.sum(), device)

        users = np.repeat(np.arange(self.user_count), post_counts)
        self.users_from_posts = Edges.from_pairs(users, np.arange(len(users)), self.user_count, device)


def load_configured_lexicon(settings: TrigNetSettings) -> Lexicon:
    """Load `settings.lexicon`, and apply the ablations `without_categories` and `shuffle_categories`."""
    lexicon = Lexicon.load(settings.lexicon)
    if unknown := set(settings.without_categories) - set(lexicon.categories):
        raise InputError(
            f"without_categories: the lexicon has no category {min(unknown)!r}. "
            f"Choose from {', '.join(lexicon.categories)}."
        )
    categories = [name for name in lexicon.categories if name not in settings.without_categories]
    new_indices = {lexicon.categories.index(name): index for index, name in enumerate(categories)}
    # A term that loses all its categories stays, so that a shorter stem does not match its words.
    entries = [
        tuple(new_indices[index] for index in entry if index in new_indices)
        for entry in lexicon.terms.values()
    ]
    if settings.shuffle_categories:
        nonempty_rows = [row for row, entry in enumerate(entries) if entry]
        shuffled = [entries[row] for row in np.random.default_rng(settings.seed).permutation(nonempty_rows)]
        for row, entry in zip(nonempty_rows, shuffled, strict=True):
            entries[row] = entry
    terms = dict(zip(lexicon.terms, entries, strict=True))
    return Lexicon(**{**dict(lexicon), "categories": tuple(categories), "terms": terms})
