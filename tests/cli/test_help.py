"""Start-up: signatures, lazy imports and the platform check."""

import inspect
import subprocess
import sys

import ray_persona
from ray_persona import cli
from ray_persona.cli.parser import COMMANDS


def test_public_functions_have_signatures():
    for name in set(ray_persona.__all__) - {"InputError"}:
        assert inspect.signature(getattr(ray_persona, name)).parameters, name


def test_help_imports_neither_torch_nor_ray():
    code = """
import contextlib, sys, ray_persona.cli

for command in [[], *([name] for name in ray_persona.cli.parser.COMMANDS)]:
    with contextlib.suppress(SystemExit):
        ray_persona.cli.main([*command, "--help"])
    assert not {"torch", "ray"} & set(sys.modules), command
"""
    stdout = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert stdout.count("usage:") == 1 + len(COMMANDS)


def test_windows_gets_one_message_that_points_to_wsl(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        exit_status = cli.main(["score", "posts.csv", "-o", "out"])
    (line,) = capsys.readouterr().err.splitlines()
    assert exit_status == 2
    assert "WSL" in line
