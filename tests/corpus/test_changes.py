"""Detection of input files that change during a run."""

import os
import time

import pandas as pd
import pytest

from ray_persona.corpus.labels.corpus import open_labelled_corpus
from ray_persona.corpus.options import ReadOptions
from ray_persona.corpus.reading import open_corpus
from ray_persona.errors import InputError
from ray_persona.scoring.sources import FileSource
from ray_persona.storage.location import Location
from tests.corpus.helpers import read_all_splits, write_file
from tests.s3 import s3  # noqa: F401

CTIME_RESOLUTION_SECONDS = 0.02


def append_bytes(path):
    with path.open("ab") as stream:
        stream.write(b"late,row,1\n")


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def delete_file(path):
    path.unlink()


def replace_preserving_metadata(path):
    status, replacement = path.stat(), path.with_name(".replacement")
    time.sleep(CTIME_RESOLUTION_SECONDS)
    replacement.write_bytes(path.read_bytes()[::-1])
    os.utime(replacement, ns=(status.st_atime_ns, status.st_mtime_ns))
    replacement.replace(path)


CHANGES = [append_bytes, truncate_file, delete_file, replace_preserving_metadata]


def write_posts(path, row_count=20_000):
    posts = pd.DataFrame({"user": range(row_count), "text": "some invented words " * 2})
    posts["calm"] = posts["user"] / 7
    if path.suffix == ".parquet":
        posts.to_parquet(path, row_group_size=1000)
    elif path.suffix == ".json":
        posts.to_json(path, orient="records")
    else:
        posts.to_csv(path, index=False)
    return path


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["p.csv", "p.csv.gz", "p.json", "p.parquet"])
def test_change_during_a_read_is_an_error(tmp_path, name, change):
    corpus = open_corpus(path := write_posts(tmp_path / name))
    batches = corpus.read(corpus.splits[0])
    next(batches)
    change(path)
    with pytest.raises(InputError, match=f"{name} changed while it was read"):
        list(batches)


@pytest.mark.parametrize("change", CHANGES)
def test_change_before_a_read_yields_no_batch(tmp_path, change):
    source = FileSource(
        path := write_posts(tmp_path / "p.csv", 10), ReadOptions(), Location.from_path(tmp_path / "out")
    )
    source.plan_units()
    source.verify_unchanged()
    change(path)
    for action in (source.verify_unchanged, lambda: next(source.read(0))):
        with pytest.raises(InputError, match=r"p\.csv changed"):
            action()


@pytest.mark.parametrize("change", CHANGES)
def test_labelled_data_is_verified(tmp_path, change):
    labelled = open_labelled_corpus(path := write_posts(tmp_path / "p.csv", 10))
    (split,) = labelled.splits
    change(path)
    with pytest.raises(InputError, match=r"p\.csv changed"):
        list(labelled.read(split))


@pytest.mark.parametrize("name", ["p.tgt", "empty.csv"])
def test_companions_and_empty_files_are_verified(tmp_path, name):
    for file_name, content in {
        "p.src": "words\n",
        "p.tgt": "joy\n",
        "empty.csv": "",
        "nohup.out": "",
    }.items():
        write_file(tmp_path / file_name, content)
    corpus = open_corpus(tmp_path, ReadOptions(no_users=True))
    append_bytes(tmp_path / "nohup.out")
    corpus.verify_unchanged()
    append_bytes(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} changed"):
        corpus.verify_unchanged()


def test_copy_on_another_node_is_compared_by_size(tmp_path, monkeypatch):
    corpus = open_corpus(path := write_posts(tmp_path / "p.csv", 10))
    monkeypatch.setattr("socket.gethostname", lambda: "another-node")
    os.utime(path, (1, 1))
    assert len(read_all_splits(corpus).posts) == 10
    append_bytes(path)
    with pytest.raises(InputError, match="its size went"):
        read_all_splits(corpus)


def test_object_storage_is_verified(s3):  # noqa: F811
    first, second = (Location.from_path(f"s3://bucket/changes/{name}.csv") for name in "ab")
    for file in (first, second):
        file.write_bytes(b"user,text\nana,old\n")
    corpus = open_corpus(first.parent)
    assert read_all_splits(corpus)["text"] == ["old", "old"]
    time.sleep(2)  # modification times are compared to the second
    second.write_bytes(b"user,text\nana,new\n")
    with pytest.raises(InputError, match=r"b\.csv changed .* overwritten"):
        corpus.verify_unchanged()
    first.delete()
    with pytest.raises(InputError, match=r"a\.csv changed .* deleted"):
        read_all_splits(corpus)
