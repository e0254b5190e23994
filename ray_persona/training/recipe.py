"""The recipe: everything that determines the result of a training run. Each worker gets a copy."""

import json
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from ray_persona.corpus.labels.targets import MBTI_LETTERS
from ray_persona.datasets.cases import Cases, LabelScale
from ray_persona.errors import InputError
from ray_persona.models.architectures import get_network_class
from ray_persona.models.config import ModelSource, format_model_source, read_config
from ray_persona.models.network import Network
from ray_persona.models.serialization import VOCABULARY_FILE, WEIGHTS_FILE, fetch_model_directory
from ray_persona.models.settings import Settings
from ray_persona.tasks import Classes, Task, Traits, Types
from ray_persona.training.statistics import DatasetStatistics

# The common settings that a run inherits from `--init`. The others describe how that model was trained.
INHERITED_SETTINGS = {"window", "max_pieces", "posts_per_user"}
# These determine the vocabulary and the files that a run copies from `--init`, so they cannot change.
SETTINGS_FIXED_BY_INIT = {
    "encoder",
    "lexicon",
    "without_categories",
    "shuffle_categories",
    "pretrained_embeddings",
    "reads",
}


def resolve_settings(architecture: str, overrides: dict[str, Any], init: ModelSource | None) -> Settings:
    """Merge the defaults, the settings inherited from `init` and `overrides`, in increasing precedence."""
    inherited = {}
    if init:
        config = read_config(init)
        if config.architecture != architecture:
            raise InputError(
                f"--init {format_model_source(init)} is a {config.architecture} model and is incompatible "
                f"with the architecture {architecture}. Train {config.architecture}, or remove --init."
            )
        training_keys = Settings.model_fields.keys() - INHERITED_SETTINGS
        inherited = {key: value for key, value in config.settings.items() if key not in training_keys}
    settings = get_network_class(architecture).settings_class.parse(inherited | overrides)
    if not init:
        return settings
    fixed_keys = SETTINGS_FIXED_BY_INIT & inherited.keys()
    for key, value in settings.model_dump(mode="json", include=fixed_keys).items():
        if value != inherited[key]:
            raise InputError(
                f"The setting {key}={value!r} is incompatible with --init {format_model_source(init)}, "
                f"which has {key}={inherited[key]!r}. Remove one of them."
            )
    return settings


def check_settings(settings: Settings, task: Task) -> None:
    """Raise InputError if a setting does not apply to `task`."""
    if settings.standardise and not isinstance(task, Traits):
        raise InputError(
            f"The setting standardise applies only to the task traits, but the data's task is {task.name}. "
            "Remove the setting."
        )
    if isinstance(task, Classes) and (decode := getattr(settings, "decode", "threshold")) != "threshold":
        raise InputError(
            f"The setting decode={decode} generates a set of labels, but the data's task is classes. "
            "Remove the setting, or pass --task labels."
        )
    if settings.type_mix is None:
        return
    if not (isinstance(task, Types) and task.is_mbti):
        raise InputError(
            "The setting type_mix needs the task types with the four MBTI dimensions as targets, but the "
            f"data has {task.name} ({', '.join(task.targets)}). Remove the setting."
        )
    type_names = {"".join(letters) for letters in product(*MBTI_LETTERS.values())}
    if missing_names := type_names - settings.type_mix.keys():
        raise InputError(f"The setting type_mix needs all 16 types. Add {', '.join(sorted(missing_names))}.")


@dataclass
class Recipe:
    """The specification of a run. `prepare_training_data` fills in the last three fields."""

    name: str
    architecture: str
    task: Task
    settings: Settings
    init: ModelSource | None = None
    teachers: tuple[ModelSource, ...] = ()
    is_labelled_by_teachers: bool = False  # there is no labelled data, so the teachers' scores are the labels
    statistics: DatasetStatistics = field(default_factory=DatasetStatistics)
    digests: list[int] = field(default_factory=list)  # of each training shard, then of the dev posts
    data_counts: dict[str, int] = field(default_factory=dict)  # the model card's "Data" table

    @property
    def label_scale(self) -> LabelScale:
        """The mean and standard deviation of the training labels, on the scale of the model's scores."""
        means, deviations = self.statistics.compute_label_scale()
        if self.settings.standardise:
            return np.zeros_like(means), np.ones_like(means)
        return means, deviations

    def get_scaled_labels(self, cases: Cases) -> np.ndarray:
        """Return the labels of training cases on the scale of the model's scores."""
        if self.settings.standardise:
            return cases.standardize_labels(self.statistics.compute_label_scale)
        return cases.labels

    def to_network_scale(self, labels: np.ndarray) -> np.ndarray:
        """Convert traits to z-scores, so that one learning rate suits every scale. Others are unchanged."""
        if not isinstance(self.task, Traits):
            return labels
        means, deviations = self.label_scale
        return (labels - means) / np.where(deviations > 0, deviations, 1)

    def build_network(self) -> Network:
        """Build the network, with seeded random weights or the weights of `init`."""
        torch.manual_seed(self.settings.seed)
        network_class = get_network_class(self.architecture)
        if self.init:
            network = self._load_initial_network(network_class, self.init)
        else:
            terms = self.statistics.select_vocabulary(self.settings)
            network = network_class(self.settings, self.task, terms["term"].to_pylist(), None)
            network.set_term_counts(terms["writer_count"].to_pylist(), self.statistics.counts["people"])
        _, label_sums, _ = self.statistics.total_label_moments
        network.set_label_counts(torch.tensor(label_sums))
        return network

    def _load_initial_network(self, network_class: type[Network], init: ModelSource) -> Network:
        directory = fetch_model_directory(init)
        vocabulary = json.loads((directory / VOCABULARY_FILE).read_bytes())
        network = network_class(self.settings, self.task, vocabulary, directory)
        shapes = {name: weight.shape for name, weight in network.state_dict().items()}
        compatible_weights = {
            name: weight
            for name, weight in load_file(directory / WEIGHTS_FILE).items()
            if weight.shape == shapes.get(name)
        }
        # Another number of targets needs new output layers. Otherwise, a size setting has been changed.
        has_same_target_count = len(read_config(init).targets) == len(self.task.targets)
        if has_same_target_count and (mismatched_names := shapes.keys() - compatible_weights):
            raise InputError(
                f"--init {format_model_source(init)} has no tensor {min(mismatched_names)} of the shape that "
                "the settings require. Remove the settings that change the network's sizes, or remove --init."
            )
        network.load_state_dict(compatible_weights, strict=False)
        return network

    def compute_identity(self) -> dict[str, Any]:
        """Compute what must be equal for a run to resume a checkpoint. The keys are stored in `run.json`."""
        fingerprints = [read_config(model).fingerprint for model in (*self.teachers, self.init) if model]
        # `labels` and `classes` can have equal targets and data. Stored identities have no key for the task.
        targets = {"classes": self.task.targets} if isinstance(self.task, Classes) else self.task.targets
        return {
            "architecture": self.architecture,
            "targets": targets,
            **{f"setting {key}": value for key, value in self.settings.model_dump(mode="json").items()},
            "teachers or --init": fingerprints,
            "data": self.digests,
        }
