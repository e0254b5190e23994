"""Control characters, closed pipes and full disks, in any command."""

import errno
import logging
import os
import subprocess
import sys

import pytest

from ray_persona import cli
from ray_persona.cli import job, report
from ray_persona.errors import InputError
from ray_persona.storage.location import Location
from ray_persona.text.escaping import escape_control_characters
from tests.factories import make_posts_table

needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
DISK_FULL_MESSAGE = "ray-persona: The disk is full. Free some space, then run the same command again.\n"


@pytest.fixture
def output_directory(score_in_process, tmp_path):
    score_in_process(make_posts_table(users=3, posts_each=20), tmp_path / "out", models=["big5"])
    return tmp_path / "out"


@pytest.fixture
def closed_pipe():
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "w") as stream:
        yield stream


def run_cli(*arguments, stdout, stderr=subprocess.PIPE, unbuffered=""):
    command = [sys.executable, "-m", "ray_persona", *map(str, arguments)]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    return subprocess.run(command, stdout=stdout, stderr=stderr, env=environment, text=True, timeout=120)


def test_only_control_characters_are_escaped():
    assert escape_control_characters("\x1b[2J\r\n\x7f\x9b\u202e\u2066") == r"\x1b[2J\r\n\x7f\x9b\u202e\u2066"
    text = "año שלום 👩\u200d🔬 C:\\posts"
    assert escape_control_characters(text) == text


def test_errors_and_logs_are_escaped_by_line(monkeypatch, capsys):
    def raise_input_error(_):
        logging.getLogger("ray_persona.report").warning("a\x1b[2J\nb")
        raise InputError("c\x1b]0;title\x07\nd")

    monkeypatch.setattr(report, "run_command", raise_input_error)
    assert cli.main(["report", "out"]) == 2
    assert capsys.readouterr().err == "a\\x1b[2J\nb\nray-persona: c\\x1b]0;title\\x07\nd\n"


def test_usage_error_is_escaped(capsys):
    with pytest.raises(SystemExit):
        cli.main(["report", "out", "\x1b[2J"])
    assert capsys.readouterr().err.endswith("unrecognized arguments: \\x1b[2J\n")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_closed_stdout_is_not_an_error(tmp_path, closed_pipe, unbuffered):
    (tmp_path / "posts.csv").write_text("user_id,text\nu,The tomatoes finally ripened\n")
    result = run_cli(
        "inspect", tmp_path / "posts.csv", "--no-timing", stdout=closed_pipe, unbuffered=unbuffered
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_closed_pipes_skip_no_job_step(output_directory, tmp_path, closed_pipe):
    steps = [f"export {output_directory} --table {table}" for table in ("users", "posts")]
    (tmp_path / "job.yaml").write_text(f"steps: {steps}")
    result = run_cli("run", tmp_path / "job.yaml", stdout=closed_pipe, stderr=closed_pipe, unbuffered="1")
    assert result.returncode == 0
    assert sorted(path.name for path in output_directory.glob("*.csv")) == ["posts.csv", "users.csv"]


def test_following_log_stops_on_closed_pipe(monkeypatch, capsys, closed_pipe):
    class MockJobClient:
        def follow_log(self, _, on_line):
            on_line(f"{job.STDOUT_PREFIX}first line")
            pytest.fail("the log is still followed")

    monkeypatch.setattr(job, "run_command", lambda arguments: job.follow_job(MockJobClient(), arguments.id))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed_pipe)
        assert cli.main(["job", "log", "1", "--follow", "--address", "http://127.0.0.1:1"]) == 141
    assert capsys.readouterr().err == ""


@needs_full_device
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_stdout_on_full_disk_prints_one_message(unbuffered):
    with open("/dev/full", "w") as full_device:
        result = run_cli("--help", stdout=full_device, unbuffered=unbuffered)
    assert (result.returncode, result.stderr) == (1, DISK_FULL_MESSAGE)


@needs_full_device
@pytest.mark.parametrize(("command", "file_name"), [("export", "users.csv"), ("report", "report.html")])
def test_full_disk_keeps_previous_file(output_directory, monkeypatch, capsys, command, file_name):
    assert cli.main([command, str(output_directory)]) == 0
    expected = (output_directory / file_name).read_bytes()
    paths = sorted(output_directory.rglob("*"))
    capsys.readouterr()
    truediv = Location.__truediv__

    def link_partial_file_to_full_device(directory, name):
        file = truediv(directory, name)
        if name.endswith(".partial"):
            os.symlink("/dev/full", file.path)
        return file

    monkeypatch.setattr(Location, "__truediv__", link_partial_file_to_full_device)
    assert cli.main([command, str(output_directory)]) == 1
    assert capsys.readouterr() == ("", DISK_FULL_MESSAGE)
    assert (output_directory / file_name).read_bytes() == expected
    assert sorted(output_directory.rglob("*")) == paths


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.EDQUOT, "quota"), DISK_FULL_MESSAGE),
        (Exception("I/O error: No space left on device (os error 28)"), DISK_FULL_MESSAGE),
        (OSError(errno.EROFS, "Read-only", "out"), f"ray-persona: [Errno {errno.EROFS}] Read-only: 'out'\n"),
    ],
)
def test_other_write_errors_print_one_message(monkeypatch, capsys, error, expected):
    def raise_error(_):
        raise error

    monkeypatch.setattr(report, "run_command", raise_error)
    assert cli.main(["report", "out"]) == 1
    assert capsys.readouterr().err == expected


def test_unexpected_error_propagates(monkeypatch):
    monkeypatch.setattr(report, "run_command", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli.main(["report", "out"])
