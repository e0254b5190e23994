"""Parsing of invented dictionaries in LIWC's `.dic` and `.dicx` formats."""

import random
from contextlib import suppress

import pytest

from ray_persona.errors import InputError
from ray_persona.models.lexicon import Lexicon
from ray_persona.models.lexicon.liwc import MAX_BYTES, MAX_CATEGORIES

DIC = (
    "%\n1\tfunction\n2\taffect\n3\tposemo\n4\twork\n%\n"
    "yon\t1\nglee*\t2\t3\ngleet\t3\ntoil*\t2\t4\ntoile*\t4\nshan't\t1\n:D\t2\n"
)
DICX = (
    "DicTerm,function,affect,posemo,work\n"
    "yon,X,,,\nglee*,,X,X,\ngleet,,,X,\ntoil*,,X,,X\ntoile*,,,,X\nshan't,X,,,\n:D,,X,,\n"
)
TERMS = {"yon": (0,), "glee*": (1,), "gleet": (), "toil*": (1, 2), "toile*": (2,), "shan't": (0,), ":d": (1,)}

FORMAT_VARIANTS = {
    "clean": lambda content: content,
    "bom": lambda content: "\ufeff" + content,
    "crlf": lambda content: content.replace("\n", "\r\n"),
    "cr": lambda content: content.replace("\n", "\r"),
    "blank lines": lambda content: content.replace("\n", "\n \n"),
    "no final newline": str.rstrip,
    "title": lambda content: "My word list, version 2\n\n" + content,
    "upper case": str.upper,
    "curly apostrophe": lambda content: content.replace("'", "’"),
    "gloss": lambda content: content.replace("affect", "affect (Feelings and Moods)"),
    "2007 name": lambda content: content.replace("function", "funct"),
}


@pytest.fixture
def load_dictionary(tmp_path):
    def write_and_load(content):
        file = tmp_path / "words.dic"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return Lexicon.load(file)

    return write_and_load


@pytest.mark.parametrize(
    "content",
    [
        *(
            pytest.param(transform(content), id=f"{extension}, {name}")
            for extension, content in (("dic", DIC), ("dicx", DICX))
            for name, transform in FORMAT_VARIANTS.items()
        ),
        pytest.param(DIC.replace("\t", "   "), id="spaces for tabs"),
        pytest.param(DIC.replace("\t", " \t\t"), id="doubled tabs"),
        pytest.param(DIC.replace("2\t3", "2 3"), id="tabs and spaces"),
        pytest.param(DIC.replace("\n", "\t\t\n"), id="trailing tabs"),
        pytest.param(DIC.replace("\t1\n", "\t01\n").replace("4\twork", "004\twork"), id="leading zeros"),
        pytest.param(DIC.replace("3\tposemo", "\t3\tposemo (Glad)\nConcerns"), id="child and heading"),
        pytest.param(DIC.replace("toil*\t2\t4", "toil*\t2\ntoil*\t4"), id="duplicate term"),
        pytest.param(DICX.replace(",", ";"), id="semicolons"),
        pytest.param(DICX.replace(",", "\t"), id="tabs"),
        pytest.param(DICX.replace(",", ", "), id="padded"),
        pytest.param('"' + DICX.strip().replace(",", '","').replace("\n", '"\n"') + '"', id="quoted"),
        pytest.param("," + DICX.replace("\n", ",\n,"), id="empty columns"),
        pytest.param(DICX.replace("X", "0.25").replace(",\n", ",0.0\n"), id="weights"),
        pytest.param(DICX.replace(",", ";").replace("X", "-1,5E-3"), id="decimal commas"),
    ],
)
def test_format_variants_parse_identically(load_dictionary, content):
    lexicon = load_dictionary(content)
    assert lexicon.categories == ("function", "affect", "work")
    assert lexicon.terms == TERMS
    assert (lexicon.licensed, lexicon.skipped) == (True, 0)


def test_lookup_prefers_exact_term_then_longest_stem(load_dictionary):
    lookup = load_dictionary(DIC).lookup
    assert [lookup(word) for word in ("toil", "toiling", "toilet", "toi")] == [(1, 2), (1, 2), (2,), ()]
    assert [lookup(word) for word in ("gleeful", "gleet", "yonder", "shan’t")] == [(1,), (), (), (0,)]


@pytest.mark.parametrize(
    "entry",
    [
        "yon hill\t1",
        "yon hill 1",
        "yon 2\t1",
        "(to) yon*\t1",
        "yon\t<hill>2/4",
        "yon\t(02 4)2/4\t3",
        "yon (02 4)2/4 3",
        "(-:\t2",
        "*\t2",
        "*ness\t2",
        "uncategorised",
        "long" * 26 + "\t2",
    ],
)
def test_unusable_entry_is_skipped_and_counted(load_dictionary, entry):
    lexicon = load_dictionary(DIC + entry)
    assert (lexicon.terms, lexicon.skipped) == (TERMS, 1)


def test_categories_are_matched_by_name(load_dictionary):
    lexicon = load_dictionary("%\n1\tdeath\n7\tcogmech\n9\tfunct\n%\nwraith\t1\nmull\t7\t9\n")
    assert lexicon.categories == ("function", "cogproc", "death")
    assert lexicon.terms == {"wraith": (2,), "mull": (0, 1)}


@pytest.mark.parametrize(
    "content",
    [
        "%\n1 Sea (calm)\n2 Sea (rough)\n3 Dry land (all of it)\n%\nlull 1\ngale 2 3\n",
        "DicTerm,Sea (calm),Sea (rough),Dry land (all of it)\nlull,X\ngale,,X,X\n",
    ],
)
def test_custom_categories_are_kept_without_trignet_categories(load_dictionary, content):
    lexicon = load_dictionary(content)
    assert lexicon.categories == ("Sea (calm)", "Sea (rough)", "Dry land")
    assert lexicon.terms == {"lull": (0,), "gale": (1, 2)}


INVALID_CONTENT_BY_MESSAGE = {
    "no header.*encrypted": "U2FsdGVkX19pbnZlbnRlZA==",
    "not UTF-8.*encrypted": b"\x9c\xff\x00\x81",
    "save it as UTF-8": DIC.encode("utf-16"),
    "header is not terminated": "%\n1\twork\ntoil\t1\n",
    "line 2: category 1 has no name": "%\n1\n%\ntoil\t1\n",
    "line 3: the id 01 is a duplicate": "%\n1\twork\n01\thome\n%\n",
    "line 14: '9' is not an id": DIC + "moil\t9\n",
    "line 14: '1,2' is not an id": DIC + "moil\t1,2\n",
    "no single word or stem": "%\n1\twork\n%\nday job\t1\n",
    "line 9: 'no' under 'affect'": DICX + "moil,,no,,\n",
    "line 9: 'X' is in a column with no name": DICX + "moil,,,,,X\n",
    "line 9 is not CSV": DICX + '"moil,X\nyon",X\n',
    "limit is 500": "DicTerm," + ",".join(f"c{index}" for index in range(MAX_CATEGORIES + 1)),
}


@pytest.mark.parametrize("message", INVALID_CONTENT_BY_MESSAGE)
def test_error_names_file_and_cause(load_dictionary, message):
    with pytest.raises(InputError, match=rf"words\.dic: .*{message}"):
        load_dictionary(INVALID_CONTENT_BY_MESSAGE[message])


def test_oversized_file_is_rejected(load_dictionary):
    with pytest.raises(InputError, match="limit of 16 MiB"):
        load_dictionary(DIC.ljust(MAX_BYTES + 1))


@pytest.mark.parametrize("name", ["missing.dic", "."])
def test_unreadable_path_is_rejected(tmp_path, name):
    with pytest.raises(InputError, match="not a readable file"):
        Lexicon.load(tmp_path / name)


@pytest.mark.parametrize("seed", range(20))
def test_lookup_matches_linear_search_in_both_formats(load_dictionary, seed):
    rng = random.Random(seed)

    def generate_word():
        return "".join(rng.choices("abé", k=rng.randint(1, 5)))

    def search_entries(word):
        stems = [term for term in entries if term.endswith("*") and word.startswith(term[:-1])]
        return entries.get(word if word in entries else max(stems, key=len, default=""), ())

    entries = {
        generate_word() + rng.choice(["", "*"]): tuple(sorted(rng.sample(range(4), rng.randint(1, 3))))
        for _ in range(40)
    }
    separator = rng.choice(["\t", " ", "\t\t"])
    dic = ["%", *(f"{index:02}{separator}c{index}" for index in range(4)), "%"]
    dicx = ["DicTerm,c0,c1,c2,c3"]
    for term, indices in entries.items():
        dic.append(separator.join([term, *map(str, indices)]))
        dicx.append(",".join([term, *("X" * (index in indices) for index in range(4))]))
    queries = [generate_word() for _ in range(200)]
    for lines in dic, dicx:
        lexicon = load_dictionary(rng.choice(["\n", "\r", "\r\n"]).join(lines))
        assert list(map(lexicon.lookup, queries)) == list(map(search_entries, queries))


def test_fuzzed_dictionary_is_rejected_or_loads_and_saves(load_dictionary, tmp_path):
    rng = random.Random(0)
    loaded_count = 0
    for _ in range(300):
        characters = list(rng.choice([DIC, DICX]))
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(characters))
            characters[start : start + rng.randint(0, 3)] = rng.choice('%\t\n\r ,;"*(/019Xé²\0\x85')
        with suppress(InputError):
            load_dictionary("".join(characters)).save(tmp_path)
            loaded_count += 1
    assert 30 < loaded_count < 270
