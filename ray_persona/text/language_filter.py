"""The per-post language filter of batch scoring, HTTP, Python calls and evaluation."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.arrays import get_column
from ray_persona.text.languages import (
    Languages,
    detect_probabilities,
    is_script_allowed,
    list_detectable_languages,
)
from ray_persona.text.normalization import count_words
from ray_persona.text.regex import match_pattern, replace_patterns

type LanguageMasks = dict[Languages, np.ndarray]  # a mask over posts for each list of languages

_PREFIX_LENGTH, _MAX_LENGTH = 64, 400  # characters
_MIN_PREFIX_PROBABILITY = 0.7
_MIN_LISTED_PROBABILITY = 0.2
_MIN_WORDS = 3
_MIN_TWO_WORD_PROBABILITY = 0.7

# Two English stop words, at least one of which is rare in other languages.
_DISTINCTIVE_WORDS = (
    "the|and|you|that|with|this|have|what|your|about|just|they|from|would|when|it's|don't|i'm|are|not|but|"
    "there|how|who|been|were|because|their|people|know|she|his"
)
_STOP_WORDS = _DISTINCTIVE_WORDS + "|is|to|of|my|for|it|at|be|we"
_ENGLISH = (
    rf"(?i)(?:^| )(?:(?:{_DISTINCTIVE_WORDS})(?: .*)? (?:{_STOP_WORDS})"
    rf"|(?:{_STOP_WORDS})(?: .*)? (?:{_DISTINCTIVE_WORDS}))(?:[ .,!?]|$)"
)
# Hashtags, digits, punctuation and emoji mislead the detector. U+FE0F, which ends many emoji, is in \pM.
_NON_WORDS = r"(?:#[\pL\pM\pN_]+|\b(?:https?|RT)\b|[^\pL\pM']|\x{FE0F})+"
_CAPITALIZED_WORD = r" \p{Lu}\p{Ll}[\pL\pM']*"  # not the first word


def find_readable_posts(
    masked: pa.Array, scripts: np.ndarray, language_lists: Collection[Languages]
) -> LanguageMasks:
    """Find, for each list of languages, the posts that a model with those languages reads.

    `scripts` is `detect_scripts(masked)`. The lists share the detector calls, but a post's result depends
    only on its text and on that one list.
    """
    readable = {languages: is_script_allowed(scripts, languages) for languages in language_lists}
    # The detector misclassifies languages that it does not know, so for those only the script is checked.
    undecided = {
        languages: allowed.copy()
        for languages, allowed in readable.items()
        if languages and list_detectable_languages().issuperset(languages)
    }
    # In order of cost. Each step accepts posts by clearing them in `undecided`; the rest are excluded.
    for accept_posts in (_accept_by_stop_words, _accept_by_prefix, _accept_by_words):
        if len(rows := _find_marked_rows(undecided)):
            accept_posts(masked.take(rows), rows, undecided)
    return readable | {languages: readable[languages] & ~mask for languages, mask in undecided.items()}


def _find_marked_rows(masks: LanguageMasks) -> np.ndarray:
    return np.flatnonzero(np.any(list(masks.values()), axis=0))


def _accept_by_stop_words(texts: pa.Array, rows: np.ndarray, undecided: LanguageMasks) -> None:
    """Accept most English posts with one regular expression, which costs far less than the detector."""
    if masks := [mask for languages, mask in undecided.items() if "en" in languages]:
        english_rows = rows[match_pattern(texts, _ENGLISH)]
        for mask in masks:
            mask[english_rows] = False


def _accept_by_prefix(texts: pa.Array, rows: np.ndarray, undecided: LanguageMasks) -> None:
    """Accept the posts whose prefix is clearly in a listed language. Detection time grows with length."""
    prefixes = pc.utf8_lower(pc.utf8_slice_codeunits(texts, 0, _PREFIX_LENGTH))
    results = detect_probabilities(prefixes, _MIN_PREFIX_PROBABILITY)
    for languages, mask in undecided.items():
        mask[rows] &= np.array([result.keys().isdisjoint(languages) for result in results], bool)


def _accept_by_words(texts: pa.Array, rows: np.ndarray, undecided: LanguageMasks) -> None:
    """Accept a post unless its words are foreign in lower case, as written, and without names.

    Each form alone excludes too many English posts, especially those with Spanish place names.
    """
    words = replace_patterns(pc.utf8_slice_codeunits(texts, 0, _MAX_LENGTH), ("’", "'"), (_NON_WORDS, " "))
    words = pc.utf8_trim(words, " ")
    without_names = replace_patterns(words, (_CAPITALIZED_WORD, ""))
    for variant in (pc.utf8_lower(words), words, pc.utf8_lower(without_names)):
        indices = _find_marked_rows({languages: mask[rows] for languages, mask in undecided.items()})
        selected = variant.take(indices)
        results = detect_probabilities(selected, min_probability=0.01)
        word_counts = count_words(selected).to_numpy()
        for languages, mask in undecided.items():
            mask[rows[indices]] &= _mark_foreign(results, word_counts, languages)


def _mark_foreign(
    results: list[dict[str, float]], word_counts: np.ndarray, languages: Languages
) -> np.ndarray:
    """Mark the texts in which `languages` are improbable in total and one other language is more probable."""
    listed_probabilities = np.array([sum(result.get(code, 0) for code in languages) for result in results])
    max_probabilities = np.array([max(result.values(), default=0) for result in results])
    has_evidence = (word_counts >= _MIN_WORDS) | (
        (word_counts == 2) & (max_probabilities > _MIN_TWO_WORD_PROBABILITY)
    )
    return (
        has_evidence
        & (listed_probabilities < _MIN_LISTED_PROBABILITY)
        & (listed_probabilities < max_probabilities)
    )


def mark_readable(posts: pa.Table, language_lists: Iterable[Languages]) -> pa.Table:
    """Add the language filter's result for each list of languages as a column, unless it is present."""
    missing = {
        languages
        for languages in language_lists
        if format_readable_column(languages) not in posts.column_names
    }
    if not missing:
        return posts
    masks = find_readable_posts(get_column(posts, "_masked"), posts["_script"].to_numpy(), sorted(missing))
    for languages, readable in masks.items():
        posts = posts.append_column(format_readable_column(languages), pa.array(readable))
    return posts


def get_readable_mask(posts: pa.Table, languages: Sequence[str]) -> np.ndarray:
    """Return the mask that `mark_readable` added for `languages`."""
    return posts[format_readable_column(languages)].to_numpy()


def format_readable_column(languages: Sequence[str]) -> str:
    """Return the name of the column that `mark_readable` adds for `languages`."""
    return f"_readable {','.join(languages)}"
