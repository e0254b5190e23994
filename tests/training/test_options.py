"""`--config` and `--set`."""

import pytest

from ray_persona.errors import InputError
from ray_persona.training.options import SettingsOptions
from ray_persona.training.recipe import resolve_settings


@pytest.mark.parametrize("value", [("epochs=7",), ["epochs=7", "epochs=7"], "epochs=7", {"epochs": 7}])
def test_set_overrides_config_file(value, tmp_path):
    (config := tmp_path / "settings.yaml").write_text("epochs: 4\nlearning_rate: 1e-3\n")
    settings = resolve_settings("su4mlc", SettingsOptions(config=config, set=value).load_overrides(), None)
    assert (settings.epochs, settings.learning_rate) == (7, 0.001)


def test_dict_values_are_not_parsed_as_yaml():
    values = {"languages": ["no"], "encoder": "a: b", "lexicon": "null", "clip_norm": None}
    assert SettingsOptions(set=values).load_overrides() == values


def test_unknown_setting_suggests_nearest():
    with pytest.raises(InputError, match="nearest is 'hidden_size'"):
        resolve_settings("su4mlc", {"hiden_size": 3}, None)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (["epochs=1", "epochs=2"], "--set epochs takes one value"),
        (["type_mix={INTP: 1, INTP: 2}"], "--set type_mix has the key 'INTP' twice"),
        (["epochs"], "--set epochs has no value"),
        ([{"epochs": 1}], "expected a dict of settings"),
    ],
)
def test_rejects_invalid_set(value, message):
    with pytest.raises(InputError, match=message):
        SettingsOptions.parse({"set": value}).load_overrides()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epochs: 1\nseed: 0\nepochs: 2\n", "the key 'epochs' twice, on lines 1 and 3"),
        ("epochs: [", "is not valid YAML"),
        ("- epochs", "is not a YAML mapping"),
    ],
)
def test_rejects_invalid_config_file(content, message, tmp_path):
    (config := tmp_path / "settings.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        SettingsOptions(config=config).load_overrides()
