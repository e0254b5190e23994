"""Errors and warnings of a private run contain no input values."""

import gzip
import traceback

import pytest

from ray_persona.errors import InputError
from ray_persona.scoring.options import KEY_VARIABLE
from tests.corpus.helpers import write_file

ROUNDED_ID = "1.23457E+18"
CASES = {
    "row as header": ("p.csv", "SECRET,SECRET post\nb,c\n", {}),
    "row as header, with a column name": ("p.csv", "SECRET,text\nb,c\n", {}),
    "row as header, with a close match": ("p.csv", "SECRET,text\nb,c\n", {"user_column": "SECRE"}),
    "header of markup": ("p.csv", "user,text,<b>,a|b\nSECRET,SECRET post,0,1\n", {"time_column": "text"}),
    "ambiguous date": ("p.csv", "user,text,date\na,b,SECRET\na,c,03/04/2020\n", {}),
    "rounded id": ("p.csv", f"user,text\n{ROUNDED_ID},b\n", {}),
    "damaged XML": ("SECRET.xml", "<author><document>", {}),
    "damaged gzip": ("SECRET/p", gzip.compress(b"user,text\na,b\n")[:-9], {}),
    "damaged Parquet": ("SECRET.parquet", b"PAR1\0", {}),
    "missing companion": ("SECRET.src", "words\n", {}),
    "damaged companion": ("SECRET/a.xml", "<author/>", {}),
    "empty file": ("SECRET.csv", "", {}),
}


@pytest.fixture(params=[{"pseudonymise": True}, {"groups_only": True, "group_by": "user"}], ids=str)
def privacy_options(request, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "0123456789abcdef" * 4)
    return request.param


def assert_redacted(error):
    text = "".join(traceback.format_exception_only(error)) + repr(vars(error))
    assert "<redacted>" in text
    assert "SECRET" not in text
    assert ROUNDED_ID not in text
    assert (error.__cause__, error.__context__) == (None, None)


@pytest.mark.parametrize("case", CASES)
def test_error_quotes_no_input(score_in_process, tmp_path, output_directory, privacy_options, case):
    name, content, options = CASES[case]
    file = write_file(tmp_path / "input" / name, content)
    if case == "damaged companion":
        write_file(file.with_name("truth.txt"), "malformed\n")
    with pytest.raises(InputError, match=r"SECRET|1\.23457E"):
        score_in_process(tmp_path / "input", output_directory, **options)
    with pytest.raises(InputError) as raised:
        score_in_process(tmp_path / "input", output_directory, **options, **privacy_options)
    assert_redacted(raised.value)


def test_warning_quotes_no_input(score_in_process, tmp_path, output_directory, privacy_options, caplog):
    write_file(tmp_path / "input" / "SECRET.csv", "user,text,date\na,we watered the garden,SECRET post\n")
    write_file(tmp_path / "input" / "SECRET.txt", "a note\n")
    write_file(tmp_path / "input" / "SECRET" / "run.json", '{"format": "ray-persona run"}')
    score_in_process(tmp_path / "input", output_directory, models=["big5"], **privacy_options)
    assert "Skipped files" in caplog.text
    assert "Skipped directories" in caplog.text
    assert "SECRET" not in caplog.text
