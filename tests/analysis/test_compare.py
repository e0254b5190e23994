"""`compare` on the outputs of `score`: the command, its files, and their section in the report."""

import html
import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pyarrow.parquet as pq
import pytest

import ray_persona
from ray_persona import InputError
from ray_persona.analysis.compare.options import CompareOptions
from ray_persona.cli import main
from tests.analysis.markup_corpus import GROUPS, LABELS
from tests.factories import make_posts_table, save_tiny_model
from tests.models.classifiers import save_tiny_classifier

POSTS = make_posts_table(24, 12).to_pandas()
METADATA = pd.DataFrame({"user_id": POSTS.user_id.unique(), "party": ["left", "right\x1b[31m"] * 12})
COLUMNS = ["score", "contrast", "estimate", "se", "low", "high", "effect_size", "p", "q", "q_length_adjusted"]


def test_keywords_match_option_fields():
    defaults = ray_persona.compare.__wrapped__.__kwdefaults__
    assert defaults == {name: field.default for name, field in CompareOptions.model_fields.items()}


def test_saved_files_and_report(run_copy, tmp_path, capsys):
    command = ["compare", str(run_copy), "--by", "<u>community", "--reference", GROUPS[0], "--name", "pets"]
    assert main([*command, "--json", "-o", str(tmp_path / "table.parquet")]) == 0
    result = json.loads(capsys.readouterr().out)
    table = pq.read_table(tmp_path / "table.parquet")
    assert table.to_pylist() == result["rows"] and table.column_names[:11] == [*COLUMNS, "n_users"]
    assert len(table) == 2 * (5 + 4 + 12) and table.schema.metadata[b"methods"].decode() == result["methods"]
    suffixes = [Path(path).name.removeprefix("compare-pets") for path in result["files"][:-1]]
    assert suffixes == [".csv", ".words.csv", ".svg", ".pdf", ".methods.txt", ".json"]

    saved = pd.read_csv(run_copy / "compare-pets.csv")
    assert saved.p.to_numpy() == pytest.approx(table["p"].to_numpy())
    assert set(saved.level) == {GROUPS[1], "'=1+1"} and not saved.contrast.str.startswith("=").any()
    texts = {element.text for element in ElementTree.parse(run_copy / "compare-pets.svg").iter()}
    assert {*LABELS, f"=1+1 vs {GROUPS[0]}"} <= texts
    assert (run_copy / "compare-pets.pdf").read_bytes().startswith(b"%PDF")
    methods = (run_copy / "compare-pets.methods.txt").read_text()
    record = json.loads((run_copy / "run.json").read_text())
    for expected in ("covered 40 users", "including 3 with under 100 words", "HC3", "the 42 p values"):
        assert expected in methods
    assert all(model["fingerprint"] in methods for model in record["models"].values())
    assert str(tmp_path.parent) not in methods

    page = Path(ray_persona.report(run_copy)).read_text()
    assert "compare-pets" in page and result["methods"] in html.unescape(page) and "<u>" not in page

    (run_copy / "compare-pets.methods.txt").write_text("my edits")
    assert main([*command, "--control", "n_posts"]) == 2 and "was edited" in capsys.readouterr().err
    assert pd.read_csv(run_copy / "compare-pets.csv").equals(saved)


def test_per_user_model_is_not_split(full_run, capsys):
    assert main(["compare", str(full_run), "--split-at", "2024-03-15", "--no-save", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert {row["model"] for row in result["rows"]} == {"big5", "topics"} and result["files"] == []
    assert "mbti was not tested" in " ".join(result["notes"]) and "paired t-test" in result["methods"]


def test_pseudonymised_run_and_terminal_escapes(score_in_process, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RAY_PERSONA_KEY", "a key for this test only")
    METADATA.to_csv(metadata_file := tmp_path / "users.csv", index=False)
    score_in_process(POSTS, tmp_path / "clear", models=["big5"])
    score_in_process(POSTS, out := tmp_path / "out", models=["big5"], pseudonymise=True)
    command = ["compare", str(out), "--metadata", str(metadata_file), "--by", "party"]
    assert main([*command, "-o", str(tmp_path / "table.csv")]) == 0
    stdout = capsys.readouterr().out
    assert "\x1b" not in stdout and r"right\x1b[31m vs left" in stdout
    expected = ray_persona.compare(tmp_path / "clear", by="party", metadata=METADATA, no_save=True)
    assert pd.read_csv(tmp_path / "table.csv").p.to_numpy() == pytest.approx(
        expected["p"].to_numpy(), abs=1e-4
    )
    assert main([*command, "-o", str(metadata_file)]) == 2 and "would replace" in capsys.readouterr().err
    assert main([*command, "--split-at", "2024-03-01T12:00"]) == 2 and "midnight" in capsys.readouterr().err

    assert len(list(out.glob("compare-party-*"))) == 5
    ray_persona.compare(out, by="party", metadata=METADATA.assign(party=["Rare Name", *METADATA.party[1:]]))
    saved = b"".join(file.read_bytes() for file in out.glob("compare-party-*"))
    assert b"1 of the levels" in saved and b"Rare Name" not in saved
    score_in_process(POSTS[12:], out, models=["big5"], overwrite=True)
    assert not list(out.glob("compare-*"))


def test_users_in_another_language_are_excluded(score_in_process, tmp_path):
    is_foreign = POSTS.user_id.isin(["user0", "user1", "user2"])
    posts = POSTS.assign(
        text=POSTS.text.mask(is_foreign, "今天的天气非常好，我们去公园散步吧" + POSTS.post_id)
    )
    score_in_process(posts, tmp_path, models=["big5", "mbti"], metadata=METADATA)
    table = ray_persona.compare(tmp_path, by="party", no_save=True)
    assert table["n_users"].to_pylist() == [21] * 9
    assert b"excluded 3 without a post in the model's languages" in table.schema.metadata[b"methods"]


@pytest.mark.parametrize("options", [{"groups_only": True, "period": "year"}, {"no_users": True}])
def test_runs_without_users_name_the_flag(score_in_process, tmp_path, options):
    score_in_process(POSTS, tmp_path, models=["big5"], **options)
    with pytest.raises(InputError, match=f"scored with --{next(iter(options)).replace('_', '-')}"):
        ray_persona.compare(tmp_path, split_at="2024-03")


def test_dictionary_classes_and_transformers_models(score_in_process, tmp_path):
    model = save_tiny_model(tmp_path / "model", "tone", "ngram", "classes", ["warm", "cold", "flat"])
    classifier = save_tiny_classifier(tmp_path / "classifier")
    metric = {"value": 0.61, "low": 0.5, "high": 0.7, "baseline": 0.25}
    result = {"cases": 90, "metrics": dict.fromkeys(["macro_f1", "accuracy"], metric), "targets": {}}
    (model / "metrics.json").write_text(json.dumps({"tests": {"Reviews": result}}))
    score_in_process(
        POSTS,
        out := tmp_path / "out",
        model=[model, "lexicon", f"hub={classifier}"],
        metadata=METADATA,
        group_by="party",
    )
    table = ray_persona.compare(out, by="party", no_save=True)
    rows, users = table.to_pandas().set_index("score"), pd.read_parquet(out / "users")
    means = users.groupby("party")[["tone_warm", "lexicon_social"]].mean()
    assert rows.estimate[means.columns].to_numpy() == pytest.approx(means.diff().iloc[1], abs=1e-5)
    assert users.lexicon_death.max() == 0 and "lexicon_death" not in rows.index
    methods = table.schema.metadata[b"methods"].decode()
    assert "macro-F1 = 0.61 (95% interval 0.50 to 0.70)" in methods and "it counts words" in methods
    assert set(rows.model) == {"tone", "lexicon", "hub"} and "accuracy is not recorded here" in methods
    page = html.unescape(Path(ray_persona.report(out)).read_text())
    assert "right class to 61%" in page and "a percentage of a post's words" in page


def test_format_version_1_without_ray_or_torch(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/finished", tmp_path / "out")
    script = (
        "import sys; sys.modules.update(ray=None); from ray_persona.cli import main;"
        "sys.exit(main(['compare', sys.argv[1], '--by', 'community', '--json']) or 'torch' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script, out], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    rows = pd.DataFrame(json.loads(process.stdout)["rows"]).set_index("score")
    communities = pd.read_parquet(out / "posts").groupby("user_id").community.first()
    means = pd.read_parquet(out / "users").set_index("user_id")[rows.index].groupby(communities).mean()
    assert len(rows) == 9 and set(rows.contrast) == {"music vs gardening"}
    assert rows.estimate.to_numpy() == pytest.approx(means.loc["music"] - means.loc["gardening"], abs=1e-6)


def test_format_version_1_merges_duplicate_users(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/finished", tmp_path / "out")
    file = min((out / "posts").iterdir())
    posts = pd.read_parquet(file)
    posts.assign(text_hash="same").to_parquet(file, schema=pq.read_schema(file))
    table = ray_persona.compare(out, by="n_words", no_save=True)
    assert set(table["n_independent"].to_pylist()) == {24 - posts.user_id.nunique() + 1} != {24}
