"""The base class of the architectures that encode posts with a pretrained transformer."""

import copy
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import Field, PositiveFloat
from safetensors import SafetensorError
from tokenizers import Tokenizer
from torch import Tensor

from ray_persona.errors import InputError
from ray_persona.models.devices import supports_bf16, to_device
from ray_persona.models.network import Network
from ray_persona.models.settings import Settings
from ray_persona.models.transformer.auto_model import AutoModelEncoder
from ray_persona.models.transformer.bert import Bert, BertConfig
from ray_persona.models.transformer.files import DEFAULT_ENCODER, ENCODER_RECORD_FILE, resolve_encoder
from ray_persona.models.transformer.inference import InferenceBert
from ray_persona.models.transformer.int8 import (
    CALIBRATION_POSTS,
    ActivationRanges,
    load_activation_ranges,
    measure_activation_ranges,
    save_activation_ranges,
)
from ray_persona.models.transformer.pooling import Pooling, TokenizedPosts, encode_padded
from ray_persona.tasks import Task

_CONFIG_FILE = "encoder_config.json"
_RANGES_FILE = "encoder_ranges.safetensors"
_TOKENIZER_FILE = "encoder_tokenizer.json"

_POSTS_PER_CHUNK = 16_384  # tokenized, and sorted by length, together

# Both return fp32 [posts, layers, width].
TextEncoder = Callable[[pa.Array], Tensor]
TokenEncoder = Callable[[TokenizedPosts], Tensor]


class EncoderSettings(Settings):
    """The settings of every architecture that has a pretrained encoder."""

    encoder: str = Field(DEFAULT_ENCODER, description="a BERT-like Hugging Face encoder: name or directory")
    max_tokens: int = Field(512, ge=3, description="maximum tokens per post; the rest is truncated")
    encoder_learning_rate: PositiveFloat = Field(2e-4, description="peak rate of a fine-tuned encoder")
    tune_embeddings: bool = Field(False, description="also fine-tune the encoder's token embeddings")


class EncoderNetwork(Network):
    """A network on a pretrained encoder, which maps posts to vectors [posts, layers, width].

    A fine-tuned encoder is the submodule `encoder`, and is stored in the model directory. A frozen one is
    excluded from the state dict, and is stored as an `EncoderRecord`.
    """

    encoder: Bert | AutoModelEncoder

    def __init__(
        self,
        settings: EncoderSettings,
        task: Task,
        vocabulary: Sequence[str],
        directory: Path | None,
        *,
        fine_tune: bool,
        pooling: Pooling,
        int8: bool = False,
    ) -> None:
        super().__init__(settings, task, vocabulary, directory)
        self.settings: Any = settings
        self.fine_tune = fine_tune
        pretrained_directory = None
        if directory is not None and (directory / _CONFIG_FILE).exists():
            if not fine_tune:
                raise InputError(
                    f"fine_tune=false is incompatible with the model in {directory}: its encoder is "
                    "fine-tuned and cannot be frozen. Set fine_tune=true."
                )
            self.encoder_config = json.loads((directory / _CONFIG_FILE).read_bytes())
            self.tokenizer = Tokenizer.from_file(str(directory / _TOKENIZER_FILE))
        else:
            self.encoder_record, pretrained_directory = resolve_encoder(settings.encoder, directory)
            self.encoder_config, self.tokenizer = load_config_and_tokenizer(pretrained_directory)
        encoder = _build_encoder(self.encoder_config, pretrained_directory)
        if fine_tune:
            self.encoder = encoder.train()
            encoder.word_table.requires_grad_(settings.tune_embeddings)
        else:  # bypass `Module.__setattr__`, which would register a submodule
            self.__dict__["encoder"] = encoder.requires_grad_(False).eval()
        self.pooling = Pooling(pooling.method, min(pooling.layer_count, encoder.layer_count))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(min(settings.max_tokens, encoder.max_tokens))
        self.tokenizer.encode_special_tokens = True  # a literal "[SEP]" in a post is ordinary text
        self._frozen_encoder: TextEncoder | None = None
        self._supports_int8 = int8 and isinstance(encoder, Bert)
        self._stored_ranges = None
        if directory is not None and (directory / _RANGES_FILE).exists():
            self._stored_ranges = load_activation_ranges(directory / _RANGES_FILE)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> EncoderNetwork:
        """Extend `.to(device)` to a frozen encoder, which is not a submodule."""
        if not self.fine_tune:
            self.encoder._apply(fn)
            self._frozen_encoder = None
        return super()._apply(fn, recurse)

    def truncate_posts(self, posts: pa.Array) -> pa.Array:
        """Return the first `window` characters of each post."""
        return pc.utf8_slice_codeunits(posts, 0, self.settings.window)

    def tokenize_posts(self, posts: pa.Array) -> list[np.ndarray]:
        """Return the token ids of each truncated post. Every post has at least one token."""
        encodings = self.tokenizer.encode_batch_fast(self.truncate_posts(posts).to_pylist())
        return [np.array(encoding.ids or [0], np.int32) for encoding in encodings]

    def encode_tokens(self, posts: TokenizedPosts) -> Tensor:
        """Encode `posts` through the reference path, with gradients."""
        return encode_padded(self.encoder, posts, self.pooling)

    def encode_frozen(self, posts: pa.Array) -> Tensor:
        """Encode `posts` for `prepare`: without gradients, at the training precision, to a CPU tensor."""
        if self._frozen_encoder is None:
            encode = self._build_token_encoder(self._get_training_dtype())
            self._frozen_encoder = partial(self._encode_unique_posts, encode)
        return self._frozen_encoder(posts).cpu()

    def build_inference_encoder(self, dtype: torch.dtype) -> TextEncoder:
        """Build the encoder for scoring. On a CPU, bf16 selects int8 if this network supports it."""
        use_int8 = self._supports_int8 and dtype == torch.bfloat16 and self.device.type == "cpu"
        ranges = (self._stored_ranges or self._measure_activation_ranges()) if use_int8 else None
        return partial(self._encode_unique_posts, self._build_token_encoder(dtype, ranges))

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's groups. A fine-tuned encoder's group has `encoder_learning_rate`."""
        trainable = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
        encoder_parameters = [trainable.pop(name) for name in list(trainable) if name.startswith("encoder.")]
        groups: list[dict[str, Any]] = [{"params": list(trainable.values())}]
        if encoder_parameters:
            groups.append({"params": encoder_parameters, "lr": self.settings.encoder_learning_rate})
        return groups

    def save_files(self, directory: Path) -> None:
        """Write a fine-tuned encoder's config and tokenizer, or a frozen encoder's record."""
        if self._supports_int8:  # stored ranges make the quantization identical on every machine
            save_activation_ranges(self._measure_activation_ranges(), directory / _RANGES_FILE)
        if self.fine_tune:
            config = {key: value for key, value in self.encoder_config.items() if key != "_name_or_path"}
            (directory / _CONFIG_FILE).write_text(json.dumps(config, indent=2), "utf-8")
            self.tokenizer.save(str(directory / _TOKENIZER_FILE), pretty=False)
        else:
            record = self.encoder_record.model_dump_json(indent=2)
            (directory / ENCODER_RECORD_FILE).write_text(record, "utf-8")

    def get_card_notes(self) -> list[str]:
        """State whether the model directory contains the encoder."""
        name = self.settings.encoder
        if self.fine_tune:
            return [f"This directory holds a fine-tuned copy of the encoder `{name}`, whose licence applies."]
        return [
            f"The encoder `{name}` is not in this directory. It is found by name and checked by fingerprint."
        ]

    def _encode_unique_posts(self, encode: TokenEncoder, posts: pa.Array) -> Tensor:
        """Return a row per post, and call `encode` only on the distinct ones."""
        posts = self.truncate_posts(posts).dictionary_encode()
        vectors = [torch.zeros(0, self.pooling.layer_count, self.encoder.width, device=self.device)]
        for start in range(0, len(posts.dictionary), _POSTS_PER_CHUNK):
            vectors.append(encode(self.tokenize_posts(posts.dictionary.slice(start, _POSTS_PER_CHUNK))))
        return torch.cat(vectors)[to_device(posts.indices.to_numpy().astype(np.int64), self.device)]

    def _build_token_encoder(
        self, dtype: torch.dtype, ranges: ActivationRanges | None = None
    ) -> TokenEncoder:
        """Build an encoder without gradients from the current weights."""
        encode: TokenEncoder
        if isinstance(self.encoder, Bert):
            encode = InferenceBert(self.encoder, self.pooling, dtype, ranges)
        else:
            encoder = copy.deepcopy(self.encoder).to(dtype).eval()
            encode = partial(encode_padded, encoder, pooling=self.pooling)

        def encode_without_gradients(posts: TokenizedPosts) -> Tensor:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                return encode(posts)

        return encode_without_gradients

    def _measure_activation_ranges(self) -> ActivationRanges:
        assert isinstance(self.encoder, Bert)
        return measure_activation_ranges(self.encoder, self.tokenize_posts(pa.array(CALIBRATION_POSTS)))

    def _get_training_dtype(self) -> torch.dtype:
        mixed_precision = self.settings.mixed_precision
        if mixed_precision is None:
            mixed_precision = self.device.type == "cuda"
        return torch.bfloat16 if mixed_precision and supports_bf16(self.device) else torch.float32


def load_config_and_tokenizer(directory: Path) -> tuple[dict[str, Any], Tokenizer]:
    """Load the `config.json` and the tokenizer of the pretrained encoder in `directory`."""
    try:
        config = json.loads((directory / "config.json").read_bytes())
        if (directory / "tokenizer.json").exists():
            return config, Tokenizer.from_file(str(directory / "tokenizer.json"))
        from transformers import AutoTokenizer

        return config, AutoTokenizer.from_pretrained(directory, trust_remote_code=False).backend_tokenizer
    except Exception as error:  # `tokenizers` raises plain Exception
        raise InputError(
            f"Cannot read the encoder's config or tokenizer in {directory} ({error}). "
            "Download or copy the directory again."
        ) from error


def _build_encoder(config: dict[str, Any], pretrained_directory: Path | None) -> Bert | AutoModelEncoder:
    bert_config = BertConfig.from_pretrained_config(config)
    try:
        if bert_config is None:
            return AutoModelEncoder(config, pretrained_directory)
        return Bert(bert_config, pretrained_directory)
    except SafetensorError:
        raise InputError(
            f"The encoder weights in {pretrained_directory} are not valid safetensors. "
            "Download or copy the directory again."
        ) from None
