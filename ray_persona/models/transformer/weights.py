"""The reader of pretrained weights."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from ray_persona.errors import InputError
from ray_persona.models.pretrained import list_weight_files


def read_pretrained_weights(directory: Path) -> dict[str, Tensor]:
    """Read all the tensors of a `transformers` directory, in fp32."""
    return {
        key: weight.float()
        for file in list_weight_files(directory)
        for key, weight in (_load_pickled_weights(file) if file.suffix == ".bin" else load_file(file)).items()
    }


def _load_pickled_weights(file: Path) -> dict[str, Tensor]:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a corrupt pickle raises arbitrary types
        raise InputError(
            f"The weights {file} are corrupt, or hold objects other than tensors, which are never loaded. "
            "Download or copy the directory again, or convert the weights to safetensors."
        ) from error
