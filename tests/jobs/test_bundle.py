"""The bundle that `submit` uploads, and its entrypoint. No cluster is started."""

import ast
import json
from pathlib import Path

import pytest

from ray_persona.cli import cluster_entrypoint, run
from ray_persona.errors import InputError
from ray_persona.jobs.bundle import JobBundle, write_bundle


@pytest.fixture(autouse=True)
def working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def build_bundle(commands, directory, variable_names=()):
    steps = [vars(step) for step in run.parse_steps(commands, {})]
    write_bundle(directory, Path(cluster_entrypoint.__file__), commands, steps, {}, variable_names)
    return JobBundle(directory / "job.json"), steps


def test_uploaded_lexicon_replaces_assignment(tmp_path):
    Path("liwc.dic").write_text("words")
    command = ["train", "trignet", "posts.csv", "-o", "new", "--set", "lexicon=liwc.dic", "--set", "epochs=1"]
    bundle, (step,) = build_bundle([command], tmp_path / "cluster")
    bundle.localize_steps([step])
    assert step["set"] == ["epochs=1", f'lexicon="{tmp_path}/cluster/files/0/liwc.dic"']


def test_uploaded_model_keeps_its_name(tmp_path):
    Path("words.dic").write_text("words")
    Path("lexicon").write_text("not the bundled lexicon")
    sources = ["mine=words.dic", "words.dic", "lexicon", "mood=someone/tiny@v2"]
    command = ["score", "posts.csv", "-o", "out", *(f"--model={source}" for source in sources)]
    bundle, (step,) = build_bundle([command], tmp_path / "cluster")
    bundle.localize_steps([step])
    uploaded_path = f"{tmp_path}/cluster/files/0/words.dic"
    assert step["model"] == [f"mine={uploaded_path}", uploaded_path, *sources[2:]]


def test_bundle_excludes_corpora_and_stale_outputs(tmp_path):
    contents = {
        "old/weights": "old",
        "old/.gitignore": "*",
        "new/weights": "stale",
        "posts.csv": "",
        "my.yaml": "lexicon: liwc.dic",
        "liwc.dic": "words",
    }
    for name, content in contents.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    commands = [
        ["train", "trignet", "posts.csv", "-o", "new", "--config", "my.yaml"],
        ["score", "posts.csv", "-o", "out", "--model", "old", "--model", "new", "--model", "big5"],
    ]
    bundle, (train_step, score_step) = build_bundle(commands, tmp_path / "cluster")
    bundle.localize_steps([train_step, score_step])

    uploaded = {file.name for file in (tmp_path / "cluster/files").rglob("*") if file.is_file()}
    assert uploaded == {"weights", "my.yaml", "liwc.dic"}
    assert Path(train_step["config"]).is_relative_to(tmp_path / "cluster")
    assert Path(json.loads(train_step["set"][0].removeprefix("lexicon="))).read_text() == "words"
    assert Path(score_step["model"][0], "weights").read_text() == "old"
    assert (score_step["model"][1:], score_step["inputs"]) == (["new", "big5"], ["posts.csv"])


def test_relative_output_requires_shared_directory(monkeypatch, tmp_path):
    (tmp_path / "laptop").mkdir()
    monkeypatch.chdir(tmp_path / "laptop")
    bundle, steps = build_bundle([["score", "s3://bucket/posts", "-o", "out"]], tmp_path / "cluster")
    (tmp_path / "laptop").rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=r"cannot write out\. Use object storage"):
        bundle.localize_steps(steps)


@pytest.mark.parametrize(
    ("name", "message"), [("KEY=hunter2", "only a variable's name"), ("UNSET_", "not set")]
)
def test_env_flag_requires_name_of_set_variable(tmp_path, name, message):
    with pytest.raises(InputError, match=message) as raised:
        build_bundle([["score", "a", "-o", "b"]], tmp_path, [name])
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("flags", [[], ["--pseudonymise"]])
def test_pseudonym_key_is_bundled_only_when_needed(monkeypatch, tmp_path, flags):
    monkeypatch.setenv("RAY_PERSONA_KEY", "hunter2")
    build_bundle([["score", "a", "-o", "b", *flags]], tmp_path)
    assert ("hunter2" in Path("job.json").read_text()) == bool(flags)


def test_entrypoint_reports_old_python_and_missing_libraries(monkeypatch):
    assert cluster_entrypoint.find_environment_error(["pyyaml", "scikit-learn"]) is None
    assert "lacks not-installed. Install" in cluster_entrypoint.find_environment_error(
        ["pyyaml", "not-installed"]
    )
    monkeypatch.setattr(cluster_entrypoint, "MIN_PYTHON_VERSION", (3, 99))
    assert "Python 3.99 or newer" in cluster_entrypoint.find_environment_error([])


def test_entrypoint_parses_on_python_3_10():
    ast.parse(Path(cluster_entrypoint.__file__).read_text(), feature_version=(3, 10))
