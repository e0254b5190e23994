"""Resolution, download and fingerprinting of a pretrained encoder's files, without importing torch."""

import hashlib
import os
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from ray_persona.errors import InputError
from ray_persona.models.config import ModelSource, locate_model, read_config
from ray_persona.models.hub import MissingRevisionError, import_hub_constants
from ray_persona.models.pretrained import (
    CONFIG_FILE,
    download_pretrained,
    find_missing_file,
    list_vocabulary_files,
    list_weight_files,
)
from ray_persona.storage.location import Location

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ENCODER_RECORD_FILE = "encoder.json"


class EncoderRecord(BaseModel):
    """The identity of a frozen encoder, as a model directory stores it in `encoder.json`."""

    format_version: Literal[1] = 1
    name: str  # a Hugging Face Hub name, or a directory's absolute path
    revision: str | None  # the Hub commit, or None for a directory
    fingerprint: str

    @classmethod
    def from_directory(cls, name: str, directory: Path) -> Self:
        """Create the record of the encoder `name`, whose files are in `directory`."""
        if _is_local_path(name):
            return cls(name=str(directory), revision=None, fingerprint=compute_fingerprint(directory))
        return cls(
            name=name.partition("@")[0], revision=directory.name, fingerprint=compute_fingerprint(directory)
        )

    def locate(self) -> Path:
        """Return the directory of exactly this encoder. Download `revision` only if the cache lacks it."""
        if self.revision is None:
            directory = locate_encoder(self.name)
        else:
            for snapshot in _list_cached_snapshots(self.name, self.revision):
                if compute_fingerprint(snapshot) == self.fingerprint:
                    return snapshot
            try:
                directory = _download_snapshot(self.name, self.revision)
            except MissingRevisionError:  # after a history rewrite, `main` may still have identical files
                directory = _download_snapshot(self.name, "main")
        if (actual_fingerprint := compute_fingerprint(directory)) == self.fingerprint:
            return directory
        remedy = (
            "Delete that directory to download it again" if self.revision else "Restore the original files"
        )
        raise InputError(
            f"The encoder in {directory} is not the one that this model was trained on: its fingerprint is "
            f"{actual_fingerprint[:12]}, expected {self.fingerprint[:12]}. {remedy}, or retrain the model."
        )


def fetch_encoder(model: ModelSource) -> None:
    """Download and verify a model's frozen encoder, if it has one, so that the workers find it cached."""
    file = locate_model(model) / ENCODER_RECORD_FILE
    if file.exists() and not read_config(model).is_external:  # some tokenizers have a file of that name
        _read_record(file).locate()


def resolve_encoder(name: str, model_directory: Path | None) -> tuple[EncoderRecord, Path]:
    """Return the record and directory of the encoder of `model_directory`, or of `name` for a new model."""
    if model_directory is None:
        directory = locate_encoder(name)
        return EncoderRecord.from_directory(name, directory), directory
    record = _read_record(Location.from_path(model_directory) / ENCODER_RECORD_FILE)
    return record, record.locate()


def locate_encoder(name: str) -> Path:
    """Return the directory of the encoder `name`, a path or `ORG/REPOSITORY[@REVISION]`.

    Download it only if it is not cached. Without a revision, any cached one is used.
    """
    if not _is_local_path(name):
        repository, _, revision = name.partition("@")
        for snapshot in _list_cached_snapshots(repository, revision or "main"):
            if revision in ("", snapshot.name):
                return snapshot
        return _download_snapshot(repository, revision or "main")
    directory = Path(name).expanduser().resolve()
    if not directory.is_dir():
        raise InputError(
            f"There is no encoder directory {directory} on this machine. Copy the encoder there."
        )
    _require_encoder_files(directory, name)
    return directory


def compute_fingerprint(directory: Path) -> str:
    """Hash an encoder's config, tokenizer and weights."""
    digest = hashlib.sha256()
    for path in [directory / CONFIG_FILE, *list_vocabulary_files(directory), *list_weight_files(directory)]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _read_record(file: Location) -> EncoderRecord:
    try:
        return EncoderRecord.model_validate_json(file.read_bytes())
    except ValidationError:
        raise InputError(
            f"The encoder record {file} is invalid or from a newer release. "
            "Copy the model directory again, or upgrade ray-persona."
        ) from None


def _is_local_path(name: str) -> bool:
    return name.startswith((".", "~")) or os.path.isabs(name) or os.path.isdir(name)


def _require_encoder_files(directory: Path, name: str) -> None:
    if missing_file := find_missing_file(os.listdir(directory)):
        raise InputError(
            f"The encoder {name} has no {missing_file}. Set `encoder` to a Hugging Face model, "
            "or to a directory where `save_pretrained` wrote one and its tokenizer."
        )


def _list_cached_snapshots(name: str, preferred_revision: str) -> list[Path]:
    """List the complete snapshots of `name`: that of `preferred_revision` first, then the newest first.

    A download by commit hash writes no `main` reference, so a lookup of `main` alone would miss it.
    """
    constants = import_hub_constants()
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.file_download import repo_folder_name

    try:
        config = try_to_load_from_cache(name, "config.json", revision=preferred_revision)
    except ValueError:
        raise InputError(
            f"encoder={name!r} is neither a directory nor a valid Hugging Face name. Correct the setting."
        ) from None
    preferred_commit = Path(config).parent.name if isinstance(config, str) else None
    repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    snapshots = [path for path in repository.glob("snapshots/*/") if not find_missing_file(os.listdir(path))]
    return sorted(snapshots, key=lambda path: (path.name != preferred_commit, -path.stat().st_mtime_ns))


def _download_snapshot(name: str, revision: str) -> Path:
    snapshot = download_pretrained(name, revision, "encoder")
    _require_encoder_files(snapshot, name)
    return snapshot
