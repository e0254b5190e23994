"""Reading labelled datasets."""

import pandas as pd
import pytest
import torch

from ray_persona.corpus.labels import schema
from ray_persona.corpus.options import LabelOptions, ReadOptions
from ray_persona.datasets.cases import Cases
from ray_persona.datasets.dataset import LabelledDataset, read_into_memory
from ray_persona.errors import InputError
from tests.training.helpers import make_labelled_table, write_table


def read_csv_inputs(directory, *contents):
    paths = [directory / f"{index}.csv" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_text(content)
    return read_into_memory(LabelledDataset.open(paths, ReadOptions(), LabelOptions()))[0]


@pytest.mark.parametrize(
    ("contents", "target"),
    [
        (["user,text,calm\na,x,2\nb,y,3\n", "user,text,calm\na,z,4\n"], "calm"),
        (["user,text,calm\na,x,2\nb,y,3\n", "user,text,calm\na,x,4\n"], "calm"),
        (["user,text,mbti\na,x,INTP\na,y,INFP\nb,z,ESFJ\n"], "thinking"),
    ],
    ids=["across inputs", "on a repeated post", "in an MBTI type"],
)
def test_rejects_conflicting_user_labels(tmp_path, contents, target):
    with pytest.raises(InputError, match=f"'{target}' varies within a user: user 'a'"):
        read_csv_inputs(tmp_path, *contents)


def test_rejects_conflict_after_schema_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(schema, "_SCHEMA_SAMPLE_ROWS", 10)
    rows = "".join(f"u{index},{'word ' * 20},{index % 5}\n" for index in range(5000))
    with pytest.raises(
        InputError, match="The target 'calm' varies within a user: user 'u0' has both 0 and 9"
    ):
        read_csv_inputs(tmp_path, f"user,text,calm\n{rows}u0,last,9\n")


def test_accepts_user_label_on_one_row(tmp_path):
    assert len(read_csv_inputs(tmp_path, "user,text,calm\na,x,2\na,y,\nb,z,3\n")) == 3


def test_counts_unlabelled_users_and_masks_missing_labels(tmp_path):
    posts_path = write_table(
        make_labelled_table("traits", people=4)[["user_id", "text"]], tmp_path / "posts.parquet"
    )
    users = pd.DataFrame({"user_id": ["writer0x0", "writer0x1"], "a": [1.5, None], "b": [2.5, 3.0]})
    label_options = LabelOptions(labels=write_table(users, tmp_path / "users.parquet"))
    dataset = LabelledDataset.open(posts_path, ReadOptions(), label_options)
    posts, rejected_counts = read_into_memory(dataset)
    labels = torch.tensor(Cases.from_posts(posts, dataset.task).labels)
    assert rejected_counts == {"user_without_labels": 2}
    assert dataset.task.compute_loss(torch.zeros(2, 2), labels).tolist() == [1.5**2 + 2.5**2, 3.0**2]
