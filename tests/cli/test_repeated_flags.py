"""Flags that are given more than once."""

import argparse
from typing import Annotated

import pytest
from pydantic import Field

from ray_persona import cli
from ray_persona.cli.flags import add_flags, get_explicit_options
from ray_persona.cli.parser import COMMANDS, StrictParser, import_command, parse_arguments
from ray_persona.errors import InputError
from ray_persona.options.base import Options
from ray_persona.training.options import SettingsOptions

REQUIRED_ARGUMENTS = {
    "score": ["posts.csv", "-o", "out"],
    "inspect": ["posts.csv"],
    "report": ["out"],
    "export": ["out"],
    "compare": ["out"],
    "train": ["ngram", "labels.csv", "-o", "model"],
    "evaluate": ["big5", "labels.csv"],
    "crossval": ["ngram", "labels.csv"],
    "serve": [],
    "run": ["job.yaml"],
    "submit": ["job.yaml", "--address", "http://127.0.0.1:1"],
    "job": ["status", "--address", "http://127.0.0.1:1"],
}


def get_value_flags(command):
    parser = argparse.ArgumentParser()
    import_command(command).add_arguments(parser)
    return [action for action in parser._actions if action.option_strings and action.nargs != 0]


@pytest.mark.parametrize("command", sorted(set(COMMANDS) - {"report"}))
def test_repeated_flag_keeps_both_values_or_is_rejected(command):
    actions = get_value_flags(command)
    assert actions
    for action in actions:
        flag, values = action.option_strings[-1], list(action.choices or ["a=1", "b=2"])[:2]
        try:
            arguments = parse_arguments(
                [command, *REQUIRED_ARGUMENTS[command], flag, values[0], flag, values[1]]
            )
        except InputError as error:
            assert f"{flag} takes one value" in str(error)
        else:
            assert getattr(arguments, action.dest) == values, flag


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("score p.csv -o a --out=b", "-o/--out takes one value, but was given 'a' and 'b'."),
        ("inspect p.csv --precision auto --precision fp32", "given 'auto' and 'fp32'."),
        ("train ngram l.csv -o m --set epochs=1 --set epochs=2", "--set epochs takes one value"),
        ("score p.csv -o s3://id:hunter2@bucket/a -o b", "given 's3://bucket/a' and 'b'."),
    ],
)
def test_conflicting_values_exit_with_status_2(capsys, arguments, expected):
    assert cli.main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line


def test_identical_value_can_be_repeated():
    arguments = parse_arguments(["score", "p.csv", "-o", "a", "--out", "a", "--gpu", "--gpu"])
    assert (arguments.out, arguments.gpu) == ("a", True)


def test_flag_overrides_environment_variable(monkeypatch):
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "http://127.0.0.1:1")
    assert (
        parse_arguments(["job", "status", "--address", "http://127.0.0.1:2"]).address == "http://127.0.0.1:2"
    )


def test_set_overrides_config(tmp_path):
    config = tmp_path / "settings.yaml"
    config.write_text("epochs: 1\ndropout: 0.5")
    arguments = parse_arguments(["crossval", "ngram", "l.csv", "--config", str(config), "--set", "epochs=2"])
    settings = SettingsOptions.parse(get_explicit_options(arguments, SettingsOptions)).load_overrides()
    assert settings == {"epochs": 2, "dropout": 0.5}


@pytest.mark.parametrize(
    "annotation", [tuple[str, ...] | None, Annotated[tuple[str, ...], Field(min_length=1)] | None]
)
def test_optional_tuple_is_repeatable_flag(annotation):
    class TagOptions(Options):
        tag: annotation = None

    def parse_tags(*argv):
        parser = StrictParser()
        add_flags(parser, "tags", TagOptions)
        return TagOptions.parse(get_explicit_options(parser.parse_args(argv), TagOptions)).tag

    assert parse_tags() is None
    assert parse_tags("--tag", "en") == ("en",)
    assert parse_tags("--tag", "en", "--tag", "es") == ("en", "es")
