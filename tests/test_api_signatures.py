"""The Python API exposes each option as a typed keyword parameter, with the default of its flag."""

import inspect
import subprocess
import sys

import pytest

import ray_persona
from ray_persona import InputError
from ray_persona.corpus.options import LabelOptions, ReadOptions
from ray_persona.evaluation.options import EvaluateOptions
from ray_persona.runtime.session import RayOptions
from ray_persona.scoring.options import ScoreOptions
from ray_persona.text.languages import LanguageOptions
from ray_persona.training.options import CrossvalOptions, SettingsOptions, TrainOptions

OPTION_CLASSES = {
    "score": [ScoreOptions, ReadOptions, RayOptions],
    "train": [TrainOptions, SettingsOptions, ReadOptions, LabelOptions, RayOptions],
    "crossval": [CrossvalOptions, SettingsOptions, ReadOptions, LabelOptions, RayOptions],
    "evaluate": [EvaluateOptions, LanguageOptions, ReadOptions, LabelOptions],
}
FUNCTION_NAMES = [name for name in ray_persona.__all__ if name != "InputError"]


def get_signature(name):
    return inspect.signature(getattr(ray_persona, name))


@pytest.mark.parametrize(("name", "option_classes"), OPTION_CLASSES.items())
def test_keywords_match_option_fields(name, option_classes):
    defaults = {
        parameter.name: parameter.default
        for parameter in get_signature(name).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY and parameter.name != "progress"
    }
    assert set(defaults) == {field for options in option_classes for field in options.model_fields}
    for options in option_classes:
        # Compared after validation, which converts a default of None to an empty tuple.
        assert dict(options.from_arguments(defaults)) == dict(options.parse({}))


@pytest.mark.parametrize("name", [*OPTION_CLASSES, "load"])
def test_parameters_are_explicit_and_annotated(name):
    signature = get_signature(name)
    assert signature.return_annotation is not signature.empty
    for parameter in signature.parameters.values():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert parameter.annotation is not parameter.empty, parameter.name


@pytest.mark.parametrize("name", OPTION_CLASSES)
def test_unknown_keyword_names_nearest_option(name):
    with pytest.raises(InputError, match=r"'text_colum'.*'text_column'"):
        getattr(ray_persona, name)(text_colum="body")


def test_dir_lists_lazy_functions():
    assert set(FUNCTION_NAMES) <= set(dir(ray_persona))


def test_windows_error_precedes_posix_imports():
    script = """
import sys
sys.platform = "win32"
sys.modules["fcntl"] = sys.modules["resource"] = None
import ray_persona
for name in sys.argv[1:]:
    try:
        getattr(ray_persona, name)
    except ray_persona.InputError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script, *FUNCTION_NAMES], text=True, timeout=60)
    assert ["WSL" in line for line in output.splitlines()] == [True] * len(FUNCTION_NAMES)
