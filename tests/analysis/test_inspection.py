"""The findings of `inspect`, through the command line."""

import json
import subprocess
import sys

import pytest

from ray_persona.cli import main
from tests.corpus.helpers import COMPRESSORS, to_json_lines, write_file
from tests.factories import make_posts_table


def run_inspect(capsys, *arguments):
    assert main(["inspect", *map(str, arguments)]) == 0
    return capsys.readouterr().out


@pytest.fixture
def small_file(tmp_path):
    rows = "a\x1b[2J,Hi @bo see https://example.org\nb,\nc,same\nc,same\n"
    return write_file(tmp_path / "posts.csv", "Author,Body\n" + rows)


def test_small_input_is_counted_exactly(small_file, capsys):
    stdout = run_inspect(capsys, small_file, "--no-timing")
    for expected in (
        "posts.csv: csv",
        "user  Author",
        "4 rows: 2 posts by 2 users",
        "Hi @ see ^",
        "row 2 of",
    ):
        assert expected in stdout
    assert "\x1b" not in stdout
    summary = json.loads(run_inspect(capsys, small_file, "--no-timing", "--json"))
    assert {reason: entry["share"] for reason, entry in summary["rejected"].items()} == {
        "no_text": 0.25,
        "repeat": 0.25,
    }


def test_large_input_is_sampled_throughout(tmp_path, capsys):
    valid_line = to_json_lines({"user": "a", "text": "word " * 30})
    invalid_line = '{"user": ' + "x" * 168 + "\n"
    file = write_file(tmp_path / "posts.jsonl", valid_line * 45_000 + invalid_line * 15_000)
    summary = json.loads(run_inspect(capsys, file, "--no-timing", "--json", "--keep-repeats"))
    assert summary["rows_sampled"] < 30_000
    assert summary["rows"] == pytest.approx(60_000, rel=0.05)
    assert summary["rejected"]["unparseable"]["share"] == pytest.approx(0.25, abs=0.05)
    assert "--max-unparseable" in summary["refusals"][0]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_row_count_is_estimated(tmp_path, capsys, suffix):
    unused_fields = dict.fromkeys(f"field{index}" for index in range(40))
    posts = make_posts_table(40, 100).select(["user_id", "text"]).to_pylist()
    data = COMPRESSORS[suffix](to_json_lines(*(post | unused_fields for post in posts)).encode())
    summary = json.loads(
        run_inspect(capsys, write_file(tmp_path / "posts", data * 30), "--no-timing", "--json")
    )
    assert summary["rows"] == pytest.approx(120_000, rel=0.35)


def test_input_errors_of_score_are_reported(tmp_path, capsys):
    assert "--no-users" in run_inspect(capsys, write_file(tmp_path / "p.csv", "text\nhello\n"), "--no-timing")


def test_scoring_time_covers_each_model(small_file, capsys, tiny_models):
    models = [str(tiny_models[name]) for name in ("big5", "mbti")]
    summary = json.loads(run_inspect(capsys, small_file, "--json", *(f"--model={model}" for model in models)))
    assert list(summary["scoring"]["core_seconds"]) == ["reading", *models]
    assert "Scoring takes about" in run_inspect(capsys, small_file, "--model", models[0])


def test_inspect_does_not_import_ray(small_file):
    code = (
        "import sys; from ray_persona.cli import main; sys.exit(main(sys.argv[1:]) or 'ray' in sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", code, "inspect", small_file, "--no-timing"], check=True, capture_output=True
    )
