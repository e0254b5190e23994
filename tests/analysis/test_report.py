"""`report` and `export` on the outputs of `score` under each combination of options."""

import html
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import ray_persona
from ray_persona.analysis.report.findings import ReportData
from ray_persona.cli import main
from ray_persona.profiles.run import FinishedRun
from ray_persona.storage.location import Location
from tests.factories import make_posts_table, save_tiny_model
from tests.s3 import s3  # noqa: F401

POSTS = (
    make_posts_table(24, 14)
    .to_pandas()
    .assign(community=lambda posts: posts.user_id.str[4:].astype(int) // 11)
)


@pytest.fixture(scope="module")
def single_trait_model(tmp_path_factory):
    model_directory = save_tiny_model(
        tmp_path_factory.mktemp("traits") / "mood", "mood", "c2w2s4pt", "traits", ["calm"]
    )
    metric = {"value": 0.31, "low": 0.2, "high": 0.4, "baseline": 0}
    result = {"people": 80, "cases": 80, "metrics": {"r": metric}, "targets": {"calm": {"r": metric}}}
    (model_directory / "metrics.json").write_text(
        json.dumps({"about": "<diaries>", "notes": [], "dev": result, "tests": {}})
    )
    return model_directory


@pytest.fixture
def score_and_report(score_in_process, single_trait_model, tmp_path):
    """Provide a function that scores posts, and returns the report's text and the exported file names."""

    def run_commands(posts, out=tmp_path, **options):
        score_in_process(posts, out, **{"model": [single_trait_model]} | options)
        page = Location.from_path(ray_persona.report(out)).read_bytes().decode()
        text = " ".join(html.unescape(re.sub("<style.*?</style>|<[^>]*>", " ", page, flags=re.S)).split())
        assert not re.search(r"\b(nan|None|inf)\b", text)
        return text, [Path(file).name for file in ray_persona.export(out)]

    return run_commands


def test_default_run_with_custom_model(score_and_report):
    text, exports = score_and_report(POSTS.drop(columns="created_at"))
    assert (
        "336 posts 24 users" in text
        and "r = 0.31 (95% interval 0.20 to 0.40)" in text
        and "<diaries>" in text
    )
    assert "quotes posts" not in text and exports == ["users.csv"]
    omissions = text[text.index("Not in this report") :]
    assert all(flag in omissions for flag in ("--group-by", "--period", "--keep text", "--embeddings"))


def test_no_users_reports_posts(score_and_report):
    text, exports = score_and_report(POSTS, no_users=True, keep="text", embeddings=True)
    assert "Scores of 336 posts" in text and "vectors of 336 posts" in text and "quotes posts" in text
    assert exports == ["posts.csv"]


@pytest.mark.parametrize("post_count", [1, 14])
def test_single_user(score_and_report, single_trait_model, tiny_models, post_count):
    options = {"keep": "text", "embeddings": True, "period": "day", "group_by": "community"}
    text, exports = score_and_report(
        POSTS[:post_count], model=[single_trait_model, tiny_models["mbti"]], **options
    )
    assert f"Scores of {post_count} post" in text and "Too few users have enough text" in text
    assert "A comparison needs two groups, and the run wrote 1." in text
    assert exports == ["users.csv", "groups.csv", "periods.csv", "trends.csv"]


def test_per_user_model_only(score_and_report, tiny_models):
    text, _ = score_and_report(POSTS, model=[tiny_models["mbti"]], keep="text")
    assert "users with enough text" in text and "its writer" in text and "has not been measured" in text


def test_unsupported_language(score_and_report):
    posts = POSTS.assign(text="今天的天气非常好，我们一起去公园散步吧" + POSTS.index.astype(str))
    text, _ = score_and_report(posts, keep="text", embeddings=True, group_by="community", period="year")
    assert "in a language that this model reads" in text


def test_groups_only(score_and_report):
    text, exports = score_and_report(
        POSTS, groups_only=True, group_by="community", period="year", keep="text"
    )
    assert "1 vs 0" in text and "under ten users: 1 group" in text and "By year" in text
    assert "Scores of" not in text and "quotes posts" not in text and exports == ["groups.csv", "trends.csv"]


def test_groups_only_with_every_group_hidden(score_and_report, tmp_path):
    text, _ = score_and_report(POSTS, groups_only=True, group_by="user_id", period="day")
    assert "under ten users: 24 groups" in text and "user1" not in text
    assert pd.read_csv(tmp_path / "groups.csv").empty


def test_crossed_groups(score_and_report, tmp_path):
    posts = POSTS.assign(parity=POSTS.user_id.str[4:].astype(int) % 2 == 0)
    text, _ = score_and_report(posts, group_by=["community", "parity"], period="month")
    assert "1 / False vs 0 / True" in text and "Differences by community × parity" in text
    assert "--group-by community --group-by parity" in text
    sizes = posts.groupby(["community", "parity"]).user_id.nunique()
    assert pd.read_csv(tmp_path / "groups.csv", index_col=[0, 1]).n_users.to_dict() == sizes.to_dict()
    report_data = ReportData(FinishedRun.open(tmp_path))
    assert len(report_data.trends.series) == 4
    for name, rows in report_data.trends.series:
        assert {f"{row['community']} / {row['parity']}" for row in rows.to_pylist()} == {name}


def test_format_version_1(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/finished", tmp_path / "out")
    assert "--group-by <bdi>community" in Path(ray_persona.report(out)).read_text()
    report_data, groups = (
        ReportData(FinishedRun.open(out)),
        pd.read_csv(*ray_persona.export(out, table="groups")),
    )
    assert report_data.group_comparison and report_data.duplicate_user_counts == [0] * len(groups)


def test_probability_intervals_are_clipped(score_in_process, tmp_path, monkeypatch):
    for module in ("profiles.sums", "analysis.compare.tabulation"):
        monkeypatch.setattr(f"ray_persona.{module}.CONFIDENCE", 1 - 1e-15)
    posts = make_posts_table(10, 1).to_pandas().assign(community=list("aaaaabbbbb"), created_at="2024-01-01")
    score_in_process(posts, tmp_path, group_by="community", period="year")
    for table in ("groups", "trends"):
        rows = pd.read_parquet(tmp_path / table)
        assert (rows.emotion_joy_low == 0).all() and (rows.emotion_joy_high == 1).all()
        assert (rows.big5_openness_low < 0).all()
    rows = ReportData(FinishedRun.open(tmp_path)).group_comparison.rows
    assert max((row["high"], -row["low"]) for row in rows if row["model"] != "big5") == (1, 1)


def test_label_names_are_escaped(score_in_process, tmp_path):
    labels = ["<script>alert(1)</script>", "a|b", "=1+1", "\x1b[31mred", "![x](pic.png)", r"$\frac{1}{0$"]
    model = save_tiny_model(tmp_path / "model", "topics", "su4mlc", "labels", labels)
    config = json.loads((model / "config.json").read_text())
    config["calibration"]["thresholds"] = [0] * len(labels)
    (model / "config.json").write_text(json.dumps(config))
    score_in_process(POSTS, out := tmp_path / "out", model=[model], group_by="community", keep="text")
    page = Path(ray_persona.report(out)).read_text()
    assert "<script" not in page and "\x1b" not in page
    assert all(label.replace("\x1b", "\ufffd") in html.unescape(page) for label in labels)
    exported = pd.read_csv(*ray_persona.export(out, table="posts"))
    assert {tuple(json.loads(cell)) for cell in exported.topics_labels} == {tuple(labels)}


def test_pseudonyms(score_and_report, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_PERSONA_KEY", "a key for this test only")
    text, _ = score_and_report(
        POSTS, pseudonymise=True, embeddings=True, period="day", where="user_id!=user3"
    )
    assert "23 users" in text and "user3" not in text and "By day" in text
    assert not set(pd.read_csv(tmp_path / "users.csv").user_id) & set(POSTS.user_id)


def test_object_storage(score_and_report, s3, tmp_path):  # noqa: F811
    text, exports = score_and_report(POSTS, "s3://bucket/out", keep="text")
    assert "336 posts 24 users" in text and exports == ["users.csv"]
    assert Location.from_path("s3://bucket/out/users.csv").read_bytes().count(b"\n") == 25


def test_commands_are_deterministic_without_ray_or_torch(score_and_report, tmp_path):
    score_and_report(POSTS, keep="text", embeddings=True)
    expected_bytes = (tmp_path / "report.html").read_bytes()
    script = (
        "import sys; sys.modules.update(ray=None); from ray_persona.cli import main;"
        "sys.exit(main(['report', sys.argv[1]]) or main(['export', sys.argv[1]]) or 'torch' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.split() == [str(tmp_path / "report.html"), str(tmp_path / "users.csv")]
    assert (tmp_path / "report.html").read_bytes() == expected_bytes


@pytest.mark.parametrize(("command", "name"), [("report", "report.html"), ("export", "users.csv")])
def test_commands_reject_missing_run_and_existing_file(command, name, run_copy, capsys):
    assert main([command, str(run_copy.parent)]) == 2
    assert "no finished run" in capsys.readouterr().err
    (run_copy / name).write_text("my notes")
    assert main([command, str(run_copy)]) == 2
    assert (run_copy / name).read_text() == "my notes"
