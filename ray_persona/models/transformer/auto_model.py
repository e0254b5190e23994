"""The fallback to `transformers`, for encoders that `Bert` does not implement."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ray_persona.errors import InputError
from ray_persona.models.pretrained import drop_remote_code_keys


class AutoModelEncoder(nn.Module):
    """A `transformers.AutoModel` with the interface of `Bert`."""

    def __init__(self, config: dict[str, Any], pretrained_directory: Path | None) -> None:
        from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, logging

        super().__init__()
        model_type = config.get("model_type")
        if model_type not in CONFIG_MAPPING or config.get("is_encoder_decoder"):
            raise InputError(
                f"The encoder's model_type {model_type!r} is not supported. Set `encoder` to a BERT-like "
                "model that `transformers` runs without remote code."
            )
        options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
        model_config = AutoConfig.for_model(**drop_remote_code_keys(config))
        if pretrained_directory is None:
            self.model = AutoModel.from_config(model_config, **options)
        else:
            logging.disable_progress_bar()
            self.model, loading_info = AutoModel.from_pretrained(
                pretrained_directory,
                config=model_config,
                use_kernels=False,
                weights_only=True,
                output_loading_info=True,
                **options,
            )
            if missing_keys := [key for key in loading_info["missing_keys"] if not key.startswith("pooler")]:
                raise InputError(
                    f"The encoder weights in {pretrained_directory} have no tensor {min(missing_keys)!r}. "
                    "Copy the directory again."
                )
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(not name.startswith("pooler"))  # the pooler is unused
        self.width = self.model.config.hidden_size
        self.layer_count = self.model.config.num_hidden_layers
        self.max_tokens = config.get("max_position_embeddings", 512) - 2  # some models reserve two positions

    @property
    def word_table(self) -> Tensor:
        """The token embeddings [vocabulary, embedding width]."""
        return self.model.get_input_embeddings().weight

    def forward(self, token_ids: Tensor, attention_mask: Tensor) -> list[Tensor]:
        """Return each layer's states [posts, tokens, width] for padded `token_ids` [posts, tokens]."""
        outputs = self.model(
            input_ids=token_ids, attention_mask=attention_mask.long(), output_hidden_states=True
        )
        return [*outputs.hidden_states[1:-1], outputs.last_hidden_state]
