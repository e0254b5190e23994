"""Training and evaluating the task `classes`, from the public calls."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import ray_persona
from ray_persona.cli import main
from ray_persona.errors import InputError, RunError
from ray_persona.models.config import read_config
from ray_persona.tasks import Classes
from ray_persona.training.checkpoint import TrainerState
from ray_persona.training.linear import _fit_all_targets
from tests.factories import get_tiny_settings
from tests.training.helpers import LocalWorkerGroup, make_labelled_table, write_table

pytestmark = pytest.mark.usefixtures("local_workers")

CLASSES = ["anger", "joy", "sadness"]
NEURAL_SETTINGS = {"epochs": 4, "batch_size": 16, "learning_rate": 0.02}
SETTINGS = {
    "ngram": {},
    "su4mlc": NEURAL_SETTINGS,
    "c2w2s4pt": NEURAL_SETTINGS | {"epochs": 6, "dropout": 0},
    "encoder": NEURAL_SETTINGS | {"encoder_learning_rate": 0.005},
}


@pytest.mark.parametrize("architecture", SETTINGS)
def test_model_predicts_exactly_one_class(architecture, tiny_encoder, tmp_path):
    directory, test_frame = tmp_path / "mood", make_labelled_table("classes", people=8, seed=1)
    settings = get_tiny_settings(architecture, tiny_encoder) | SETTINGS[architecture]
    ray_persona.train(architecture, make_labelled_table("classes"), directory, set=settings)
    predictions = ray_persona.load(directory, "fp32").predict(test_frame["text"].tolist()).to_pandas()
    assert list(predictions) == [f"mood_{name}" for name in [*CLASSES, "label"]]
    scores = predictions.drop(columns="mood_label")
    assert scores.sum(axis=1).to_numpy() == pytest.approx(1, abs=1e-5)
    assert (scores.idxmax(axis=1) == "mood_" + predictions["mood_label"]).all()

    result = ray_persona.evaluate(directory, test_frame, precision="fp32", keep_repeats=True, record="Test")
    accuracy = (predictions["mood_label"] == test_frame["label"]).mean()
    assert result["metrics"]["accuracy"]["value"] == pytest.approx(accuracy, abs=1e-5) and accuracy > 0.8
    expected_matrix = pd.crosstab(test_frame["label"], predictions["mood_label"]).to_dict("index")
    assert result["confusion_matrix"] == expected_matrix
    card = (directory / "README.md").read_text()
    assert "| joy | {anger} | {joy} | {sadness} |".format(**expected_matrix["joy"]) in card
    assert str(tiny_encoder) not in card


@pytest.mark.parametrize("tasks", [("labels", "classes"), ("classes", "labels")])
def test_checkpoint_of_another_task_is_not_resumed(tasks, tmp_path, monkeypatch):
    def interrupt_after_checkpoint(self, runs, progress):
        runs[0].checkpoint_store.save(TrainerState(), {})
        raise RunError("interrupted")

    monkeypatch.setattr(LocalWorkerGroup, "train", interrupt_after_checkpoint)
    path = write_table(make_labelled_table("classes", people=10), tmp_path / "data.parquet")
    with pytest.raises(RunError):
        ray_persona.train("su4mlc", path, tmp_path / "mood", task=tasks[0])
    with pytest.raises(InputError, match="unfinished run that differs in: targets\\."):
        ray_persona.train("su4mlc", path, tmp_path / "mood", task=tasks[1])


def test_linear_solver_matches_scikit_learn():
    rng = np.random.default_rng(0)
    features, weights = rng.normal(size=(300, 4)), rng.uniform(0.5, 2, 300)
    classes = (features[:, :3] + rng.gumbel(size=(300, 3))).argmax(axis=1)
    parameters = _fit_all_targets(
        features, np.eye(3)[classes], weights, 40, Classes(CLASSES), np.zeros((3, 5))
    )
    expected = LogisticRegression(alpha=10).fit(features, classes, weights)
    assert parameters[:, :-1] == pytest.approx(expected.coef_, abs=0.01)


def test_crossval_pools_the_confusion_matrix(tmp_path, capsys):
    frame = make_labelled_table("classes")
    path = write_table(frame, tmp_path / "data.parquet")
    assert main(["crossval", "ngram", path, "--folds", "2", "--keep-repeats", "--set", "penalty=1"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["joy", "0", str((frame["label"] == "joy").sum()), "0"] in rows


def test_init_from_a_multi_label_model(tiny_models, tmp_path):
    frame = make_labelled_table("classes", people=10)
    ray_persona.train("su4mlc", frame, tmp_path, name="mood", init=tiny_models["emotion"], set={"epochs": 1})
    assert (read_config(tmp_path).task, read_config(tmp_path).targets) == ("classes", CLASSES)


def test_label_set_decoding_is_refused(tmp_path):
    with pytest.raises(InputError, match="decode=beam generates a set"):
        ray_persona.train("su4mlc", make_labelled_table("classes"), tmp_path, set={"decode": "beam"})


def test_card_command_repeats_the_run_without_private_values(tmp_path):
    path = write_table(make_labelled_table("classes"), tmp_path / "secret.parquet")
    (users_file := tmp_path / "secret.txt").write_text("\n".join(f"writer0x{index}" for index in range(30)))
    (config_file := tmp_path / "secret.yaml").write_text("penalty: 2\nlanguages: [en]\nepochs: 10")
    options = {"where": "user_id!=writer0x3", "only_users": users_file, "config": config_file, "sample": 0.9}
    record = ray_persona.train("ngram", path, tmp_path / "first", keep_repeats=True, **options)
    card = (tmp_path / "first" / "README.md").read_text()
    assert "ray-persona train ngram DATA" in card
    assert not [text for text in ("secret", "writer0x", str(tmp_path), "epochs") if text in card]

    values = {"DATA": path, "MODEL": tmp_path / "second", "USERS_FILE": users_file}
    values["user_id!=VALUE"] = options["where"]
    assert main([str(values.get(word, word)) for group in record["command"] for word in group][1:]) == 0
    assert read_config(tmp_path / "second").fingerprint == read_config(tmp_path / "first").fingerprint
