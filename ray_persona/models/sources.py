"""The syntax of `--model [NAME=]SOURCE`, and the location of a source's files. Does not import torch."""

import json
import os
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal, Self

from ray_persona.errors import InputError
from ray_persona.models.classifier_config import is_transformers_config, require_classifier
from ray_persona.models.hub import download_snapshot, import_hub_constants
from ray_persona.models.pretrained import CARD_FILE, CONFIG_FILE, download_pretrained
from ray_persona.storage.location import Location

STARTERS = ("big5", "mbti", "emotion")
STARTERS_DIRECTORY = Path(__file__).parent.parent / "starters"
BUNDLED_LEXICON = "lexicon"

_BUNDLED_LEXICON_FILE = Path(__file__).parent / "lexicon" / "words.txt"
_DICTIONARY_SUFFIXES = (".dic", ".dicx")
_NAMED_SOURCE = re.compile(r"(\w[\w-]*)=(.+)", re.DOTALL)
_HUB_SOURCE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?", re.ASCII)
_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class ModelReference:
    """A parsed source. `address` is a bundled model's name, a Hub repository, or a path or URI."""

    kind: Literal["starter", "lexicon", "hub", "path"]
    address: str | Location
    name: str | None = None  # replaces the model's own name
    revision: str | None = None  # of a Hub repository

    @classmethod
    def parse(cls, source: str | os.PathLike[str] | Location | ModelReference) -> ModelReference:
        """Parse `source`. Only a str can have a name, or be anything but a path."""
        if isinstance(source, ModelReference):
            return source
        if not isinstance(source, str):
            return cls("path", source if isinstance(source, Location) else os.path.abspath(source))
        name, address = split_model_name(source)
        if address in STARTERS:
            return cls("starter", address, name)
        if address == BUNDLED_LEXICON and not os.path.exists(os.path.join(address, CONFIG_FILE)):
            return cls("lexicon", address, name)
        if (match := _HUB_SOURCE.fullmatch(address)) and not _is_local_path(address, match[2]):
            return cls("hub", match[1], name, match[2] or "main")
        return cls("path", address if "://" in address else str(Location.from_path(address)), name)

    def __str__(self) -> str:
        """Format as `[NAME=]SOURCE`, with any credentials of a URI."""
        source = f"{self.address}@{self.revision}" if self.revision else str(self.address)
        return f"{self.name}={source}" if self.name else source

    @property
    def default_name(self) -> str:
        """The name of a model that stores none: that of its repository, directory or file, in snake case."""
        path = str(self.locate() if self.kind == "path" else self.address)
        return to_snake_case(Path(path).stem if self.is_dictionary else Path(path).name) or "model"

    @property
    def is_dictionary(self) -> bool:
        """Whether this is the bundled lexicon, or a `.dic` or `.dicx` file."""
        if self.kind != "path":
            return self.kind == "lexicon"
        location = self.locate()
        return location.name.lower().endswith(_DICTIONARY_SUFFIXES) and not location.is_directory()

    def pin_revision(self) -> Self:
        """Return a copy whose Hub revision is a commit hash. Only a branch or a tag needs a request."""
        if self.revision is None or _COMMIT_HASH.fullmatch(self.revision):
            return self
        return replace(self, revision=_download_config(str(self.address), self.revision).name)

    def locate(self) -> Location:
        """Return the model's directory or the dictionary's file. Download a Hub model that is not cached."""
        match self.kind:
            case "starter":
                return Location.from_path(STARTERS_DIRECTORY / str(self.address))
            case "lexicon":
                return Location.from_path(_BUNDLED_LEXICON_FILE)
            case "hub":
                commit, cache_directory = self.pin_revision().revision, import_hub_constants().HF_HUB_CACHE
                return Location.from_path(_download_model(self.address, commit, cache_directory))
        return Location.from_path(self.address)


def split_model_name(source: str) -> tuple[str | None, str]:
    """Split `[NAME=]SOURCE` into NAME or None, and SOURCE. A path in an existing `lr=0.1` has no name."""
    match = _NAMED_SOURCE.fullmatch(source)
    is_path = os.path.exists(source.partition("/")[0])
    return (match[1], match[2]) if match and not is_path else (None, source)


def to_snake_case(text: str) -> str:
    """Convert `text` to lower case, with one underscore in place of each run of other characters."""
    return re.sub(r"\W+", "_", text.lower()).strip("_")


def _is_local_path(address: str, revision: str | None) -> bool:
    """Return whether `ORG/REPOSITORY` means a path. A misspelt path must not load a stranger's model."""
    if os.path.exists(address):
        return True
    return revision is None and (
        os.path.isdir(os.path.dirname(address)) or address.lower().endswith(_DICTIONARY_SUFFIXES)
    )


def _download_config(repository: str, revision: str) -> Path:
    return download_snapshot(repository, revision, [CONFIG_FILE, CARD_FILE], "model", show_progress=False)


@cache
def _download_model(repository: str, commit: str, cache_directory: str) -> Path:
    """Download the files that scoring reads, once per process and `cache_directory`."""
    snapshot = _download_config(repository, commit)
    try:
        values = json.loads((snapshot / CONFIG_FILE).read_bytes())
    except OSError, ValueError:
        raise InputError(
            f"The Hugging Face repository {repository} has no valid {CONFIG_FILE}. "
            "Specify a sequence classifier, or a model that `train` wrote."
        ) from None
    if is_transformers_config(values):
        require_classifier(values, repository)  # before its weights are downloaded
        return download_pretrained(repository, commit, "model")
    if not (isinstance(values, dict) and isinstance(files := values.get("files"), dict)):
        return snapshot  # `read_config` reports what is invalid
    is_cached = all((snapshot / name).exists() for name in files)
    return download_snapshot(
        repository, commit, [*files, "metrics.json"], "model", show_progress=not is_cached
    )
