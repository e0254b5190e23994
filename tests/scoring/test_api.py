"""The signature of `score`, and its results under default settings."""

import inspect
import logging
import subprocess
import sys

import pandas as pd
import pytest

import ray_persona
from ray_persona import InputError
from ray_persona.cli.score import format_summary
from ray_persona.corpus.options import ReadOptions
from ray_persona.runtime.session import RayOptions
from ray_persona.scoring.options import ScoreOptions
from ray_persona.scoring.pipeline import LocalExecutor
from tests.factories import make_posts_table
from tests.scoring.corpora import SPANISH


def test_signature_and_docstring_list_every_option():
    parameters = inspect.signature(ray_persona.score).parameters
    fields = ScoreOptions.model_fields | ReadOptions.model_fields | RayOptions.model_fields
    assert parameters.keys() == {"source", "out", "progress", *fields}
    assert {name: parameters[name].default for name in fields} == {
        name: field.default for name, field in fields.items()
    }
    assert [name for name in parameters if f"\n    {name}: " not in ray_persona.score.__doc__] == []


def test_loaded_model_gives_same_run_as_its_path(score_in_process, output_directory, tiny_models):
    record = score_in_process(
        make_posts_table(1, 12), output_directory, model=ray_persona.load(tiny_models["big5"])
    )
    assert list(record["models"]) == ["big5"]
    assert score_in_process(make_posts_table(1, 12), output_directory, model=tiny_models["big5"]) == record


def test_auto_precision_is_resolved(score_in_process, output_directory):
    record = score_in_process(make_posts_table(1, 12), output_directory, models=["big5"], precision="auto")
    assert record["precision"] in ("fp32", "bf16")


def test_load_avoids_ray_and_driver_avoids_torch(tiny_models):
    script = f"""
import sys, ray_persona, ray_persona.cli.score
ray_persona.score
assert not {{"torch", "ray"}} & set(sys.modules)
ray_persona.load({str(tiny_models["big5"])!r}).profile(["a post"])
assert "ray" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("no_users", [True, False])
def test_input_row_restores_frame_order(score_in_process, output_directory, no_users):
    frame = make_posts_table(3, 12).to_pandas()[["user_id", "text"]].sample(frac=1, random_state=0)
    frame.iloc[4, 1] = " "
    score_in_process(frame, output_directory, models=["big5"], no_users=no_users, keep="text", shard_size=10)
    posts = pd.read_parquet(output_directory / "posts").sort_values("input_row")
    assert posts.input_row.tolist() == [index for index in range(36) if index != 4]
    assert posts.text.tolist() == frame.text.iloc[posts.input_row].tolist()


@pytest.mark.parametrize(("has_ids", "expected"), [(False, True), (True, False)])
def test_files_get_input_row_only_without_post_ids(
    score_in_process, output_directory, tmp_path, has_ids, expected
):
    frame = make_posts_table(1, 12).to_pandas()
    frame.drop(columns=[] if has_ids else ["post_id"]).to_csv(tmp_path / "posts.csv", index=False)
    score_in_process(tmp_path / "posts.csv", output_directory, models=["big5"])
    assert ("input_row" in pd.read_parquet(output_directory / "posts")) == expected


def test_pseudonymised_posts_have_no_input_row(score_in_process, output_directory, monkeypatch):
    monkeypatch.setenv("RAY_PERSONA_KEY", "0123456789abcdef")
    score_in_process(make_posts_table(1, 12), output_directory, models=["big5"], pseudonymise=True)
    assert "input_row" not in pd.read_parquet(output_directory / "posts")


def test_repeated_group_by_crosses_columns(score_in_process, output_directory):
    frame = make_posts_table(12, 6).to_pandas()
    frame = frame.assign(party=frame.index // 6 % 2, region=(frame.index % 3).map("region {}".format))
    record = score_in_process(
        frame, output_directory, models=["big5"], group_by=["party", "region", "party"], shard_size=20
    )
    assert record["group_columns"] == ["party", "region"]
    user_means = (
        pd.read_parquet(output_directory / "posts")
        .groupby(["party", "region", "user_id"])
        .big5_openness.mean()
    )
    expected = user_means.groupby(["party", "region"]).mean()
    actual = (
        pd.read_parquet(output_directory / "groups").set_index(["party", "region"]).big5_openness.sort_index()
    )
    assert len(actual) == 6
    pd.testing.assert_series_equal(actual, expected, atol=1e-6, check_dtype=False)


def test_unreadable_times_are_counted_in_record_and_summary(score_in_process, output_directory):
    frame = make_posts_table(2, 10).to_pandas().assign(created_at="2024-01-31 10:00")
    frame.loc[:3, "created_at"] = ["2024-02-30", "soon", "", None]
    record = score_in_process(frame, output_directory, models=["big5"])
    assert record["unreadable_times"] == 2
    assert "2 posts with an unreadable time" in format_summary(record, "out", is_new_run=True)


@pytest.mark.parametrize(("languages", "expected"), [(None, 4), ("en,es", 0), ("any", 0), ("es", 10)])
def test_other_language_posts_are_counted(score_in_process, output_directory, languages, expected):
    english = [f"We watered the garden and picked {count} tomatoes this morning" for count in range(10)]
    frame = pd.DataFrame({"text": [*english, *SPANISH]})
    record = score_in_process(frame, output_directory, models=["big5"], no_users=True, languages=languages)
    assert record["models"]["big5"]["posts_other_language"] == expected
    assert pd.read_parquet(output_directory / "posts").big5_openness.isna().sum() == expected
    assert (
        f"{expected} posts in another language" in format_summary(record, "out", is_new_run=True)
    ) == bool(expected)


def test_other_languages_make_a_different_run(score_in_process, output_directory):
    score_in_process(make_posts_table(1, 12), output_directory, models=["big5"])
    with pytest.raises(InputError, match="different options"):
        score_in_process(make_posts_table(1, 12), output_directory, models=["big5"], languages="any")


def test_input_replaced_during_run_leaves_no_record(score_in_process, output_directory, tmp_path):
    path = tmp_path / "posts.csv"
    make_posts_table(3, 12).to_pandas().to_csv(path, index=False)

    class InputReplacingExecutor(LocalExecutor):
        def run(self, function, items, placement):
            for item in super().run(function, items, placement):
                make_posts_table(4, 12).to_pandas().to_csv(path, index=False)
                yield item

    with pytest.raises(InputError, match=r"posts\.csv changed while it was read"):
        score_in_process(path, output_directory, InputReplacingExecutor(), models=["big5"], shard_size=1000)
    assert not output_directory.exists()
    assert score_in_process(path, output_directory, models=["big5"])["rows_read"] == 48


def test_groups_only_overwrite_names_edited_export(score_in_process, output_directory, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ray_persona"), "handlers", [])
    posts = make_posts_table(12, 6)
    score_in_process(posts, output_directory, models=["big5"], period="year")
    ray_persona.export(output_directory)
    with (output_directory / "users.csv").open("a") as export:
        export.write("edited\n")
    score_in_process(
        posts, output_directory, models=["big5"], period="year", groups_only=True, overwrite=True
    )
    assert "not part of this run: users.csv." in caplog.text.replace("'", "")


def test_loaded_model_keeps_its_languages(score_in_process, tiny_models, output_directory):
    posts = pd.DataFrame({"text": SPANISH})
    model = ray_persona.load(tiny_models["big5"], languages="es")
    record = score_in_process(posts, output_directory, model=model, no_users=True)
    assert record["models"]["big5"]["posts_other_language"] == 0
    with pytest.raises(InputError, match="different `languages`"):
        score_in_process(posts, output_directory, model=[model, tiny_models["emotion"]], no_users=True)
