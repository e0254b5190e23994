"""Reading a table of users, and joining it to the user ids of a run."""

import pandas as pd
import pyarrow as pa
import pytest

from ray_persona import InputError
from ray_persona.profiles.metadata import UserMetadata, infer_column_type
from ray_persona.profiles.pseudonyms import KEY_VARIABLE, Pseudonymizer, is_identifying_attribute


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["31", " -4 ", "", "NA", None], [31, -4, None, None, None]),
        (["0.5", "1e3", "7", "n/a"], [0.5, 1000.0, 7.0, None]),
        (["1,5", "2", "."], [1.5, 2.0, None]),
        (["9007199254740993", "NA"], [9007199254740993, None]),
        (["02139", "10001"], ["02139", "10001"]),
        (["12345678901234567890"], ["12345678901234567890"]),
        (["yes", "no"], ["yes", "no"]),
        (["NA", " EU", " "], ["NA", "EU", None]),
        (["none", "none"], ["none", "none"]),
        (["1", "inf"], ["1", "inf"]),
        (["1"] * 200 + ["many"], ["1"] * 200 + ["many"]),
    ],
)
def test_column_is_numeric_only_if_every_value_is_a_number(texts, expected):
    assert infer_column_type(pa.array(texts)).equals(pa.array(expected))


def test_ids_match_as_exact_text(tmp_path):
    (file := tmp_path / "users.csv").write_text(
        "author,age\n007,1\n7,2\n Ann ,3\n1234567890123456789,4\n,5\n"
    )
    joined = UserMetadata.read(file).join(
        pa.array(["7", "007", "ann", "ann", "1234567890123456788", "7", "Ann"])
    )
    assert joined.columns["age"].to_pylist() == [2, 1, None, None, None, 2, 3]
    assert joined.is_matched.tolist() == [True, True, False, False, False, True, True]
    assert (joined.unmatched_user_count, joined.unmatched_row_count) == (2, 2)


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (["id", "User ID", "author"], {}, "User ID"),
        (["ID", "party"], {}, "ID"),
        (["user_id", "writer"], {"user_column": "writer"}, "writer"),
        (["user_id", "party"], {"user_column": "writer"}, "user_id"),
        (["user_id", "handle"], {"id_column": "handle"}, "handle"),
    ],
)
def test_id_column_is_detected(names, options, expected):
    assert UserMetadata.read(pa.table({name: ["a"] for name in names}), **options).id_column == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"user_id": ["a", "b", " a"], "age": 1}, "duplicate ids in column 'user_id': 'a'"),
        ({"user_id": [1.2345678901234567e18], "age": 1}, "were rounded"),
        ({"name": ["a"], "age": 1}, "Name one of 'name', 'age' with --metadata-id-column"),
        ({"author": ["a"], "username": ["a"]}, "several columns of user ids"),
        ({"user_id": ["a"]}, "only the column 'user_id'"),
        ({"user_id": [""], "age": 1}, "no ids"),
        ({"user_id": ["other"], "age": 1}, "No id in column 'user_id'"),
    ],
)
def test_invalid_table_is_refused(columns, message):
    with pytest.raises(InputError, match=message):
        UserMetadata.read(pd.DataFrame(columns)).join(pa.array(["a"]))


def test_pseudonymised_ids_need_the_same_key(monkeypatch):
    pseudonymizer = Pseudonymizer(key := "an invented key for these tests")
    pseudonyms, key_check = pseudonymizer.hash_values(pa.array(["b", "a"])), pseudonymizer.key_check
    metadata = UserMetadata.read(pa.table({"user_id": ["a", "b"], "age": [1, 2]}))
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with pytest.raises(InputError, match="is not set"):
        metadata.join(pseudonyms, key_check)
    assert (
        UserMetadata.read(pa.table({"user_id": pseudonyms, "age": [2, 1]}))
        .join(pseudonyms, key_check)
        .is_matched.all()
    )
    monkeypatch.setenv(KEY_VARIABLE, key[::-1])
    with pytest.raises(InputError, match="holds another key"):
        metadata.join(pseudonyms, key_check)
    monkeypatch.setenv(KEY_VARIABLE, key)
    assert metadata.join(pseudonyms, key_check).columns["age"].to_pylist() == [2, 1]


@pytest.mark.parametrize("source", ["", {"user_id": ["a"]}, pd.Series([1])])
def test_source_must_be_a_path_or_a_frame(source):
    with pytest.raises(InputError, match=r"--metadata (is an empty string|must be a path)"):
        UserMetadata.read(source)


@pytest.mark.parametrize(
    ("values", "is_group", "expected"),
    [
        ([5550100100, -99, -99, -99], False, True),
        ([12, 2244994945, 6253282, 17874544], False, True),
        ([101, 102, 103, 104], False, True),
        ([101.0, None, 103.0, 104.0], False, True),
        (["101", "102", "103", "104"], True, True),
        ([101, 35, 47, 62], False, False),
        ([0, 150, 900, 3_000_000], False, False),
        (["red", "blue", "red", None], True, False),
        (pa.nulls(4, pa.float64()), False, False),
    ],
    ids=str,
)
def test_codes_and_copies_of_user_ids_are_identifying(values, is_group, expected):
    column, user_ids = pa.chunked_array([values]), pa.array(["101", "102", "103", "104"])
    assert is_identifying_attribute("value", column, user_ids, is_group=is_group) == expected
