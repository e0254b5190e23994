"""Derives the fields of a `ModelConfig` from a dictionary. Does not import torch."""

import hashlib
import logging
from functools import lru_cache
from typing import Any

from ray_persona.models.lexicon.lexicon import Lexicon
from ray_persona.storage.location import Location

# A percentage is over the whole post, so it is never split.
_SETTINGS = {"window": 2**31 - 1, "max_pieces": 1}

_log = logging.getLogger(__name__)


def load_dictionary(file: Location | None) -> Lexicon:
    """Load every category of a `.dic` or `.dicx` file, or of the bundled lexicon if `file` is None."""
    info = file and file.get_info()
    return _load_cached_dictionary(file, info and (info.size, info.mtime_ns))


def describe_dictionary(lexicon: Lexicon) -> dict[str, Any]:
    """Return the config fields of a model that counts the categories of `lexicon`."""
    return {
        "architecture": "dictionary",
        "task": "traits",
        "targets": list(lexicon.categories),
        "settings": _SETTINGS,
        "languages": [] if lexicon.licensed else ["en"],
        "files": {Lexicon.FILE_NAME: hashlib.sha256(lexicon.model_dump_json().encode()).hexdigest()},
    }


@lru_cache(16)
def _load_cached_dictionary(file: Location | None, size_and_mtime: tuple[int, int] | None) -> Lexicon:
    lexicon = Lexicon.load(file, all_categories=True)
    if lexicon.skipped:
        _log.warning(
            f"The dictionary {file} has entries that are not counted, because they are conditional or "
            f"not a single word: {lexicon.skipped:,} of {lexicon.skipped + len(lexicon.terms):,}."
        )
    return lexicon
