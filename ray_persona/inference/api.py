"""`load`: scoring in the calling process, without Ray. torch is imported when the first model is loaded."""

from collections import Counter
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ray_persona.errors import InputError
from ray_persona.inference.batch import ModelResults
from ray_persona.inference.occlusion import compute_contributions
from ray_persona.inference.texts import TextBatch, UserTimeline
from ray_persona.models.config import ModelConfig, ModelSource, read_config, resolve_model_source
from ray_persona.options.base import as_tuple, check_keywords
from ray_persona.profiles.run import read_norms
from ray_persona.profiles.users import build_user_schema
from ray_persona.storage.location import Location
from ray_persona.text.languages import LanguagesArgument, parse_languages

if TYPE_CHECKING:
    from ray_persona.inference.predictor import Predictor

_POST_COLUMNS = ("post_id", "created_at", "text_hash", "input_row")  # those of `posts/` that `users/` lacks


class Scorer:
    """One or more models that score texts in memory. `load` returns one."""

    def __init__(
        self,
        sources: Sequence[ModelSource],
        precision: str = "auto",
        device: str = "cpu",
        norms: str | PathLike[str] | None = None,
        configs: Sequence[ModelConfig] | None = None,
        languages: LanguagesArgument = None,
    ) -> None:
        """Read the configs, and defer the weights to `get_predictor`.

        Pass `configs` if they were already read from `sources`, for example by the driver process.
        """
        self.sources = list(sources)
        self.languages = languages
        self.configs = configs or read_configs(sources, languages)
        self.norms = None if norms is None else read_norms(norms, self.configs)
        self._source_by_name = {
            config.name: source for config, source in zip(self.configs, sources, strict=True)
        }
        self._precision, self._device = precision, device
        self._predictors: dict[str, Predictor] = {}

    def get_predictor(self, config: ModelConfig) -> Predictor:
        """Return the predictor of one of `configs`, and load its weights on first use."""
        if config.name not in self._predictors:
            from ray_persona.inference.predictor import Predictor
            from ray_persona.models.serialization import load_model

            model = load_model(self._source_by_name[config.name])
            if model.config.fingerprint != config.fingerprint:
                raise InputError(
                    f"The files of the model {config.name} changed while in use. Run the command again."
                )
            self._predictors[config.name] = Predictor(model, self._precision, self._device)
        return self._predictors[config.name]

    def predict(self, texts: Iterable[str | None], *, embeddings: bool = False) -> pa.Table:
        """Score each text with the per-post models, and return a row per text, in input order.

        The scores of a rejected text, or of one in another language, are null. With `embeddings`, the table
        also has a `<model>_vector` column for each model that produces vectors.
        """
        if isinstance(texts, set | frozenset):
            raise InputError("texts is a set, which has no order to match the result's rows. Pass a list.")
        text_batch = TextBatch(self._get_per_post_configs(), texts)
        return text_batch.build_scores(self._run_models(text_batch, embeddings))

    def profile(self, texts: Iterable[str | None], user_id: str | None = None) -> dict[str, Any]:
        """Aggregate one user's `texts` into their row of `users/`. Percentiles are null without `norms`."""
        timeline = UserTimeline(self.configs, texts)
        return timeline.build_profile(self._run_models(timeline), user_id, self.norms)

    def explain(self, text: str) -> pa.Table:
        """Compute each word's contribution to each score of the per-post models, by occlusion.

        The table has a row per word of the cleaned text, with `word` and the score columns. A value is the
        text's score minus its score without that word. It is null for a model that does not read the text.
        """
        return compute_contributions(text, self._get_per_post_configs(), self.get_predictor)

    def _get_per_post_configs(self) -> list[ModelConfig]:
        if configs := [config for config in self.configs if not config.per_user]:
            return configs
        raise InputError(
            f"The model {self.configs[0].name} scores users, not posts. Call `profile` with one user's posts."
        )

    def _run_models(self, text_batch: TextBatch, embeddings: bool = False) -> ModelResults:
        return {
            config.name: self.get_predictor(config).predict(text_batch.get_model_inputs(config), embeddings)
            for config in text_batch.batch.configs
        }


ModelArgument = ModelSource | Scorer | Sequence[ModelSource | Scorer]


@check_keywords
def load(
    model: ModelArgument,
    precision: str = "auto",
    *,
    device: str = "cpu",
    norms: str | PathLike[str] | None = None,
    languages: LanguagesArgument = None,
) -> Scorer:
    """Load one or more models into this process.

    Args:
        model: `[NAME=]SOURCE`, or a list of them. SOURCE is a starter's name, a directory that `train` or
            `transformers` wrote, `ORG/REPOSITORY[@REVISION]` on the Hugging Face Hub, a .dic or .dicx file,
            or "lexicon". NAME replaces the prefix of the model's columns.
        precision: "fp32", or "auto" for reduced precision where the hardware makes it faster.
        device: "cpu", "cuda" or "cuda:INDEX".
        norms: The output directory of a finished run, within whose users `profile` computes percentiles.
        languages: Codes such as "en,es", or "any", that replace the models' own languages.
    """
    sources = [resolve_model_source(source) for source in get_model_sources(model)]
    scorer = Scorer(sources, precision, device, norms, languages=resolve_languages(model, languages))
    for config in scorer.configs:
        scorer.get_predictor(config)
    return scorer


def get_model_sources(value: ModelArgument | None) -> list[ModelSource]:
    """List the sources in `value`: a name, a path, a loaded Scorer, or a list of those.

    A Scorer stands for its models' files. Its precision, device and norms are not carried over.
    """
    sources: list[ModelSource] = []
    for model in as_tuple(value):
        if not isinstance(model, Scorer | str | PathLike | Location):
            raise InputError(
                "model must be a starter's name, a model directory, the result of `load` or a list of those, "
                f"got {type(model).__name__}."
            )
        sources += model.sources if isinstance(model, Scorer) else as_tuple(model)
    return sources


def resolve_languages(model: ModelArgument | None, languages: LanguagesArgument) -> LanguagesArgument:
    """Return `languages` if it is given, and otherwise those that `model` was loaded with."""
    loaded_languages = [item.languages if isinstance(item, Scorer) else None for item in as_tuple(model)]
    if parse_languages(languages) is not None or not loaded_languages:
        return languages
    if len(set(map(parse_languages, loaded_languages))) > 1:
        raise InputError(
            "The models in `model` were loaded with different `languages`. Pass `languages` here."
        )
    return loaded_languages[0]


def read_configs(sources: Sequence[ModelSource], languages: LanguagesArgument = None) -> list[ModelConfig]:
    """Read the configs of models that will run together. `languages` replaces each model's own."""
    if not sources:
        raise InputError("model is empty. Name at least one model.")
    configs = [read_config(source) for source in sources]
    if (codes := parse_languages(languages)) is not None:
        configs = [config.replace_languages(codes) for config in configs]
    _require_unique_columns(configs)
    return configs


def _require_unique_columns(configs: Sequence[ModelConfig]) -> None:
    """Raise InputError if two columns of `posts/`, or two of `users/`, would have the same name."""
    post_columns = [name for config in configs if not config.per_user for name in config.output_schema.names]
    for name, count in Counter([*_POST_COLUMNS, *post_columns]).items():
        if count > 1:
            raise InputError(
                f"The models would write two columns named {name}. Pass each model once, give a model "
                "another name with NAME=SOURCE, or rename a dictionary's category."
            )
    build_user_schema(configs)
