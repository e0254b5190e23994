"""The work of a training worker: fit a network on the training examples, then calibrate it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_persona.datasets.shards import Shards
from ray_persona.evaluation.metrics import PredictionsByPrefix, pair_with_labels
from ray_persona.inference.predictor import Predictor
from ray_persona.models.config import Calibration, ModelConfig
from ray_persona.models.examples import make_examples
from ray_persona.models.serialization import Model, get_stored_weights
from ray_persona.text.languages import detect_corpus_languages
from ray_persona.training.batches import get_rank_and_world_size
from ray_persona.training.calibration import Validator
from ray_persona.training.checkpoint import CheckpointStore
from ray_persona.training.recipe import Recipe


class FitResult(NamedTuple):
    """A trained and calibrated model."""

    model: Model
    history: list[dict[str, Any]]  # an entry per epoch, or per penalty of a linear model
    predictor: Predictor
    dev_posts: pa.Table
    dev_predictions: PredictionsByPrefix


class TrainingRun(NamedTuple):
    """One model to fit: the run of `train`, or a fold of `crossval`."""

    recipe: Recipe
    shards: Shards  # of posts on the driver, and of training examples on the workers
    dev_posts: pa.Table
    checkpoint_store: CheckpointStore
    finalize: Callable[[FitResult], Any]  # runs on the worker of rank 0; the driver gets its result


def fit_model(
    recipe: Recipe,
    example_shards: Shards,
    dev_posts: pa.Table,
    checkpoint_store: CheckpointStore,
    device: str = "cpu",
) -> FitResult | None:
    """Train and calibrate a model. Every worker calls this; all except rank 0 get None."""
    network, validator = recipe.build_network().to(device), Validator(dev_posts, recipe)
    is_rank_zero = get_rank_and_world_size()[0] == 0
    if network.is_linear:
        from ray_persona.training.linear import fit_linear

        history = fit_linear(network, example_shards, validator, checkpoint_store) if is_rank_zero else []
    else:
        from ray_persona.training.trainer import Trainer

        history = Trainer(network, example_shards, validator, checkpoint_store).train()
    if not is_rank_zero:
        return None
    # Calibrate the weights as they will be stored, which may be in 16 bits.
    network.load_state_dict(get_stored_weights(network, recipe.settings))
    model = Model(_build_uncalibrated_config(recipe), network.eval())
    predictor, truncated_inputs = Predictor(model, "auto", device), validator.build_truncated_inputs()
    # In one call, so that a post that occurs in several samples is encoded once.
    outputs = predictor.compute_outputs(
        pa.concat_arrays([validator.examples.inputs, *truncated_inputs.values()])
    )
    full_outputs, *truncated_outputs = np.split(outputs.raw, 1 + len(truncated_inputs))
    model.config.calibration = validator.calibrate(
        full_outputs, dict(zip(truncated_inputs, truncated_outputs, strict=True))
    )
    dev_outputs = predictor.calibrate_outputs(
        make_examples(validator.cases.predictor_inputs, recipe.settings), replace(outputs, raw=full_outputs)
    )
    dev_predictions = pair_with_labels(predictor, validator.cases, dev_outputs)
    return FitResult(model, history, predictor, dev_posts, dev_predictions)


def _build_uncalibrated_config(recipe: Recipe) -> ModelConfig:
    settings, statistics, target_count = recipe.settings, recipe.statistics, len(recipe.task.targets)
    means, deviations = recipe.label_scale
    languages = (
        detect_corpus_languages(statistics.text_sample) if settings.languages is None else settings.languages
    )
    return ModelConfig(
        name=recipe.name,
        architecture=recipe.architecture,
        task=recipe.task.name,
        targets=recipe.task.targets,
        settings=settings.model_dump(mode="json"),
        calibration=Calibration(scale=[1] * target_count, shift=[0] * target_count),
        label_means=means.tolist(),
        label_deviations=deviations.tolist(),
        languages=list(languages),
        training_text=statistics.build_text_summary(settings),
    )
