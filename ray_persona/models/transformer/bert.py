"""The encoder of BERT, RoBERTa and DistilBERT, without `transformers`, whose import takes seconds."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from ray_persona.errors import InputError
from ray_persona.models.layers.dropout import Dropout
from ray_persona.models.layers.linear import Linear
from ray_persona.models.transformer.stored_names import register_stored_names
from ray_persona.models.transformer.weights import read_pretrained_weights

LAYER_STORED_NAMES = {"attention_output": "merge", "intermediate": "widen", "output": "narrow"}

_ROBERTA_MODEL_TYPES = ("roberta", "xlm-roberta", "camembert")
_PRETRAINED_KEY_SUBSTITUTIONS = {  # from Hugging Face keys to attribute names, applied in order
    r"^(bert|roberta|distilbert)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^embeddings\.LayerNorm": "norm",
    r"^embeddings\.(\w+)_embeddings\.weight": r"\1_table",
    r"^(encoder|transformer)\.layer": "layers",
    r"attention\.(?:self\.)?([qkv])(?:uery|ey|alue|_lin)": r"\1",
    r"attention\.(output\.dense|out_lin)": "attention_output",
    r"attention\.output\.LayerNorm|sa_layer_norm": "attention_norm",
    r"intermediate\.dense|ffn\.lin1": "intermediate",
    r"output\.dense|ffn\.lin2": "output",
    r"output\.LayerNorm|output_layer_norm": "output_norm",
}


@dataclass(frozen=True)
class BertConfig:
    """The hyperparameters of a `Bert`."""

    vocabulary_size: int
    max_positions: int
    position_offset: int  # RoBERTa's position ids start after its padding id
    width: int
    intermediate_width: int
    layer_count: int
    head_count: int
    layer_norm_epsilon: float
    dropout: float
    attention_dropout: float

    @classmethod
    def from_pretrained_config(cls, config: dict[str, Any]) -> Self | None:
        """Parse a Hugging Face `config.json`. Return None for an encoder that `Bert` does not implement."""
        model_type = config.get("model_type")
        if model_type == "distilbert":
            size_keys = ("dim", "hidden_dim", "n_layers", "n_heads")
        elif model_type == "bert" or model_type in _ROBERTA_MODEL_TYPES:
            size_keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        else:
            return None
        if (
            config.get("hidden_act", config.get("activation")) != "gelu"
            or config.get("position_embedding_type", "absolute") != "absolute"
            or config.get("is_decoder")
        ):
            return None
        position_offset = config.get("pad_token_id", 1) + 1 if model_type in _ROBERTA_MODEL_TYPES else 0
        width, intermediate_width, layer_count, head_count = (config[key] for key in size_keys)
        return cls(
            vocabulary_size=config["vocab_size"],
            max_positions=config["max_position_embeddings"] - position_offset,
            position_offset=position_offset,
            width=width,
            intermediate_width=intermediate_width,
            layer_count=layer_count,
            head_count=head_count,
            layer_norm_epsilon=config.get("layer_norm_eps", 1e-12),
            dropout=config.get("hidden_dropout_prob", config.get("dropout", 0.1)),
            attention_dropout=config.get(
                "attention_probs_dropout_prob", config.get("attention_dropout", 0.1)
            ),
        )


class _UninitializedLinear(Linear):
    def reset_parameters(self) -> None:
        """Skip the slow random initialization, because the weights are always loaded."""


class BertLayer(nn.Module):
    """A post-norm transformer layer. States are [posts, tokens, width]; the mask is [posts, tokens]."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.head_count = config.head_count
        self.qkv = _UninitializedLinear(config.width, 3 * config.width)
        self.attention_output = _UninitializedLinear(config.width, config.width)
        self.attention_norm = nn.LayerNorm(config.width, config.layer_norm_epsilon)
        self.intermediate = _UninitializedLinear(config.width, config.intermediate_width)
        self.output = _UninitializedLinear(config.intermediate_width, config.width)
        self.output_norm = nn.LayerNorm(config.width, config.layer_norm_epsilon)
        self.dropout = Dropout(config.dropout)
        self.attention_dropout = Dropout(config.attention_dropout)
        register_stored_names(self, LAYER_STORED_NAMES)

    def compute_scaled_qkv(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of `qkv`, with the attention scale folded into the queries."""
        width = self.qkv.in_features
        scales = self.qkv.bias.new_ones(3 * width)
        scales[:width] = (width // self.head_count) ** -0.5
        return self.qkv.weight * scales[:, None], self.qkv.bias * scales

    def forward(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        """Apply self-attention and the feed-forward block."""
        queries, keys, values = self.qkv(states).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        key_mask = attention_mask[:, None, None]
        if states.is_cpu:  # the backward pass of torch's fused attention is several times slower on a CPU
            scores = queries @ keys.mT * queries.shape[3] ** -0.5
            context = self.attention_dropout(scores.masked_fill(~key_mask, -torch.inf).softmax(3)) @ values
        else:
            dropout = self.attention_dropout.p if self.training else 0.0
            context = functional.scaled_dot_product_attention(queries, keys, values, key_mask, dropout)
        context = context.transpose(1, 2).flatten(2)
        states = self.attention_norm(states + self.dropout(self.attention_output(context)))
        return self.output_norm(
            states + self.dropout(self.output(functional.gelu(self.intermediate(states))))
        )


class Bert(nn.Module):
    """A BERT encoder. Without `pretrained_directory`, its weights are undefined until `load_state_dict`."""

    def __init__(self, config: BertConfig, pretrained_directory: Path | None) -> None:
        super().__init__()
        self.config = config
        self.width, self.layer_count, self.max_tokens = config.width, config.layer_count, config.max_positions
        self.word_table = nn.Parameter(torch.empty(config.vocabulary_size, config.width))
        self.position_table = nn.Parameter(torch.empty(config.max_positions, config.width))
        self.norm = nn.LayerNorm(config.width, config.layer_norm_epsilon)
        self.dropout = Dropout(config.dropout)
        self.layers: Any = nn.ModuleList(BertLayer(config) for _ in range(config.layer_count))
        if pretrained_directory is not None:
            self.load_pretrained_weights(read_pretrained_weights(pretrained_directory), pretrained_directory)

    def forward(self, token_ids: Tensor, attention_mask: Tensor) -> list[Tensor]:
        """Return each layer's states [posts, tokens, width] for padded `token_ids` [posts, tokens]."""
        states = functional.embedding(token_ids, self.word_table) + self.position_table[: token_ids.shape[1]]
        states = self.dropout(self.norm(states))
        return [states := layer(states, attention_mask) for layer in self.layers]

    def load_pretrained_weights(self, pretrained_weights: dict[str, Tensor], directory: Path) -> None:
        """Adopt the encoder's tensors among `pretrained_weights`, which were read from `directory`."""
        weights = {_convert_pretrained_key(key): weight for key, weight in pretrained_weights.items()}
        names = [name for name, _ in self.named_parameters()]
        try:
            weights["position_table"] = weights["position_table"][self.config.position_offset :]
            if "token_type_table" in weights:  # a post is always segment 0
                weights["position_table"] = weights["position_table"] + weights["token_type_table"][0]
            for name in names:
                if "qkv" in name:
                    weights[name] = torch.cat([weights[name.replace("qkv", letter)] for letter in "qkv"])
            self.load_state_dict({name: weights[name] for name in names}, assign=True)
        except KeyError, RuntimeError:
            raise InputError(
                f"The encoder weights in {directory} do not match its config.json. Copy the directory again."
            ) from None


def _convert_pretrained_key(key: str) -> str:
    for pattern, replacement in _PRETRAINED_KEY_SUBSTITUTIONS.items():
        key = re.sub(pattern, replacement, key)
    return key
