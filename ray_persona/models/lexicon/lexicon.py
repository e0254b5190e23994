"""The `Lexicon` class, and the reader of the bundled `words.txt`, whose header explains its syntax."""

import os
from functools import cached_property
from importlib.resources import files
from typing import ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError, model_validator

from ray_persona.errors import InputError
from ray_persona.models.lexicon.liwc import read_dictionary
from ray_persona.models.lexicon.terms import TermTable
from ray_persona.storage.location import Location

_PathOrLocation = str | os.PathLike[str] | Location


class Lexicon(BaseModel):
    """A mapping from words and stems to categories. Its fields are stored in `lexicon.json`."""

    model_config = ConfigDict(frozen=True)

    FILE_NAME: ClassVar[str] = "lexicon.json"

    format_version: Literal[1] = 1
    categories: tuple[str, ...]
    licensed: bool = False  # a user's own dictionary, whose licence may forbid redistribution
    skipped: NonNegativeInt = 0  # the count of entries that cannot match a single word
    terms: dict[str, tuple[NonNegativeInt, ...]]  # from a word or `stem*` to indices into `categories`

    @classmethod
    def load(cls, path: _PathOrLocation | None = None, *, all_categories: bool = False) -> Self:
        """Load a `.dic` or `.dicx` file, or the bundled lexicon if `path` is None.

        Without `all_categories`, a file that names any of TrigNet's categories is restricted to those.
        """
        categories, terms, skipped = (
            (*_read_bundled_lexicon(), 0)
            if path is None
            else read_dictionary(Location.from_path(path), all_categories=all_categories)
        )
        return cls(
            categories=tuple(categories),
            licensed=path is not None,
            skipped=skipped,
            terms=dict(sorted(terms.items())),
        )

    @classmethod
    def from_directory(cls, directory: _PathOrLocation) -> Self:
        """Load the lexicon that `save` wrote to a model directory."""
        file = Location.from_path(directory) / cls.FILE_NAME
        try:
            return cls.model_validate_json(file.read_bytes())
        except FileNotFoundError, NotADirectoryError, ValidationError:
            raise InputError(
                f"The lexicon {file} is missing, invalid or from a newer release. "
                "Copy the model directory again, or upgrade ray-persona."
            ) from None

    def save(self, directory: _PathOrLocation) -> None:
        """Write `lexicon.json` to `directory`."""
        (Location.from_path(directory) / self.FILE_NAME).write_bytes(self.model_dump_json().encode())

    def lookup(self, word: str) -> tuple[int, ...]:
        """Return the indices into `categories` of a lower-case `word`, or () if no term matches."""
        return self._table.lookup(word.replace("’", "'"))

    @cached_property
    def _table(self) -> TermTable[tuple[int, ...]]:
        return TermTable(self.terms, ())

    @model_validator(mode="after")
    def _check_indices(self) -> Self:
        max_index = max((index for indices in self.terms.values() for index in indices), default=-1)
        if max_index >= len(self.categories):
            raise ValueError(f"terms: category index {max_index} must be below {len(self.categories)}")
        return self


def read_bundled_word_lists() -> dict[str, list[str]]:
    """Read each category's terms from `words.txt`, with their `!` and `*` markers."""
    word_lists: dict[str, list[str]] = {}
    for line in files(__package__).joinpath("words.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            terms = word_lists.setdefault(line.strip("[]"), [])
        elif line and not line.startswith("#"):
            terms += line.split()
    return word_lists


def _read_bundled_lexicon() -> tuple[list[str], dict[str, tuple[int, ...]]]:
    """Return the categories, and for each term the indices of those that list it or one of its stems."""
    word_lists = read_bundled_word_lists()
    memberships = [
        {term.removeprefix("!"): term[0] != "!" for term in terms} for terms in word_lists.values()
    ]
    tables = [TermTable(membership, False) for membership in memberships]
    return list(word_lists), {
        term: tuple(index for index, table in enumerate(tables) if table.lookup(term))
        for term in set().union(*memberships)
    }
