"""Corrupt exports and containers yield posts or an InputError.

To fuzz for longer: FUZZ_CASES=2000 pytest tests/corpus/test_fuzzing.py
"""

import io
import os
import random
import zipfile
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pytest

from ray_persona.corpus.values import parse_nested_cell, to_numbers, to_string_array
from ray_persona.errors import InputError
from ray_persona.text.repair import repair_texts
from tests.corpus.helpers import read_corpus, write_file
from tests.corpus.test_containers import PLATFORMS
from tests.corpus.test_exports import INPUTS
from tests.corpus.test_properties import corrupt_bytes

CASE_COUNT = int(os.environ.get("FUZZ_CASES", 2))
FILES = sorted(path for path in INPUTS.rglob("*") if path.is_file() and path.name != "expected.json")
FRAGMENTS = [
    *"[]{}\"',:\\\n b0.-",
    *("\\n", "\\ud83d", "\\ude02", "\\xf0", "\\U0001F602", "<U+D83D>", "<U+0001F602>", "<ed>", "<a0>"),
    *("Ã", "©", "í\xa0½", "</p>", '"text"', '["', "b'", "array(", "**", "9" * 30, "e+9", "None"),
]


def corrupt_member(data, rng):
    """Corrupt one member of a zip file, so that its checksum stays valid."""
    source, buffer = zipfile.ZipFile(io.BytesIO(data)), io.BytesIO()
    corrupt_name = rng.choice(source.namelist())
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in source.namelist():
            archive.writestr(
                name, corrupt_bytes(source.read(name), rng) if name == corrupt_name else source.read(name)
            )
    return buffer.getvalue()


def corrupt_file(data, rng):
    if data.startswith(b"PK") and rng.random() < 0.5:
        return corrupt_member(data, rng)
    if b"\0" in data and rng.random() < 0.8:  # an insertion would only invalidate a binary file's offsets
        offset = rng.randrange(len(data))
        return data[:offset] + rng.randbytes(1) + data[offset + 1 :]
    return corrupt_bytes(data, rng)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_corrupt_export_is_read_or_refused(tmp_path, path):
    for case in range(CASE_COUNT):
        with suppress(InputError):
            read_corpus(
                write_file(tmp_path / path.name, corrupt_file(path.read_bytes(), random.Random(case)))
            )


@pytest.mark.parametrize("make_rows", PLATFORMS)
def test_corrupt_serialized_cells_are_read_or_refused(tmp_path, make_rows):
    data = pd.DataFrame([record for record, _ in make_rows("some words")[1]]).to_csv(index=False).encode()
    for case in range(CASE_COUNT):
        with suppress(InputError):
            read_corpus(write_file(tmp_path / "posts.csv", corrupt_bytes(data, random.Random(case))))


def test_cell_parsers_accept_any_text():
    for case in range(CASE_COUNT):
        rng = random.Random(case)
        texts = ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 8))) for _ in range(500)]
        repaired = repair_texts(pa.array(texts), may_have_backslash_escapes=True, may_be_html=True)
        repaired.validate(full=True)
        parsed = to_string_array(list(map(parse_nested_cell, texts)))
        assert len(repaired) == len(parsed) == len(to_numbers(pa.array(texts))) == len(texts)
