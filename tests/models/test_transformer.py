"""Pretrained encoders against `transformers`, their stored files, and the `encoder` baseline."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ray_persona.errors import InputError
from ray_persona.models.encoder import Encoder, EncoderBaselineSettings
from ray_persona.models.layers.dropout import Dropout
from ray_persona.models.serialization import load_model
from ray_persona.models.transformer import inference, pooling
from ray_persona.models.transformer.bert import Bert
from ray_persona.models.transformer.files import fetch_encoder
from ray_persona.models.transformer.pooling import Pooling
from ray_persona.models.trignet import TrigNet, TrigNetSettings
from ray_persona.tasks import TASKS
from tests import factories

POSTS = pa.array(
    ["", "I love my garden!", "rain", "we think " * 60, "rain", "they hate the new book", "é 今"]
)
SIZES = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
CONFIG_BY_MODEL_TYPE = {
    "bert": SIZES,
    "roberta": {**SIZES, "max_position_embeddings": 42},
    "xlm-roberta": SIZES,
    "distilbert": {"dim": 24, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
    "electra": {**SIZES, "embedding_size": 8},
    "mpnet": SIZES,
}


def build_baseline(encoder, task="labels", directory=None, **settings) -> Encoder:
    torch.manual_seed(0)
    settings = EncoderBaselineSettings(encoder=str(encoder), **settings)
    return Encoder(settings, TASKS[task](["a", "b"]), [], directory).eval()


def save_pretrained_encoder(model_type, directory, tiny_encoder):
    """Save a random encoder with the key prefix and the masked-LM head of a published checkpoint."""
    shutil.copytree(tiny_encoder, directory)
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=200, pad_token_id=4, **CONFIG_BY_MODEL_TYPE[model_type]
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.2)
    model.save_pretrained(directory)
    return model.base_model


@pytest.mark.parametrize("model_type", CONFIG_BY_MODEL_TYPE)
@pytest.mark.parametrize("method", ["cls", "mean"])
def test_encoder_matches_transformers(model_type, method, tmp_path, tiny_encoder, monkeypatch):
    monkeypatch.setitem(inference._MAX_BATCH_TOKENS, "cpu", 20)
    monkeypatch.setitem(pooling._MAX_BATCH_TOKENS, "cpu", 20)
    reference = save_pretrained_encoder(model_type, tmp_path / model_type, tiny_encoder)
    network = build_baseline(tmp_path / model_type)
    network.pooling = Pooling(method, 2)
    assert isinstance(network.encoder, Bert) == (model_type not in ("electra", "mpnet"))
    token_ids, expected = network.tokenize_posts(POSTS), []
    for post in token_ids:
        layers = reference(torch.tensor(post)[None].long(), output_hidden_states=True).hidden_states[-2:]
        pooled = [layer[0, 0] if method == "cls" else layer[0].mean(0) for layer in layers]
        expected.append(torch.stack(pooled))
    expected = torch.stack(expected)
    torch.testing.assert_close(network.encode_tokens(token_ids), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        network.build_inference_encoder(torch.float32)(POSTS), expected, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(
        network.build_inference_encoder(torch.bfloat16)(POSTS), expected, atol=0.15, rtol=0
    )


def test_trignet_supports_factorized_embeddings(tmp_path, tiny_encoder):
    save_pretrained_encoder("electra", tmp_path / "electra", tiny_encoder)
    settings = TrigNetSettings(encoder=str(tmp_path / "electra"))
    network = TrigNet(settings, TASKS["types"](["a"]), [], None).eval()
    users = pa.array([POSTS.to_pylist()])
    expected = network(network.prepare(users)).detach()
    np.testing.assert_allclose(network.fast_path(torch.float32)(users).raw, expected, atol=1e-4)
    assert "widen_words.weight" in network.state_dict()  # the stored name of `word_projection`


def test_legacy_bert_checkpoint_loads(tmp_path, tiny_encoder):
    """The original checkpoints have the keys gamma and beta, and vocab.txt instead of tokenizer.json."""
    legacy = shutil.copytree(tiny_encoder, tmp_path / "legacy")
    weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weight.clone()
        for name, weight in load_file(tiny_encoder / "model.safetensors").items()
    }
    save_file(weights, legacy / "model.safetensors")
    token_ids = json.loads((legacy / "tokenizer.json").read_bytes())["model"]["vocab"]
    (legacy / "vocab.txt").write_text("\n".join(sorted(token_ids, key=token_ids.get)))
    (legacy / "tokenizer.json").unlink()
    expected = build_baseline(tiny_encoder, "traits").extract_features(POSTS)
    np.testing.assert_array_equal(build_baseline(legacy, "traits").extract_features(POSTS), expected)


def test_literal_special_token_is_tokenized_as_text(tiny_encoder):
    network = build_baseline(tiny_encoder)
    (token_ids,) = network.tokenize_posts(pa.array(["a [SEP] b"]))
    assert (token_ids == network.tokenizer.token_to_id("[SEP]")).sum() == 1


@pytest.mark.parametrize("task", ["traits", "types", "labels"])
@pytest.mark.parametrize("fine_tune", [False, True])
def test_baseline_fast_path_matches_forward(task, fine_tune, tiny_encoder):
    network = build_baseline(tiny_encoder, task, fine_tune=fine_tune)
    examples = pa.array([POSTS.to_pylist(), [""], ["rain", "sad"]]) if task == "types" else POSTS
    score = network.fast_path(torch.float32)
    outputs = score(examples)
    np.testing.assert_allclose(outputs.raw, network(network.prepare(examples)).detach(), atol=1e-5)
    np.testing.assert_allclose(score(examples[2:3]).raw, outputs.raw[2:3], atol=1e-5)
    assert network.is_linear != fine_tune
    if network.is_linear:
        np.testing.assert_allclose(network.extract_features(examples), outputs.vectors, atol=1e-6)


def test_activation_checkpointing_preserves_gradients(tiny_encoder, monkeypatch):
    monkeypatch.setitem(pooling._MAX_BATCH_TOKENS, "cpu", 10)
    gradients = []
    for max_batches in (1, 100):
        monkeypatch.setattr(pooling, "_MAX_BATCHES_WITHOUT_CHECKPOINTING", max_batches)
        network = build_baseline(tiny_encoder).train()
        network(network.prepare(POSTS)).sum().backward()
        gradients.append(network.encoder.position_table.grad)
    assert gradients[0].abs().max() > 0
    torch.testing.assert_close(*gradients)


def test_dropout_rescales_and_preserves_mean():
    torch.manual_seed(0)
    outputs = Dropout(0.2)(torch.ones(401, 251))
    assert outputs.unique().tolist() == [0, 1.25]
    assert outputs.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
def test_fine_tuned_encoder_loads_without_pretrained_files(model_type, tmp_path, tiny_encoder):
    encoder = tmp_path / model_type
    save_pretrained_encoder(model_type, encoder, tiny_encoder)
    network = build_baseline(encoder)
    assert network.get_parameter_groups()[1]["lr"] == network.settings.encoder_learning_rate
    network.save_files(tmp_path)
    expected, weights = network.fast_path(torch.float32)(POSTS).raw, network.state_dict()
    shutil.rmtree(encoder)
    loaded = build_baseline(encoder, directory=tmp_path)
    loaded.load_state_dict(weights)
    np.testing.assert_array_equal(loaded.fast_path(torch.float32)(POSTS).raw, expected)
    with pytest.raises(InputError, match="cannot be frozen"):
        build_baseline(encoder, directory=tmp_path, fine_tune=False)


def test_frozen_encoder_is_excluded_and_verified(tmp_path, tiny_encoder):
    encoder = shutil.copytree(tiny_encoder, tmp_path / "encoder")
    model = factories.save_tiny_model(tmp_path / "model", "m", "encoder", "traits", ["a"], encoder)
    assert set(load_file(model / "weights.safetensors")) == {"head.weight", "head.bias"}
    assert set(json.loads((model / "encoder.json").read_bytes())) == {
        "format_version",
        "name",
        "revision",
        "fingerprint",
    }
    fetch_encoder(model)
    weights = load_file(tiny_encoder / "model.safetensors")
    save_file({name: weight * 1.01 for name, weight in weights.items()}, encoder / "model.safetensors")
    for load in (fetch_encoder, load_model):
        with pytest.raises(InputError, match="not the one that this model was trained on"):
            load(model)
    shutil.rmtree(encoder)
    with pytest.raises(InputError, match="no encoder directory"):
        fetch_encoder(model)


@pytest.mark.parametrize(
    ("file_name", "corrupt_file", "message"),
    [
        ("model.safetensors", lambda file: file.unlink(), "no model.safetensors"),
        (
            "model.safetensors",
            lambda file: file.move(file.with_name("pytorch_model.bin")).write_text("?"),
            "corrupt",
        ),
        (
            "model.safetensors",
            lambda file: file.write_text("version https://git-lfs"),
            "not valid safetensors",
        ),
        ("model.safetensors", lambda file: save_file({"other": torch.ones(1)}, file), "do not match"),
        ("tokenizer.json", lambda file: file.write_text("{"), "Cannot read"),
        ("config.json", lambda file: file.write_text('{"model_type": "own", "auto_map": {}}'), "remote code"),
    ],
)
def test_invalid_encoder_raises_input_error(file_name, corrupt_file, message, tmp_path, tiny_encoder):
    corrupt_file(shutil.copytree(tiny_encoder, tmp_path / "encoder") / file_name)
    with pytest.raises(InputError, match=message):
        build_baseline(tmp_path / "encoder")


def test_fetch_imports_no_torch_and_scoring_no_transformers(tiny_models):
    script = """
import sys
from ray_persona.models.transformer.files import fetch_encoder
fetch_encoder(sys.argv[1])
assert "torch" not in sys.modules
import pyarrow as pa
from ray_persona.models.serialization import load_model
from ray_persona.inference.predictor import Predictor
Predictor(load_model(sys.argv[1])).predict(pa.array([["a post"]]))
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tiny_models["mbti"]], check=True)
