"""Matching of lexicon terms: exact words, and stems that end in `*`."""

import unicodedata
from collections.abc import Mapping

from ray_persona.text.tokenization import split_words

MAX_TERM_LENGTH = 100


class TermTable[Value]:
    """Maps a word to the value of its exact term, or else of its longest stem."""

    def __init__(self, values: Mapping[str, Value], default: Value) -> None:
        self._values = values
        self._default = default
        self._stem_lengths = sorted({len(term) - 1 for term in values if term.endswith("*")}, reverse=True)

    def lookup(self, word: str) -> Value:
        """Return the value of the best match for `word`, or the default."""
        values = self._values
        if word in values:
            return values[word]
        for length in self._stem_lengths:
            if length <= len(word) and (stem := word[:length] + "*") in values:
                return values[stem]
        return self._default


def normalize_term(term: str) -> str:
    """Convert `term` to NFC, lower case and ASCII apostrophes."""
    return unicodedata.normalize("NFC", term).lower().replace("’", "'")


def can_match_token(term: str) -> bool:
    """Return whether `term` can match a single token. A phrase or a bare `*` cannot."""
    if term == "*" or len(term) > MAX_TERM_LENGTH:
        return False
    example = term[:-1] + "a" if term.endswith("*") else term
    # Tokens are lower-cased after they are split, so the term `:d` matches the token `:D`.
    return any(split_words([form]) == [[form]] for form in (example, example.upper()))
