"""An output directory among the inputs is not read as input."""

import shutil

import pytest

from ray_persona.cli import main
from ray_persona.errors import InputError
from ray_persona.scoring.output import OutputDirectory
from ray_persona.training.output import CHECKPOINT_DIRECTORY
from tests.corpus.helpers import read_corpus, write_file

TEXTS = ["we watered the garden before the rain came", "they painted the fence after work"]


@pytest.fixture
def input_directory(tmp_path, score_in_process):
    """Create a corpus, and a finished output that contains text and an export."""
    rows = "".join(f"user{index},{text}\n" for index, text in enumerate(TEXTS))
    write_file(tmp_path / "input" / "corpus" / "posts.csv", "user,text\n" + rows)
    score_in_process(tmp_path / "input", tmp_path / "input" / "first", models=["big5"], keep=["text"])
    write_file(tmp_path / "input" / "first" / "users.csv", "user_id,score\nuser0,1\n")
    return tmp_path / "input"


def test_all_output_types_are_skipped(input_directory, score_in_process, tiny_models, monkeypatch, capsys):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputDirectory, "publish", raise_interrupt)
        score_in_process(input_directory, input_directory / "unfinished", models=["big5"])
    shutil.copytree(
        input_directory / "first", input_directory / "no-record", ignore=lambda *_: ["run.json", "users.csv"]
    )
    shutil.copytree(tiny_models["big5"], input_directory / "models" / "big5")
    write_file(input_directory / "training" / CHECKPOINT_DIRECTORY / "run.json", "{}")
    write_file(input_directory / "training" / "metrics.json", '{"dev": 1}')
    write_file(input_directory / "crossval" / "fold-1" / "run.json", '{"data": 1}')

    for pattern in ("", "*", "*/*", "**", "**/*", "**/*.*", "*/*.csv"):
        assert read_corpus(f"{input_directory}/{pattern}")["text"] == TEXTS, pattern
    assert read_corpus(sorted(input_directory.iterdir()))["text"] == TEXTS  # as the shell expands *
    assert score_in_process(input_directory, input_directory / "second", models=["big5"])["rows_read"] == 2
    assert main(["inspect", str(input_directory), "--no-timing"]) == 0
    assert "2 rows: 2 posts" in capsys.readouterr().out


@pytest.mark.parametrize("pattern", ["first/posts", "first/posts/*.parquet", "first/post*", "*/posts"])
def test_explicit_posts_table_is_read(input_directory, pattern):
    assert sorted(read_corpus(f"{input_directory}/{pattern}")["text"]) == sorted(TEXTS)


def test_output_as_only_input_is_rejected(input_directory):
    with pytest.raises(InputError, match=r"own output, in .*first'\. .*OUT/posts"):
        read_corpus(input_directory / "first")


@pytest.mark.parametrize("name", ["run.json", "config.json", "users/p.json", "fold-1/p.json"])
def test_input_named_like_output_is_read(tmp_path, name):
    write_file(tmp_path / "corpus" / name, '{"user": "a", "text": "hello"}')
    assert read_corpus(tmp_path)["text"] == ["hello"]
