"""The validators that the option groups and the Python API share."""

import inspect
from pathlib import Path

import pandas as pd
import pytest

from ray_persona import InputError
from ray_persona.options.base import Options, StringTuple, as_tuple, check_keywords


class ExampleOptions(Options):
    columns: StringTuple = ()
    row_count: int = 1


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, ()),
        ("ab", ("ab",)),
        (Path("a"), (Path("a"),)),
        ({"a": 1}, ({"a": 1},)),
        (["a", "b"], ("a", "b")),
        ({"a": 1, "b": 2}.keys(), ("a", "b")),
        (pd.Index(["a", "b"]), ("a", "b")),
    ],
)
def test_as_tuple(value, expected):
    assert as_tuple(value) == expected


def test_as_tuple_treats_table_as_one_value():
    frame = pd.DataFrame({"text": ["a", "b"]})
    (value,) = as_tuple(frame)
    assert value is frame


def test_from_arguments_reads_own_fields_without_mutation():
    arguments = {"columns": "a", "other": 2}
    assert ExampleOptions.from_arguments(arguments) == ExampleOptions(columns=("a",), row_count=1)
    assert arguments == {"columns": "a", "other": 2}
    with pytest.raises(InputError, match="row_count = 'many'"):
        ExampleOptions.from_arguments({"row_count": "many"})


def test_check_keywords_names_nearest_parameter():
    def repeat_text(text: str, *, row_count: int = 1) -> str:
        return text * row_count

    checked = check_keywords(repeat_text)
    assert inspect.signature(checked) == inspect.signature(repeat_text)
    assert checked(text="a", row_count=2) == "aa"
    with pytest.raises(InputError, match=r"'rowcount'.*'row_count'"):
        checked("a", rowcount=2)


def test_set_becomes_sorted_tuple():
    assert as_tuple(set("qwertyuiop")) == tuple("eiopqrtuwy")
