"""Classifiers in the format of `transformers`, against `transformers.pipeline`."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

import ray_persona
from ray_persona.errors import InputError
from ray_persona.models.classifier.backends import AutoModelBackend, BertBackend
from ray_persona.models.config import locate_model, read_config, resolve_model_source
from ray_persona.models.serialization import load_model
from ray_persona.models.transformer.auto_model import AutoModelEncoder
from tests.integration.serve.harness import make_body
from tests.models.classifiers import MAX_TOKENS, pickle_weights, save_tiny_classifier, update_config
from tests.runtime.serve.service import InProcessService

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODEL_INPUTS = {  # by post
    "I love this garden!": "I love this garden!",
    "I hate this garden!": "I hate this garden!",
    "good": "good",
    "@bob_1: we think  it is bad &amp; old https://example.org/a": "@user: we think it is bad & old http",
    "My INFJ friend is never tired @ work": "My INFJ friend is never tired @ work",
}
POSTS = list(MODEL_INPUTS)


def run_pipeline(source, texts):
    """Return the scores [texts, labels] of `transformers.pipeline`."""
    from transformers import pipeline

    classify = pipeline("text-classification", str(source), device="cpu")
    labels = list(classify.model.config.id2label.values())
    rows = [{item["label"]: item["score"] for item in row} for row in classify(list(texts), top_k=None)]
    return np.array([[row[label] for label in labels] for row in rows])


def to_scores(rows, config):
    return np.array([[row[name] for name in config.score_columns] for row in rows])


def predict_scores(source, texts, precision="fp32"):
    scorer = ray_persona.load(source, precision)
    return to_scores(scorer.predict(texts).to_pylist(), scorer.configs[0])


def assert_all_interfaces_match_pipeline(source, directory, score_in_process, output_directory):
    expected, config = run_pipeline(directory, MODEL_INPUTS.values()), read_config(source)
    table = pa.table({"user_id": ["u"] * len(POSTS), "post_id": list("abcde"), "text": POSTS})
    score_in_process(table, output_directory, model=[source], languages="any")
    for rows in (
        pq.read_table(output_directory / "posts").sort_by("post_id").to_pylist(),
        InProcessService([source], languages="any").post("/v1/score", make_body(POSTS)).json()["posts"],
        ray_persona.load(source, "fp32", languages="any").predict(POSTS).to_pylist(),
    ):
        np.testing.assert_allclose(to_scores(rows, config), expected, atol=1e-4)
        assert [row["mood_label"] for row in rows] == [config.targets[i] for i in expected.argmax(axis=1)]
    assert np.ptp(expected, axis=0).max() > 0.01  # the scores depend on the text


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_tiny_classifier(tmp_path_factory.mktemp("classifier") / "Tiny-Mood.v2")


@pytest.fixture
def directory(classifier, tmp_path):
    return shutil.copytree(classifier, tmp_path / "copy")


@pytest.mark.parametrize(
    ("model_type", "settings", "backend_class"),
    [
        ("bert", {}, BertBackend),
        ("distilbert", {}, BertBackend),
        ("roberta", {}, BertBackend),
        ("xlm-roberta", {}, BertBackend),
        ("roberta", {"hidden_act": "relu"}, AutoModelBackend),
        ("deberta-v2", {"relative_attention": True, "pooler_hidden_size": 24}, AutoModelBackend),
        ("modernbert", {"cls_token_id": 2, "sep_token_id": 3}, AutoModelBackend),
        ("gpt2", {}, AutoModelBackend),
    ],
)
def test_scores_match_pipeline(model_type, settings, backend_class, score_in_process, tmp_path):
    directory = save_tiny_classifier(tmp_path / "model", model_type, **settings)
    assert_all_interfaces_match_pipeline(f"mood={directory}", directory, score_in_process, tmp_path / "out")
    network = load_model(directory).network
    assert (type(network.backend), network.tokenizer.max_tokens) == (backend_class, MAX_TOKENS)
    texts = [*POSTS, "</s> [SEP] <pad>", "x" * 300, "\u200d"]
    np.testing.assert_allclose(
        predict_scores(directory, texts, "bf16"), predict_scores(directory, texts), atol=0.1
    )


@pytest.mark.slow
def test_published_model_matches_pipeline(score_in_process, tmp_path):
    source = resolve_model_source(f"mood={SST2}")
    directory = locate_model(source).path
    assert_all_interfaces_match_pipeline(source, directory, score_in_process, tmp_path)
    assert read_config(source).languages == ["en"]


@pytest.mark.parametrize(
    ("problem_type", "labels", "expected_columns"),
    [
        ("multi_label_classification", ["Joy", "fear"], ["m_joy", "m_fear", "m_labels"]),
        ("regression", ["valence", "arousal"], ["m_valence", "m_arousal"]),
        (None, ["toxic"], ["m_toxic", "m_labels"]),
        (None, ["label", "Yes", "yes"], ["m_label_0", "m_yes_1", "m_yes_2", "m_label"]),
    ],
)
def test_problem_type_selects_link_function(problem_type, labels, expected_columns, tmp_path):
    directory = save_tiny_classifier(tmp_path / "m", labels=labels, problem_type=problem_type)
    assert ray_persona.load(directory).predict(POSTS).column_names == expected_columns
    expected = run_pipeline(directory, MODEL_INPUTS.values())
    np.testing.assert_allclose(predict_scores(directory, POSTS), expected, atol=1e-4)


def test_default_name_is_directory_name_in_snake_case(classifier):
    assert read_config(classifier).score_columns[::2] == ["tiny_mood_v2_negative", "tiny_mood_v2_very_good"]


def test_post_within_token_limit_is_not_split(classifier):
    text = " ".join(["tomorrow", "because"] * (MAX_TOKENS // 2 - 1))
    np.testing.assert_allclose(
        predict_scores(classifier, [text]), run_pipeline(classifier, [text]), atol=1e-4
    )


def test_long_post_is_weighted_mean_of_its_windows(classifier):
    from transformers import AutoTokenizer

    text = " ".join(["happy morning."] * 30 + ["x1!?"] * 30 + ["sad"] * 50)
    windows = load_model(classifier).network.tokenizer.split_into_windows(pa.array([text]))[0].to_pylist()
    assert " ".join(windows) == text
    assert max(map(len, AutoTokenizer.from_pretrained(classifier)(windows)["input_ids"])) <= MAX_TOKENS
    expected = np.average(run_pipeline(classifier, windows), axis=0, weights=[*map(len, windows)])
    np.testing.assert_allclose(predict_scores(classifier, ["good", text, "bad"])[1], expected, atol=1e-4)


@pytest.mark.parametrize("activation", ["gelu", "relu"])  # one for each backend
def test_pickled_weights_are_loaded_without_running_code(directory, activation, tmp_path):
    class DirectoryMaker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    update_config(directory, hidden_act=activation)
    expected = predict_scores(directory, POSTS)
    pickle_weights(directory)
    np.testing.assert_allclose(predict_scores(directory, POSTS), expected, atol=1e-6)
    torch.save({"classifier.weight": DirectoryMaker()}, directory / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"other than tensors|UnpicklingError"):
        ray_persona.load(directory)
    assert not (tmp_path / "executed").exists()


def test_kernel_named_in_config_is_ignored(directory):
    update_config(directory, hidden_act="relu", attn_implementation="someone/kernel")
    update_config(directory, _attn_implementation_internal="someone/kernel")
    model = load_model(directory).network.backend.model
    assert (model.config._attn_implementation, model.use_kernels) == ("sdpa", False)
    config = json.loads((directory / "config.json").read_text())
    for pretrained_directory in (directory, None):  # None is a fine-tuned encoder in a model directory
        assert AutoModelEncoder(config, pretrained_directory).model.config._attn_implementation == "sdpa"


def remove_weights(directory, prefix):
    weights = load_file(directory / "model.safetensors")
    save_file(
        {key: weights[key].clone() for key in weights if not key.startswith(prefix)},
        directory / "model.safetensors",
    )


@pytest.mark.parametrize(
    ("modify_directory", "message"),
    [
        (lambda path: update_config(path, architectures=["BertForMaskedLM"]), "not a sequence classifier"),
        (lambda path: update_config(path, model_type="own"), "no code from a model is run"),
        (
            lambda path: update_config(
                path, architectures=["OwnSequenceClassification"], auto_map={"a": "b"}
            ),
            "no code from a model is run",
        ),
        (lambda path: update_config(path, quantization_config={"bits": 4}), "quantized"),
        (lambda path: update_config(path, id2label={"1": "a", "2": "b"}), "invalid id2label"),
        (lambda path: (path / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda path: (path / "model.safetensors").write_text("version https://git-lfs"), "not valid"),
        (lambda path: (path / "tokenizer.json").unlink(), "no tokenizer.json"),
        (lambda path: remove_weights(path, "classifier"), "no weights for its classification head"),
    ],
)
def test_unsuitable_model_is_refused_by_its_config(directory, modify_directory, message):
    modify_directory(directory)
    with pytest.raises(InputError, match=message):
        read_config(directory)


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_missing_tensor_is_not_initialized_randomly(directory, activation):
    update_config(directory, hidden_act=activation)
    remove_weights(directory, "bert.pooler")
    with pytest.raises(InputError, match=r"no tensor 'bert\.pooler"):
        ray_persona.load(directory)


@pytest.mark.parametrize(
    ("front_matter", "expected"),
    [
        ("language: en-US", ["en"]),
        ("language:\n- no\n- de\n- code", ["de", "no"]),
        ("language: [multilingual, en]", []),
        ("license: mit", []),
        ("language: [", []),
    ],
)
def test_languages_come_from_card(directory, front_matter, expected):
    (directory / "README.md").write_text(f"---\n{front_matter}\n---\n# Card\nlanguage: fr\n")
    assert read_config(directory).languages == expected


def test_fingerprint_depends_on_weights_and_not_on_path(classifier, directory):
    fingerprint = read_config(f"m={classifier}").fingerprint
    assert read_config(f"m={directory}").fingerprint == fingerprint
    remove_weights(directory, "bert.pooler")
    assert read_config(f"m={directory}").fingerprint != fingerprint


def test_reading_config_imports_no_torch(classifier):
    script = """
import sys
from ray_persona.inference.api import read_configs
read_configs([sys.argv[1], "lexicon"])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, classifier], check=True)
