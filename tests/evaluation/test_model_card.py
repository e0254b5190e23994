"""Rendering of the model card, and escaping of untrusted text."""

import json
import re
import shlex
from xml.etree import ElementTree

import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from ray_persona.cli.results import print_result
from ray_persona.evaluation.markdown import escape_outside_code_spans, escape_text
from ray_persona.evaluation.model_card import write_card
from ray_persona.models.config import STARTERS, STARTERS_DIRECTORY, read_config
from ray_persona.storage.location import Location

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
NAMES = [
    "<script>alert(1)</script>",
    "a|b",
    "=1+1",
    "![x](pic.png)",
    r"$\frac{1}{0$",
    "[bold]_a_ **b** `c` ~~d~~ &amp; :smile: #",
    "1. item",
    "---",
    "    code",
    "https://example.com www.example.com",
]
CONTROL_NAME, ESCAPED_CONTROL_NAME = "\x1b[31mred\n# title\u202e", r"\x1b[31mred\n# title\u202e"


def parse_markdown(markdown):
    """Return the token types, and the rendered text."""
    tokens = [child for token in PARSER.parse(markdown) for child in token.children or [token]]
    return [token.type for token in tokens], "".join(token.content for token in tokens)


def read_starter_metrics(name):
    return json.loads((STARTERS_DIRECTORY / name / "metrics.json").read_bytes())


def render_card(directory, name):
    record = read_starter_metrics("mbti")
    record |= {key: {name: record[key]["Kaggle MBTI test"]} for key in ("tests", "by_posts")}
    record |= {"about": f"{name}\n\n{name}", "notes": [f"From {name.replace('`', '')}."], "data": {name: 1}}
    record["dev"]["confusion_matrix"] = {name: {name: 1}}
    config = read_config("mbti").model_copy(update={"name": name, "targets": [name], "languages": [name]})
    write_card(Location.from_path(directory), config, record)
    return (directory / "README.md").read_text().split("\n---\n", 1)[1]  # without the front matter


@pytest.mark.parametrize("name", [*NAMES, CONTROL_NAME])
def test_user_text_preserves_card_structure(tmp_path, name):
    card = render_card(tmp_path / "markup", name)
    token_types, text = parse_markdown(card)
    assert token_types == parse_markdown(render_card(tmp_path / "plain", "plain"))[0]
    assert text.count(ESCAPED_CONTROL_NAME if name == CONTROL_NAME else name) >= 5
    assert not re.search(r"[$\x1b\u202e]|://|www\.|:smile:", card)  # extensions that PARSER lacks
    curve, plain_curve = (tmp_path / variant / "learning-curve.svg" for variant in ("markup", "plain"))
    assert list(ElementTree.parse(curve).getroot().itertext()) == list(
        ElementTree.parse(plain_curve).getroot().itertext()
    )


@given(st.text(alphabet="a1é .)(_*-+=:#>|`[]!<&;\\~", min_size=1).map(str.strip).filter(bool))
def test_escaped_text_renders_as_itself(text):
    assert parse_markdown(escape_text(text)) == (["paragraph_open", "text", "paragraph_close"], text)


@pytest.mark.parametrize("name", ["x` <b> `y", "`<b>", "<b>``", "a\n\n<b>"])
def test_encoder_name_stays_in_code_span(name):
    token_types, _ = parse_markdown(escape_outside_code_spans(f"The encoder `{name}` is frozen."))
    assert set(token_types) <= {"paragraph_open", "text", "code_inline", "paragraph_close"}


@pytest.mark.parametrize("name", STARTERS)
def test_starter_card_matches_metrics_file(tmp_path, name):
    write_card(Location.from_path(tmp_path), read_config(name), read_starter_metrics(name))
    assert (tmp_path / "README.md").read_text() == (STARTERS_DIRECTORY / name / "README.md").read_text()


def test_terminal_table_prints_names_as_text(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    result = read_starter_metrics("mbti")["dev"]
    metrics = result["targets"]["thinking"]
    print_result(
        result | {"model": CONTROL_NAME, "targets": dict.fromkeys([CONTROL_NAME, NAMES[5]], metrics)}
    )
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert output.count(ESCAPED_CONTROL_NAME) == 1 + len(metrics)
    assert NAMES[5] in output


def test_front_matter_has_hub_metadata(tmp_path):
    config = read_config("mbti").model_copy(update={"languages": ["no", "en", "x\n---"]})
    write_card(Location.from_path(tmp_path), config, read_starter_metrics("mbti"))
    metadata = ModelCard.load(tmp_path / "README.md").data
    assert (metadata.library_name, metadata.pipeline_tag) == ("ray-persona", "text-classification")
    assert metadata.language == ["no", "en"]


@pytest.mark.parametrize("name", [*NAMES, "```", "it's $(date)"])
def test_command_keeps_arguments_literal(tmp_path, name):
    record = read_starter_metrics("mbti") | {
        "command": [["train"], ["--target", name], ["--keep", "\n```\n"]]
    }
    write_card(Location.from_path(tmp_path), read_config("mbti"), record)
    *_, block = (
        token for token in PARSER.parse((tmp_path / "README.md").read_text()) if token.type == "fence"
    )
    assert shlex.split(block.content.replace("\\\n", "")) == ["train", "--target", name, "--keep", r"\n```\n"]
