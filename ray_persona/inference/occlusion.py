"""`explain`: the change in each score when one word is deleted from a text."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from ray_persona.errors import InputError
from ray_persona.inference.preprocessing import format_model_texts
from ray_persona.inference.texts import TextBatch
from ray_persona.models.config import ModelConfig
from ray_persona.text.normalization import UNSPACED_SCRIPTS

if TYPE_CHECKING:
    from ray_persona.inference.predictor import Predictor

_WORD = re.compile(f"[{UNSPACED_SCRIPTS}]|[^ {UNSPACED_SCRIPTS}]+")
_TEXTS_PER_CALL = 256  # bounds memory: each occluded text is nearly as long as the original


def compute_contributions(
    text: str, configs: Sequence[ModelConfig], get_predictor: Callable[[ModelConfig], Predictor]
) -> pa.Table:
    """Return `word` and, for each score of the per-post `configs`, its decrease without that word."""
    if not isinstance(text, str):
        raise InputError(f"text must be one post as a str, got {type(text).__name__}.")
    text_batch = TextBatch(configs, [text])
    if reason := text_batch.rejection_reasons[0]:
        raise InputError(f"text is rejected as {reason}, so it has no scores to explain. Pass another post.")
    words = list(_WORD.finditer(text_batch.cleaned[0].as_py()))
    columns = {"word": pa.array([word[0] for word in words], pa.string())}
    for config in configs:
        # Only the whole text passes the language filter, so that no deletion changes its language.
        if len(inputs := text_batch.get_model_inputs(config)):
            predictor = get_predictor(config)
            contributions = predictor.score(inputs).raw - _score_occluded_texts(predictor, words)
        else:
            contributions = np.full((len(words), len(config.targets)), np.nan, np.float32)
        for name, values in zip(config.score_columns, contributions.T, strict=True):
            columns[name] = pa.array(values, from_pandas=True)
    return pa.table(columns)


def _score_occluded_texts(predictor: Predictor, words: Sequence[re.Match[str]]) -> np.ndarray:
    """Score the text without each of its `words`: [words, targets]."""
    scores = []
    for start in range(0, len(words), _TEXTS_PER_CALL):
        batch = words[start : start + _TEXTS_PER_CALL]
        texts = pa.array([word.string[: word.start()] + word.string[word.end() :] for word in batch])
        # Both text forms collapse the spaces around the deleted word.
        scores.append(predictor.score(format_model_texts(texts, predictor.config.text_form)).raw)
    return np.concatenate(scores)
