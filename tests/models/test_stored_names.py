"""Tensor keys and parameter order stay those of format version 1, whatever the attribute names are."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ray_persona.models.config import STARTERS_DIRECTORY
from ray_persona.models.serialization import load_model
from ray_persona.models.transformer.int8 import load_activation_ranges, save_activation_ranges

V1_TRIGNET = Path(__file__).parents[1] / "fixtures" / "v1" / "models" / "trignet"  # with a fine-tuned encoder


@pytest.fixture(scope="module")
def network():
    return load_model(V1_TRIGNET).network


def test_stored_keys_load_into_renamed_attributes(network):
    stored, layer = load_file(V1_TRIGNET / "weights.safetensors"), network.encoder.layers[0]
    tensor_by_key = {
        "encoder.layers.0.merge.weight": layer.attention_output.weight,
        "encoder.layers.0.widen.weight": layer.intermediate.weight,
        "encoder.layers.0.narrow.bias": layer.output.bias,
        "standard_posts.spread": network.post_standardizer.std,
        "standard_words.mean": network.word_standardizer.mean,
        "word_scores.rarity": network.word_scores.idf,
    }
    for key, tensor in tensor_by_key.items():
        assert torch.equal(tensor, stored[key].float()), key


def test_state_dict_round_trips_stored_keys(network):
    stored = load_file(V1_TRIGNET / "weights.safetensors")
    network.load_state_dict(stored)  # must not rename the keys of its argument
    torch.testing.assert_close(dict(network.state_dict()), stored, atol=0, rtol=0, check_dtype=False)


def test_optimizer_parameter_order_matches_version_1(network):
    """A checkpoint stores the optimizer's state by parameter index."""
    key_by_id = {id(tensor): key for key, tensor in network.state_dict(keep_vars=True).items()}
    keys = [key_by_id[id(tensor)] for group in network.get_parameter_groups() for tensor in group["params"]]
    flow_keys = ["attention", "query.weight", "source.weight", "value.weight"]
    layer_modules = ["qkv", "merge", "attention_norm", "widen", "narrow", "output_norm"]
    assert keys == [
        *("layer_logits", "categories", *(f"flows.0.{key}" for key in flow_keys)),
        *("head.weight", "head.bias", "word_scores.table"),
        *("encoder.position_table", "encoder.norm.weight", "encoder.norm.bias"),
        *(
            f"encoder.layers.{index}.{module}.{parameter}"
            for index in range(network.encoder.layer_count)
            for module in layer_modules
            for parameter in ("weight", "bias")
        ),
    ]


def test_activation_ranges_round_trip_byte_for_byte(tmp_path):
    stored_file = STARTERS_DIRECTORY / "mbti" / "encoder_ranges.safetensors"
    ranges = load_activation_ranges(stored_file)
    assert torch.equal(ranges["layers.0.intermediate"], load_file(stored_file)["layers.0.widen"])
    assert {key.split(".")[-1] for key in ranges} == {"qkv", "attention_output", "intermediate", "output"}
    save_activation_ranges(ranges, tmp_path / "ranges.safetensors")
    assert (tmp_path / "ranges.safetensors").read_bytes() == stored_file.read_bytes()
