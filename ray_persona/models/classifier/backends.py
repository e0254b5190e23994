"""The two implementations of a classifier's forward pass: this package's BERT, and `transformers`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ray_persona.arrays import find_run_offsets
from ray_persona.errors import InputError
from ray_persona.models.batching import make_padded_batches, restore_input_order
from ray_persona.models.classifier.tokenizer import Encodings
from ray_persona.models.devices import to_device
from ray_persona.models.transformer.bert import Bert, BertConfig
from ray_persona.models.transformer.inference import InferenceBert
from ray_persona.models.transformer.pooling import Pooling
from ray_persona.models.transformer.weights import read_pretrained_weights

# Returns fp32 logits [texts, labels], and then any vectors [texts, width].
EncodingScorer = Callable[[Encodings], Sequence[Tensor]]

_MAX_BATCH_TOKENS = {"cpu": 2048, "cuda": 32_768}
# By `model_type`: the key of the head's hidden layer, its activation, and the key of its output layer.
_HEADS = {
    "bert": ("bert.pooler.dense", nn.Tanh, "classifier"),
    "distilbert": ("pre_classifier", nn.ReLU, "classifier"),
}
_ROBERTA_HEAD = ("classifier.dense", nn.Tanh, "classifier.out_proj")


class BertBackend(nn.Module):
    """A `Bert`, and a head with one hidden layer on the state of the first token."""

    reads_token_types = False

    def __init__(self, config: Any, bert_config: BertConfig, directory: Path) -> None:
        super().__init__()
        weights = read_pretrained_weights(directory)
        self.encoder = Bert(bert_config, None)
        self.encoder.load_pretrained_weights(weights, directory)
        self.max_tokens = self.encoder.max_tokens
        hidden_key, activation, output_key = _HEADS.get(config.model_type, _ROBERTA_HEAD)
        self.hidden = nn.Sequential(nn.Linear(bert_config.width, bert_config.width), activation())
        self.output = nn.Linear(bert_config.width, config.num_labels)
        for layer, key in ((self.hidden[0], hidden_key), (self.output, output_key)):
            keys = {name: f"{key}.{name}" for name in ("weight", "bias")}
            _require_weights([key for key in keys.values() if key not in weights], directory)
            layer.load_state_dict({name: weights[key] for name, key in keys.items()})

    @classmethod
    def load(cls, config: Any, directory: Path) -> Self | None:
        """Load the classifier in `directory`, or return None if `Bert` does not implement its encoder."""
        bert_config = BertConfig.from_pretrained_config(config.to_dict())
        return None if bert_config is None else cls(config, bert_config, directory)

    def build_scorer(self, dtype: torch.dtype) -> EncodingScorer:
        """Build a scorer whose encoder runs in `dtype`. Its vectors are the input of the output layer."""
        encode = InferenceBert(self.encoder, Pooling("cls", 1), dtype)

        def score_encodings(encodings: Encodings) -> Sequence[Tensor]:
            vectors = self.hidden(encode([np.array(ids, np.int32) for ids in encodings["input_ids"]])[:, 0])
            return self.output(vectors), vectors

        return score_encodings


class AutoModelBackend(nn.Module):
    """A `transformers.AutoModelForSequenceClassification`."""

    reads_token_types = True

    def __init__(self, config: Any, directory: Path) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.model, loading_info = AutoModelForSequenceClassification.from_pretrained(
            directory,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            use_kernels=False,
            weights_only=True,
            output_loading_info=True,
        )
        _require_weights(list(loading_info["missing_keys"]), directory)
        if getattr(self.model.config, "pad_token_id", None) is None:
            self.model.config.pad_token_id = -1  # a decoder accepts no batch without one
        self.max_tokens = _get_max_positions(self.model)

    def build_scorer(self, dtype: torch.dtype) -> EncodingScorer:
        """Build a scorer that runs in `dtype`.

        A batch holds texts of one length, because padding changes the outputs of some architectures.
        """
        device = self.model.device

        def score_batch(encodings: Encodings, batch: np.ndarray) -> Tensor:
            inputs = {
                name: to_device(np.array([rows[index] for index in batch], np.int64), device)
                for name, rows in encodings.items()
            }
            return self.model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"])).logits.float()

        def score_encodings(encodings: Encodings) -> Sequence[Tensor]:
            lengths = np.array([len(ids) for ids in encodings["input_ids"]])
            order = np.argsort(lengths, kind="stable")
            batches = [
                rows[batch]
                for rows in np.split(order, find_run_offsets(lengths[order])[1:])
                for batch in make_padded_batches(lengths[rows], _MAX_BATCH_TOKENS[device.type])
            ]
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                return [restore_input_order([score_batch(encodings, batch) for batch in batches], batches)]

        return score_encodings


def _get_max_positions(model: Any) -> int | None:
    """Return the model's maximum sequence length, or None if it has no limit."""
    for name, module in model.named_modules():
        is_position_table = name.endswith("position_embeddings") and hasattr(module, "padding_idx")
        if is_position_table and module.padding_idx is not None:  # positions start after the padding id
            return len(module.weight) - module.padding_idx - 1
    return max(getattr(model.config, "max_position_embeddings", None) or 0, 0) or None


def _require_weights(missing_keys: list[str], directory: Path) -> None:
    if missing_keys:
        raise InputError(
            f"The weights in {directory} have no tensor {min(missing_keys)!r}, so the classifier would give "
            "random scores. Specify a model that was fine-tuned for sequence classification."
        )
