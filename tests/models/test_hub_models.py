"""Models by Hub name, through the real client and a stub server on loopback."""

import json

import pytest
from huggingface_hub import constants

import ray_persona
from ray_persona.errors import InputError
from ray_persona.models import sources
from ray_persona.models.config import read_config, resolve_model_source
from tests.factories import make_posts_table
from tests.models.classifiers import pickle_weights, save_tiny_classifier
from tests.models.hub_stub import REPOSITORY, read_files, serve_hub

FIRST_COMMIT, SECOND_COMMIT = "a" * 40, "b" * 40
TEXTS = ["I love this garden", "a bad night"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_tiny_classifier(tmp_path_factory.mktemp("hub") / "tiny")


@pytest.fixture
def hub(classifier, tmp_path):
    unused_files = {"pytorch_model.bin": b"unused", "modeling.py": b"unused", "tf_model.h5": b"unused"}
    with serve_hub({FIRST_COMMIT: read_files(classifier) | unused_files}, tmp_path / "cache") as server:
        yield server


def list_downloaded_files(hub):
    return {path.rpartition("/")[2] for path in hub.request_paths if "/resolve/" in path}


def test_only_config_tokenizer_and_safetensors_are_downloaded(hub, classifier):
    assert ray_persona.load(REPOSITORY).predict(TEXTS) == ray_persona.load(classifier).predict(TEXTS)
    assert list_downloaded_files(hub) == set(read_files(classifier))


def test_pickled_weights_are_downloaded_if_there_are_no_others(hub, classifier, tmp_path):
    pickle_weights(save_tiny_classifier(tmp_path / "pickled"))
    hub.commits = {FIRST_COMMIT: read_files(tmp_path / "pickled")}
    assert ray_persona.load(REPOSITORY).predict(TEXTS) == ray_persona.load(classifier).predict(TEXTS)


def test_resolved_source_keeps_its_commit_on_another_node(hub, classifier, tmp_path, monkeypatch):
    source = resolve_model_source(f"mood={REPOSITORY}")
    assert source == f"mood={REPOSITORY}@{FIRST_COMMIT}"
    hub.commits[SECOND_COMMIT] = read_files(save_tiny_classifier(tmp_path / "newer", labels=["no", "yes"]))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "other cache"))
    assert read_config(source) == read_config(f"mood={classifier}")
    assert read_config(REPOSITORY).targets == ["no", "yes"]


def test_cached_model_loads_offline(hub, monkeypatch):
    expected = read_config(REPOSITORY)
    sources._download_model.cache_clear()
    hub.request_paths.clear()
    assert read_config(f"{REPOSITORY}@{FIRST_COMMIT}") == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_config(REPOSITORY) == expected
    assert hub.request_paths == []


def test_run_records_commit(hub, score_in_process, output_directory):
    record = score_in_process(make_posts_table(2), output_directory, model=[REPOSITORY])
    model = record["models"]["tiny"]
    assert (model["source"], model["revision"]) == (f"{REPOSITORY}@{FIRST_COMMIT}", FIRST_COMMIT)


def test_trained_model_loads_by_name(hub, tiny_models):
    hub.commits = {FIRST_COMMIT: read_files(tiny_models["emotion"])}
    from_hub, from_directory = ray_persona.load(REPOSITORY), ray_persona.load(tiny_models["emotion"])
    assert from_hub.configs == from_directory.configs
    assert from_hub.predict(TEXTS) == from_directory.predict(TEXTS)


def test_unsuitable_model_is_refused_before_weights_are_downloaded(hub):
    config = {"model_type": "bert", "architectures": ["BertModel"]}
    hub.commits[FIRST_COMMIT]["config.json"] = json.dumps(config).encode()
    with pytest.raises(InputError, match="someone/tiny is not a sequence classifier"):
        read_config(REPOSITORY)
    assert list_downloaded_files(hub) == {"config.json"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("someone/other", r"no model someone/other.*HF_TOKEN"),
        (f"{REPOSITORY}@v9", "no revision v9"),
        (REPOSITORY, r"is gated\. Request access"),
    ],
)
def test_inaccessible_model_is_refused_before_ray_starts(hub, source, message, output_directory, monkeypatch):
    monkeypatch.setattr("ray_persona.scoring.api.start_session", lambda *_: pytest.fail("Ray was started"))
    hub.is_gated = True
    with pytest.raises(InputError, match=message):
        ray_persona.score(make_posts_table(1), output_directory, model=source)


def test_repository_without_config_is_refused(hub):
    hub.commits = {FIRST_COMMIT: {"weights.gguf": b"unused"}}
    with pytest.raises(InputError, match=r"no valid config\.json"):
        read_config(REPOSITORY)
