"""The Python signatures of `train`, `crossval` and `evaluate`, up to the start of Ray."""

import inspect

import pytest

import ray_persona
from ray_persona.corpus.options import LabelOptions, ReadOptions
from ray_persona.errors import InputError
from ray_persona.evaluation.options import EvaluateOptions
from ray_persona.runtime.session import RayOptions
from ray_persona.text.languages import LanguageOptions
from ray_persona.training import api
from ray_persona.training.options import CrossvalOptions, SettingsOptions, TrainOptions
from tests.training.helpers import make_labelled_table, write_table

OPTION_CLASSES = {
    "train": [TrainOptions, SettingsOptions, LabelOptions, ReadOptions, RayOptions],
    "crossval": [CrossvalOptions, SettingsOptions, LabelOptions, ReadOptions, RayOptions],
    "evaluate": [EvaluateOptions, LanguageOptions, LabelOptions, ReadOptions],
}


@pytest.fixture
def build_recipe(tmp_path, monkeypatch):
    """Call `train` up to the point where it would start Ray, and return its recipe."""
    path = write_table(make_labelled_table("labels"), tmp_path / "data.parquet")
    monkeypatch.setattr(api, "_run_training", lambda plan, *_: plan.recipe)
    return lambda **options: ray_persona.train("su4mlc", path, tmp_path / "model", **options)


@pytest.mark.parametrize("name", OPTION_CLASSES)
def test_signature_matches_option_classes(name):
    function = getattr(ray_persona, name)
    parameters = inspect.signature(function).parameters.values()
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.kind == parameter.KEYWORD_ONLY and parameter.name != "progress"
    }
    assert defaults == {
        key: field.default for options in OPTION_CLASSES[name] for key, field in options.model_fields.items()
    }
    for parameter in parameters:
        assert parameter.annotation is not parameter.empty
        assert f"\n    {parameter.name}: " in inspect.getdoc(function)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("train", ["ngram", "a.csv", "out"]), ("crossval", ["ngram", "a.csv"]), ("evaluate", ["big5", "a.csv"])],
)
def test_unknown_keyword_suggests_nearest(name, arguments):
    with pytest.raises(InputError, match="nearest is 'text_column'"):
        getattr(ray_persona, name)(*arguments, text_colum="body")


def test_set_accepts_dict(build_recipe):
    settings = build_recipe(set={"epochs": 7, "languages": ["no"]}).settings
    assert (settings.epochs, settings.languages) == (7, ("no",))


@pytest.mark.parametrize("parameter", ["init", "teacher"])
def test_accepts_loaded_model(parameter, build_recipe, tiny_models):
    scorer = ray_persona.load(tiny_models["emotion"])
    identity = build_recipe(**{parameter: scorer}).compute_identity()
    assert identity["teachers or --init"] == [scorer.configs[0].fingerprint]
    assert identity == build_recipe(**{parameter: tiny_models["emotion"]}).compute_identity()


def test_init_rejects_scorer_with_several_models(build_recipe, tiny_models):
    with pytest.raises(InputError, match="init must be one model, got 2"):
        build_recipe(init=ray_persona.load([tiny_models["emotion"], tiny_models["big5"]]))
