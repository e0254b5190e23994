"""Saving and loading model directories. Loading executes no code from the directory."""

import getpass
import hashlib
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from safetensors.torch import load_file, save
from torch import Tensor

from ray_persona.errors import InputError
from ray_persona.models.architectures import get_network_class
from ray_persona.models.config import ModelConfig, ModelSource, locate_model, read_config, read_lexicon
from ray_persona.models.network import Network
from ray_persona.models.pretrained import CONFIG_FILE as CONFIG_FILE
from ray_persona.models.settings import Settings
from ray_persona.storage.location import Location

WEIGHTS_FILE = "weights.safetensors"
VOCABULARY_FILE = "vocabulary.json"


@dataclass
class Model:
    """A network with its config: the in-memory form of a model directory."""

    config: ModelConfig
    network: Network

    @property
    def settings(self) -> Settings:
        """The stored settings, parsed by the architecture's settings class."""
        return self.network.settings_class.parse(self.config.settings)


def load_model(source: ModelSource) -> Model:
    """Load any source, with its network on the CPU in evaluation mode."""
    config = read_config(source)
    if config.is_external:
        return Model(config, _load_external_network(source, config).eval())
    directory = fetch_model_directory(source)
    network_class = get_network_class(config.architecture)
    vocabulary = json.loads((directory / VOCABULARY_FILE).read_bytes())
    settings = network_class.settings_class.parse(config.settings)
    network = network_class(settings, config.make_task(), vocabulary, directory)
    network.load_state_dict(load_file(directory / WEIGHTS_FILE))
    return Model(config, network.eval())


def _load_external_network(source: ModelSource, config: ModelConfig) -> Network:
    settings, task = Settings.parse(config.settings), config.make_task()
    if config.architecture == "dictionary":
        from ray_persona.models.lexicon.counter import CategoryCounter

        return CategoryCounter(settings, task, read_lexicon(source))
    from ray_persona.models.classifier.network import Classifier

    return Classifier(settings, task, [], fetch_model_directory(source))


def save_model(model: Model, destination: str | Path | Location) -> None:
    """Write the model directory, `config.json` last, and set `model.config.files` to the files' digests."""
    location = Location.from_path(destination)
    with tempfile.TemporaryDirectory() as temporary_directory:
        staging = Path(temporary_directory)
        (staging / WEIGHTS_FILE).write_bytes(save(get_stored_weights(model.network, model.settings)))
        vocabulary = json.dumps(model.network.vocabulary, ensure_ascii=False)
        (staging / VOCABULARY_FILE).write_bytes(vocabulary.encode())
        model.network.save_files(staging)
        files = {file.relative_to(staging).as_posix(): file for file in staging.rglob("*") if file.is_file()}
        model.config.files = {name: _compute_digest(files[name]) for name in sorted(files)}
        for name, file in files.items():
            (location / name).write_bytes(file.read_bytes())
    (location / CONFIG_FILE).write_bytes(model.config.model_dump_json(indent=1).encode())


def get_stored_weights(network: Network, settings: Settings) -> dict[str, Tensor]:
    """Return a CPU copy of the state dict, in the precision in which `save_model` stores it."""
    return {
        name: (weight.half() if settings.half_weights and weight.is_floating_point() else weight.clone())
        .cpu()
        .contiguous()
        for name, weight in network.state_dict().items()
    }


def fetch_model_directory(source: ModelSource) -> Path:
    """Return a local directory with the model's files, after verifying their digests.

    A model in object storage is downloaded once per machine.
    """
    config, location = read_config(source), locate_model(source)
    if config.is_external and location.is_local:
        return Path(location.path)  # its digests were computed from these files
    directory = Path(location.path) if location.is_local else _download_to_cache(location, config)
    for name, digest in config.files.items():
        file = directory / name
        if not file.is_file() or _compute_digest(file) != digest:
            if not location.is_local:
                file.unlink(missing_ok=True)  # so that the next call downloads it again
            raise InputError(
                f"{location / name} is missing or was changed. Copy the whole model directory again."
            )
    return directory


def _download_to_cache(location: Location, config: ModelConfig) -> Path:
    cache_root = Path(tempfile.gettempdir()) / f"ray-persona-models-{getpass.getuser()}"
    cache_root.mkdir(mode=0o700, exist_ok=True)
    directory = cache_root / config.fingerprint
    with FileLock(f"{directory}.lock"):
        for name in config.files:
            if not (directory / name).exists() and (location / name).exists():
                Location.from_path(directory / name).write_bytes((location / name).read_bytes())
    return directory


def _compute_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
