"""Model inputs to calibrated scores: the one path of batch scoring, HTTP, Python calls and evaluation."""

from typing import Literal

import numpy as np
import pyarrow as pa
import torch

from ray_persona.arrays import build_list_array
from ray_persona.errors import InputError
from ray_persona.models.devices import require_device, supports_bf16
from ray_persona.models.examples import Examples, make_examples
from ray_persona.models.network import Outputs
from ray_persona.models.serialization import Model

Precision = Literal["fp32", "bf16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def resolve_precision(precision: str, device: str = "cpu") -> Precision:
    """Validate `precision` and `device`. Resolve "auto" to bf16 if `device` supports it, else to fp32."""
    if precision not in ("auto", *DTYPES):
        raise InputError(f"precision={precision!r} is not supported. Use 'auto' or 'fp32'.")
    require_device(device)
    use_bf16 = supports_bf16(device) if precision == "auto" else precision == "bf16"
    return "bf16" if use_bf16 else "fp32"


class Predictor:
    """Runs one model's fast path, and calibrates its outputs.

    A row is a post, or for a per-user model a list of one user's posts. An example is a window of a post, or
    a user's sample. Scores are [rows, targets] and vectors are [rows, width]. Posts are in the model's
    `text_form`.
    """

    def __init__(self, model: Model, precision: str = "auto", device: str = "cpu") -> None:
        self.config = model.config
        self.settings = model.settings
        self.task = model.network.task
        self.precision = resolve_precision(precision, str(device))
        self._schema = self.config.output_schema
        self._split_windows = model.network.build_window_splitter()
        with torch.no_grad():
            self._fast_path = model.network.to(device).eval().fast_path(DTYPES[self.precision])

    def predict(self, texts: pa.Array, vectors: bool = False) -> pa.Table:
        """Return the model's output columns for each row of `texts`, with `<model>_vector` if `vectors`."""
        outputs = self.score(texts, vectors=vectors)
        assert outputs.predicted_labels is not None
        row_count, target_count = len(outputs.raw), len(self.task.targets)
        scores = pa.array(outputs.raw.T.ravel())  # one conversion, then a zero-copy slice per target
        columns = [scores.slice(index * row_count, row_count) for index in range(target_count)]
        columns += self.task.build_label_columns(outputs.predicted_labels).values()
        table = pa.Table.from_arrays(columns, schema=self._schema)
        if outputs.vectors is None:
            return table
        lengths = np.full(row_count, outputs.vectors.shape[1])
        vector_column = build_list_array(outputs.vectors.astype(np.float32).ravel(), lengths)
        return table.append_column(f"{self.config.name}_vector", vector_column)

    def score(self, texts: pa.Array, *, vectors: bool = False) -> Outputs:
        """Return the calibrated scores and predicted labels of each row of `texts`."""
        if isinstance(texts, pa.ChunkedArray):
            texts = texts.combine_chunks()
        texts = texts.cast(pa.list_(pa.string()) if self.task.per_user else pa.string())
        examples = self.make_examples(texts)
        return self.calibrate_outputs(examples, self.compute_outputs(examples.inputs), vectors=vectors)

    def make_examples(self, texts: pa.Array) -> Examples:
        """Build the network inputs of each row of `texts`, within the network's limits."""
        return make_examples(texts, self.settings, self._split_windows)

    def compute_outputs(self, inputs: pa.Array) -> Outputs:
        """Return the network's uncalibrated outputs for `Examples.inputs`."""
        if not len(inputs):
            return Outputs(np.zeros((0, len(self.task.targets)), np.float32), np.zeros((0, 0), np.float32))
        with torch.inference_mode():
            return self._fast_path(inputs)

    def calibrate_outputs(self, examples: Examples, outputs: Outputs, *, vectors: bool = False) -> Outputs:
        """Calibrate the `outputs` of each example, and average those that belong to the same row."""
        calibration = self.config.calibration
        calibrated = calibration.apply(outputs.raw, examples.n_posts)
        scores = examples.average(self.task.compute_scores(calibrated)).astype(np.float32)
        if outputs.predicted_labels is None:
            predicted_labels = self.task.predict_labels(scores, calibration.thresholds)
        else:
            predicted_labels = examples.average(outputs.predicted_labels) >= 0.5
        mean_vectors = examples.average(outputs.vectors) if vectors and outputs.vectors is not None else None
        return Outputs(scores, mean_vectors, predicted_labels)
