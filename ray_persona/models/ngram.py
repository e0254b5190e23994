"""The `ngram` baseline: a linear model on the TF-IDF of word and character n-grams."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from scipy import sparse
from torch import Tensor, nn

from ray_persona.arrays import build_list_array
from ray_persona.models.network import FastPath, Network, Outputs
from ray_persona.models.settings import Settings
from ray_persona.models.vocabulary import compute_idf
from ray_persona.tasks import Task
from ray_persona.text.tokenization import Tokens, tokenize

_CHARACTER_NGRAM_PREFIX = "\t"  # cleaned text contains no tab, so no word n-gram starts with it
_EXAMPLES_PER_BATCH = 1024


class NGramSettings(Settings):
    """The settings of the `ngram` baseline."""

    window: int = Field(20_000, ge=16, description=Settings.model_fields["window"].description)
    max_pieces: PositiveInt = Field(2, description=Settings.model_fields["max_pieces"].description)
    vocabulary_size: PositiveInt = Field(200_000, description="maximum number of stored n-grams")
    word_pairs: bool = Field(True, description="also count word bigrams")
    characters: NonNegativeInt = Field(
        5, description="maximum length of a character n-gram within a word; 0 for none"
    )


class NGram(Network):
    """Sparse TF-IDF features [examples, terms] -> outputs [examples, targets]."""

    settings_class = NGramSettings
    tasks = ("traits", "types", "labels", "classes")
    idf: Tensor

    def __init__(
        self, settings: NGramSettings, task: Task, vocabulary: Sequence[str], directory: Path | None
    ) -> None:
        super().__init__(settings, task, vocabulary, directory)
        self.settings = settings
        self.head = nn.Linear(len(vocabulary), len(task.targets))
        self.register_buffer("idf", torch.ones(len(vocabulary)))
        self._term_columns = {term: column for column, term in enumerate(vocabulary)}

    @property
    def is_linear(self) -> bool:
        """Always true: `head` has the only trainable parameters."""
        return True

    @classmethod
    def extract_terms(cls, settings: NGramSettings, posts: pa.Array) -> pa.ListArray:
        """List the word and character n-grams of each post."""
        tokens = tokenize(pc.utf8_lower(posts))
        word_ngrams, word_ngram_posts = _extract_word_ngrams(tokens, settings)
        character_ngrams = _extract_character_ngrams(tokens.vocabulary, settings).take(tokens.ids)
        character_ngram_posts = _get_post_indices(tokens)[pc.list_parent_indices(character_ngrams).to_numpy()]
        post_indices = np.concatenate([word_ngram_posts, character_ngram_posts])
        terms = pa.concat_arrays([word_ngrams, character_ngrams.flatten()])
        terms = terms.take(np.argsort(post_indices, kind="stable"))
        return build_list_array(terms, np.bincount(post_indices, minlength=len(posts)))

    def set_term_counts(self, user_counts: Sequence[int], total_users: int) -> None:
        """Set each term's inverse document frequency, with users as the documents."""
        self.idf.copy_(compute_idf(user_counts, total_users))

    def extract_features(self, examples: pa.Array) -> sparse.csr_array:
        """Compute the TF-IDF features. Word and character n-grams are L2-normalized separately."""
        if self.task.per_user:
            posts, example_indices = examples.flatten(), pc.list_parent_indices(examples).to_numpy()
        else:
            posts, example_indices = examples, np.arange(len(examples))
        tokens = tokenize(pc.utf8_lower(posts))
        word_ngrams, post_indices = _extract_word_ngrams(tokens, self.settings)
        word_ngram_counts = self._count_terms(word_ngrams, example_indices[post_indices], len(examples))

        # Character n-grams are extracted once per distinct word: [examples, words] @ [words, terms].
        word_count = len(tokens.vocabulary)
        character_ngrams = _extract_character_ngrams(tokens.vocabulary, self.settings)
        word_indices = pc.list_parent_indices(character_ngrams).to_numpy()
        terms_per_word = self._count_terms(character_ngrams.flatten(), word_indices, word_count)
        words_per_example = _build_count_matrix(
            example_indices[_get_post_indices(tokens)], tokens.ids, (len(examples), word_count)
        )
        return self._apply_tfidf(word_ngram_counts) + self._apply_tfidf(words_per_example @ terms_per_word)

    def prepare(self, examples: pa.Array) -> list:
        """Return the examples as Python objects."""
        return examples.to_pylist()

    def forward(self, items: Sequence) -> Tensor:
        """Compute the outputs of prepared examples from dense features."""
        examples = pa.array(items, pa.list_(pa.string()) if self.task.per_user else pa.string())
        return self.head(torch.from_numpy(self.extract_features(examples).toarray()).to(self.device))

    def fast_path(self, dtype: torch.dtype) -> FastPath:
        """Build a scorer on sparse features. It runs in fp32 on the CPU for any `dtype`."""
        weight = self.head.weight.detach().T.contiguous().cpu().numpy()
        bias = self.head.bias.detach().cpu().numpy()

        def score_examples(examples: pa.Array) -> Outputs:
            outputs = [
                self.extract_features(examples.slice(start, _EXAMPLES_PER_BATCH)) @ weight
                for start in range(0, len(examples), _EXAMPLES_PER_BATCH)
            ]
            return Outputs(np.concatenate(outputs) + bias)

        return score_examples

    def _count_terms(self, terms: pa.Array, rows: np.ndarray, row_count: int) -> sparse.csr_array:
        """Count each of `terms` in its row of a [row_count, vocabulary] matrix. Ignore unknown terms."""
        encoded = terms.dictionary_encode()
        distinct_columns = np.array(
            [self._term_columns.get(term, -1) for term in encoded.dictionary.to_pylist()], np.int32
        )
        columns = distinct_columns[encoded.indices.to_numpy()]
        is_known = columns >= 0
        return _build_count_matrix(rows[is_known], columns[is_known], (row_count, len(self._term_columns)))

    def _apply_tfidf(self, counts: sparse.csr_array) -> sparse.csr_array:
        """Convert `counts`, in place, to sublinear TF-IDF with L2-normalized rows."""
        counts.data = (1 + np.log(counts.data)) * self.idf.cpu().numpy()[counts.indices]
        counts.data /= np.repeat(np.sqrt(counts.power(2).sum(axis=1)), np.diff(counts.indptr))
        return counts


def _build_count_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows.astype(np.int32), columns)), shape)


def _get_post_indices(tokens: Tokens) -> np.ndarray:
    return np.repeat(np.arange(len(tokens.lengths)), tokens.lengths)


def _extract_word_ngrams(tokens: Tokens, settings: NGramSettings) -> tuple[pa.Array, np.ndarray]:
    """Return the unigrams and bigrams of all posts, and the post index of each."""
    words, post_indices = tokens.vocabulary.take(tokens.ids), _get_post_indices(tokens)
    if not settings.word_pairs:
        return words, post_indices
    starts = np.flatnonzero(post_indices[:-1] == post_indices[1:])
    bigrams = pc.binary_join_element_wise(words.take(starts), words.take(starts + 1), " ")
    return pa.concat_arrays([words, bigrams]), np.concatenate([post_indices, post_indices[starts]])


def _extract_character_ngrams(words: pa.Array, settings: NGramSettings) -> pa.ListArray:
    sizes = range(2, settings.characters + 1)
    padded_words = (f" {word} " for word in words.to_pylist())
    ngrams = [
        [
            _CHARACTER_NGRAM_PREFIX + word[start : start + size]
            for size in sizes
            for start in range(len(word) - size + 1)
        ]
        for word in padded_words
    ]
    return pa.array(ngrams, pa.list_(pa.string()))
