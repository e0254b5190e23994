"""The files of a directory that `transformers` wrote. Does not import torch.

Only data is listed or downloaded, never a repository's Python files.
"""

import os
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ray_persona.models.hub import RepositoryRole, download_snapshot

CONFIG_FILE = "config.json"
CARD_FILE = "README.md"

# Each list is in order of preference.
_SAFETENSORS_PATTERNS = ["model.safetensors", "model-*.safetensors"]
_PICKLE_PATTERNS = ["pytorch_model.bin", "pytorch_model-*.bin"]
_WEIGHT_PATTERNS = [*_SAFETENSORS_PATTERNS, *_PICKLE_PATTERNS]
_VOCABULARY_PATTERNS = [
    *("tokenizer.json", "vocab.txt", "vocab.json", "merges.txt"),
    *("spm.model", "s*piece*.model", "tokenizer.model"),
]

_AUXILIARY_PATTERNS = [
    *(CONFIG_FILE, *_VOCABULARY_PATTERNS),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "bpe.codes"),
    *("model.safetensors.index.json", "pytorch_model.bin.index.json"),
]
_REQUIRED_FILES = {  # the usual name of each file, and the patterns that can replace it
    CONFIG_FILE: [CONFIG_FILE],
    "model.safetensors": _WEIGHT_PATTERNS,
    "tokenizer.json": _VOCABULARY_PATTERNS,
}
# `transformers` would download the code or the file that these keys of a config name.
_REMOTE_CODE_KEY_SUFFIXES = (
    "_implementation",
    "_implementation_internal",
    "auto_map",
    "transformers_weights",
)


def drop_remote_code_keys(config: Any) -> Any:
    """Return the parsed `config.json` without the keys, at any depth, that can name code on the Hub."""
    if not isinstance(config, dict):
        return config
    return {
        key: drop_remote_code_keys(value)
        for key, value in config.items()
        if not key.endswith(_REMOTE_CODE_KEY_SUFFIXES)
    }


def list_weight_files(directory: Path) -> list[Path]:
    """List the single weights file or else its shards, in safetensors if the directory has that format."""
    return [directory / name for name in _select_first_matches(os.listdir(directory), _WEIGHT_PATTERNS)]


def list_vocabulary_files(directory: Path) -> list[Path]:
    """List the tokenizer's main file."""
    return [directory / name for name in _select_first_matches(os.listdir(directory), _VOCABULARY_PATTERNS)]


def select_model_files(file_names: Collection[str]) -> list[str]:
    """Select, among the names of a directory's files, all that loading the model and its tokenizer reads."""
    auxiliary_names = [name for name in file_names if any(fnmatchcase(name, p) for p in _AUXILIARY_PATTERNS)]
    return sorted([*auxiliary_names, *_select_first_matches(file_names, _WEIGHT_PATTERNS)])


def find_missing_file(file_names: Collection[str]) -> str | None:
    """Return the usual name of a required file that `file_names` lacks, or None."""
    for name, patterns in _REQUIRED_FILES.items():
        if not _select_first_matches(file_names, patterns):
            return name
    return None


def download_pretrained(name: str, revision: str, role: RepositoryRole) -> Path:
    """Download the config, tokenizer and weights of `name`: pickled weights only if it has no others."""
    snapshot = download_snapshot(name, revision, _AUXILIARY_PATTERNS, role, show_progress=False)
    is_cached = snapshot.is_dir() and bool(list_weight_files(snapshot))
    for patterns in (_SAFETENSORS_PATTERNS, _PICKLE_PATTERNS):
        # The config matches in any case: the client logs a warning if no file does.
        download_snapshot(name, snapshot.name, [CONFIG_FILE, *patterns], role, show_progress=not is_cached)
        if not snapshot.is_dir() or _select_first_matches(os.listdir(snapshot), patterns):
            break
    return snapshot


def _select_first_matches(file_names: Collection[str], patterns: Sequence[str]) -> list[str]:
    """Select the names that match the first pattern that matches any."""
    matches = (sorted(name for name in file_names if fnmatchcase(name, pattern)) for pattern in patterns)
    return next(filter(None, matches), [])
