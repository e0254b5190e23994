"""CSV export: round trips and formula escaping."""

import csv
import json

import pandas as pd
import pytest

import ray_persona
from ray_persona import InputError
from tests.analysis.markup_corpus import GROUPS, USER_IDS
from tests.factories import make_posts_table


def read_csv_rows(file):
    with open(file, encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.parametrize("table", ["users", "groups", "periods", "trends"])
def test_export_round_trips_values(full_run, table):
    (file,) = ray_persona.export(full_run, table=table)
    expected = pd.read_parquet(full_run / table)
    key_column = expected.columns[0]
    numeric_dtypes = expected.select_dtypes("number").dtypes.to_dict()
    exported = pd.read_csv(file, dtype={key_column: str} | numeric_dtypes)
    assert exported.columns.tolist() == expected.columns.tolist()
    assert exported[key_column].str.removeprefix("'").tolist() == expected[key_column].tolist()
    pd.testing.assert_frame_equal(
        exported[list(numeric_dtypes)], expected[list(numeric_dtypes)], check_exact=True
    )


def test_export_escapes_formulas(full_run):
    users, groups, *_ = ray_persona.export(full_run)
    names = {row["user_id"] for row in read_csv_rows(users)}
    assert {"'" + name for name in list(USER_IDS.values())[:5]} <= names
    assert set(list(USER_IDS.values())[5:]) <= names
    assert {row["<u>community"] for row in read_csv_rows(groups)} == {*GROUPS[:2], "'=1+1"}
    assert any(value.startswith("-0.") for row in read_csv_rows(users) for value in row.values())


def test_export_flattens_and_escapes_kept_columns(score_in_process, tmp_path):
    notes = ["\t=1", " =1", "＝1", "two\nlines", "a=1"]
    posts = (
        make_posts_table(1, 5)
        .to_pandas()
        .assign(**{"=note": notes, "tags": [["=a", "b"]] * 5, "ranks": [[1, 2]] * 5})
    )
    score_in_process(posts, tmp_path, models=["emotion"], keep=["=note", "tags", "ranks"], embeddings=True)
    rows = sorted(read_csv_rows(*ray_persona.export(tmp_path, table="posts")), key=lambda row: row["post_id"])
    assert [row["'=note"] for row in rows] == ["'\t=1", "' =1", "'＝1", "two\nlines", "a=1"]
    assert rows[0]["tags"] == "'=a|b" and json.loads(rows[0]["ranks"]) == [1, 2]
    labels = pd.read_parquet(tmp_path / "posts").sort_values("post_id").emotion_labels
    assert [row["emotion_labels"] for row in rows] == ["|".join(predicted) for predicted in labels]
    assert "emotion_vector" not in rows[0]
    with pytest.raises(InputError, match=r"no groups/.*from: users, posts, rejected"):
        ray_persona.export(tmp_path, table=["users", "groups"])
    assert not (tmp_path / "users.csv").exists()
