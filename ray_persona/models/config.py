"""The schema of a model's `config.json`, and model source resolution. Does not import torch."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, overload

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, StringConstraints, ValidationError

from ray_persona.errors import InputError
from ray_persona.models.classifier_config import describe_classifier, is_transformers_config
from ray_persona.models.lexicon import Lexicon
from ray_persona.models.lexicon.dictionary import describe_dictionary, load_dictionary
from ray_persona.models.pretrained import CONFIG_FILE
from ray_persona.models.sources import STARTERS as STARTERS
from ray_persona.models.sources import STARTERS_DIRECTORY as STARTERS_DIRECTORY
from ray_persona.models.sources import ModelReference, to_snake_case
from ray_persona.storage.location import Location
from ray_persona.tasks import TASKS, Task, TaskName

FORMAT_VERSION = 1
MODEL_SOURCE_HELP = (
    "a starter, a model directory, ORG/REPOSITORY[@REVISION] on the Hugging Face Hub, "
    "a .dic or .dicx file, or `lexicon`"
)

# No path component starts with a dot, so an untrusted config cannot name a file outside its directory.
FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]
ModelSource = str | Path | Location | ModelReference  # a str is `[NAME=]SOURCE`
TextForm = Literal["masked", "placeholders"]  # the results of `mask_texts` and of `insert_placeholders`

# The field names below are the keys of `config.json` and feed the fingerprint: renaming one changes both.


class TraitEstimator(BaseModel):
    """The best linear estimator of a user's trait from the mean score of their posts."""

    truth_mean: float  # the mean label
    score_mean: float
    slope: float
    half_trust_posts: float  # the post count at which the reliability of a mean score is 0.5

    def estimate(self, means: np.ndarray, n_posts: np.ndarray) -> np.ndarray:
        """Shrink each user's mean score towards the mean label, by its reliability at `n_posts`."""
        reliability = n_posts / (n_posts + self.half_trust_posts)
        return self.truth_mean + self.slope * reliability * (means - self.score_mean)


class AffineTransform(BaseModel):
    """`scale * output + shift`, with one scale and one shift per target."""

    scale: list[float]
    shift: list[float]


class Calibration(AffineTransform):
    """The transform from network outputs to the inputs of the task's link function."""

    thresholds: list[float] | None = None
    estimates: list[TraitEstimator] | None = None
    by_posts: dict[int, AffineTransform] | None = None  # per-user models: keyed by ascending sample size

    def apply(self, outputs: np.ndarray, n_posts: np.ndarray | None = None) -> np.ndarray:
        """Calibrate `outputs` [examples, targets], interpolating `by_posts` in the logarithm of `n_posts`."""
        coefficients = np.array([self.scale, self.shift], np.float32)
        if self.by_posts and n_posts is not None:
            knots = np.array([[knot.scale, knot.shift] for knot in self.by_posts.values()], np.float32)
            log_counts, log_knot_counts = np.log(np.maximum(n_posts, 1)), np.log(list(self.by_posts))
            weights = [np.interp(log_counts, log_knot_counts, one_hot) for one_hot in np.eye(len(knots))]
            # [knots, examples] x [knots, scale and shift, targets] -> [scale and shift, examples, targets]
            coefficients = np.einsum("lu,lpt->put", np.array(weights, np.float32), knots)
        return outputs * coefficients[0] + coefficients[1]


class TextSummary(BaseModel):
    """Statistics of the training text, for measuring another corpus's distance from it."""

    posts: int
    users: int
    mean_words: float
    word_shares: dict[str, float]  # relative frequencies of the most common lowercased words of several users


class ModelConfig(BaseModel):
    """The contents of `config.json`."""

    format_version: int = FORMAT_VERSION
    name: str
    architecture: str
    task: TaskName
    targets: list[str]
    settings: dict[str, Any]
    calibration: Calibration
    label_means: list[float]  # of the training data; the trivial baselines predict from these
    label_deviations: list[float]
    languages: list[str] = []  # empty means any language
    training_text: TextSummary | None = None
    files: dict[FileName, str] = {}  # the SHA-256 digest of each file that scoring reads
    _stored_fingerprint: str | None = None  # set by `replace_languages`

    @property
    def fingerprint(self) -> str:
        """A hash of the stored fields only, so that a field added by a later release does not change it."""
        if self._stored_fingerprint:
            return self._stored_fingerprint
        serialized = json.dumps(self.model_dump(exclude_unset=True), sort_keys=True)
        return hashlib.sha256(serialized.encode()).hexdigest()[:16]

    def replace_languages(self, languages: Sequence[str]) -> Self:
        """Return a copy that reads `languages` (any, if empty) and keeps the stored model's fingerprint."""
        config = self.model_copy(update={"languages": list(languages)})
        config._stored_fingerprint = self.fingerprint
        return config

    @property
    def is_external(self) -> bool:
        """Whether this is a `transformers` classifier or a dictionary, which `train` did not write."""
        return self.architecture in ("transformers", "dictionary")

    @property
    def text_form(self) -> TextForm:
        """The form of the text that the model reads."""
        return "placeholders" if self.is_external else "masked"

    @property
    def per_user(self) -> bool:
        """Whether the model scores users instead of single posts."""
        return TASKS[self.task].per_user

    @property
    def score_columns(self) -> list[str]:
        """The name of each target's score column."""
        return [f"{self.name}_{target}" for target in self.targets]

    @property
    def output_schema(self) -> pa.Schema:
        """The schema of the table that this model's predictor returns."""
        label_columns = self.make_task().build_label_columns(np.zeros((0, len(self.targets)), bool))
        return pa.schema(
            [(column, pa.float32()) for column in self.score_columns]
            + [(f"{self.name}_{name}", values.type) for name, values in label_columns.items()]
        )

    def make_task(self) -> Task:
        """Create the task for this model's targets."""
        return TASKS[self.task](self.targets)


def is_starter(source: ModelSource) -> bool:
    """Return whether `source` is a starter's name. `"./big5"` and `Path("big5")` are directories."""
    return ModelReference.parse(source).kind == "starter"


@overload
def resolve_model_source(source: str | Path) -> str: ...
@overload
def resolve_model_source(source: ModelSource) -> str | Location: ...
def resolve_model_source(source: ModelSource) -> str | Location:
    """Return a form of `source` that is valid on workers, which have another working directory.

    A local path becomes absolute, and a Hub revision becomes its commit hash. A URI keeps its credentials and
    options: use `format_model_source` for anything that is displayed or stored.
    """
    return source if isinstance(source, Location) else str(ModelReference.parse(source).pin_revision())


def format_model_source(source: ModelSource) -> str:
    """Format `source` as `[NAME=]SOURCE`, with an absolute path, or a URI without credentials and options."""
    reference = ModelReference.parse(source)
    return str(replace(reference, address=reference.locate()) if reference.kind == "path" else reference)


def get_model_revision(source: ModelSource) -> str | None:
    """Return the commit hash of a model on the Hub, or None for any other source."""
    return ModelReference.parse(source).pin_revision().revision


def locate_model(source: ModelSource) -> Location:
    """Return the directory of the model that `source` names, or the file of a dictionary."""
    return ModelReference.parse(source).locate()


def list_shared_locations(sources: Iterable[ModelSource | None]) -> list[Location]:
    """List the locations that every node must see. Each node has its own copy of a bundled or Hub model."""
    references = (ModelReference.parse(source) for source in sources if source)
    return [reference.locate() for reference in references if reference.kind == "path"]


def read_lexicon(source: ModelSource) -> Lexicon:
    """Read the dictionary that `source` names."""
    reference = ModelReference.parse(source)
    return load_dictionary(None if reference.kind == "lexicon" else reference.locate())


def read_config(source: ModelSource) -> ModelConfig:
    """Read the config of any source. Raise InputError if the model is missing, invalid or unsuitable."""
    reference = ModelReference.parse(source)
    if reference.is_dictionary:
        fields = describe_dictionary(read_lexicon(reference))
        config = _build_external_config(
            reference, fields | {"targets": [*map(to_snake_case, fields["targets"])]}
        )
    else:
        config = _read_directory_config(reference)
    return config.model_copy(update={"name": reference.name}) if reference.name else config


def _build_external_config(reference: ModelReference, fields: dict[str, Any]) -> ModelConfig:
    target_count = len(fields["targets"])
    calibration = Calibration(scale=[1] * target_count, shift=[0] * target_count)
    return ModelConfig(
        name=reference.default_name, calibration=calibration, label_means=[], label_deviations=[], **fields
    )


def _read_directory_config(reference: ModelReference) -> ModelConfig:
    file = reference.locate() / CONFIG_FILE
    if not file.exists():
        raise InputError(
            f"{file.parent} is not a model: it has no config.json. Specify a starter "
            f"({', '.join(STARTERS)}), a directory that `train` or `transformers` wrote, "
            "a .dic or .dicx file, `lexicon`, or ORG/REPOSITORY@main on the Hugging Face Hub."
        )
    try:
        values = json.loads(file.read_bytes())
        if is_transformers_config(values):
            fields = describe_classifier(values, file.parent, format_model_source(reference))
            return _build_external_config(reference, fields)
        if (version := values["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{file} has format {version}, but this release reads up to format {FORMAT_VERSION}. "
                "Upgrade ray-persona."
            )
        return ModelConfig.model_validate(values)
    except json.JSONDecodeError, UnicodeError:
        cause = "not valid JSON"
    except KeyError, TypeError:
        cause = "expected an object with an integer 'format_version'"
    except ValidationError as error:
        details = error.errors()[0]
        cause = f"field {'.'.join(map(str, details['loc']))!r}: {details['msg']}"
    raise InputError(f"Invalid model config {file}: {cause}. Copy the model directory again.")
