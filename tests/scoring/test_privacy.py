"""`--pseudonymise` and `--groups-only`."""

import pandas as pd
import pytest

from ray_persona import InputError
from tests.scoring.corpora import (
    GROUP_OPTIONS,
    TABLE_KEYS,
    assert_same_results,
    read_output_table,
)

KEY = "an invented key for these tests"


@pytest.fixture(autouse=True)
def set_pseudonym_key(monkeypatch):
    monkeypatch.setenv("RAY_PERSONA_KEY", KEY)


def read_all_text(out):
    files = [file for file in out.rglob("*") if file.is_file()]
    parts = (
        pd.read_parquet(file).to_csv() if file.suffix == ".parquet" else file.read_text() for file in files
    )
    return "\n".join([*parts, *(file.name for file in files)])


def test_pseudonymise_preserves_scores(score_in_process, varied_corpus, reference_output, output_directory):
    score_in_process(varied_corpus, output_directory, pseudonymise=True, shard_size=100, **GROUP_OPTIONS)
    assert_same_results(output_directory, reference_output, ["groups", "trends"])
    for table in ("posts", "users"):
        actual, expected = (
            read_output_table(directory, table).select_dtypes("number")
            for directory in (output_directory, reference_output)
        )
        for name in actual:
            assert actual[name].sort_values().tolist() == pytest.approx(
                expected[name].sort_values().tolist(), abs=1e-5, nan_ok=True
            )
    times = read_output_table(output_directory, "posts").created_at.dropna()
    assert sorted(times) == sorted(
        read_output_table(reference_output, "posts").created_at.dropna().dt.floor("D")
    )
    assert not set(read_output_table(output_directory, "posts").text_hash) & set(
        read_output_table(reference_output, "posts").text_hash
    )


def test_pseudonymise_removes_all_raw_values(score_in_process, tmp_path, output_directory, monkeypatch):
    frame = pd.DataFrame(
        {
            "writer": ["rawname", "rawname", "rawother"],
            "id": ["900100", "900200", "900300"],
            "parent_id": [900300, 900100, 900100],
            "bio": "rawbio",
            "tags": [["rawtag"]] * 3,
            "likes": [1, 2, 3],
            "text": ["rawtext one", "rawtext two", ""],
        }
    )
    frame.to_parquet(file := tmp_path / "rawfile.parquet")
    options = {
        "keep": ["id", "parent_id", "bio", "tags", "likes"],
        "user_column": "writer",
        "group_by": "writer",
    }
    options |= {"where": "writer!=rawexcluded", "pseudonymise": True}
    score_in_process(file, output_directory, **options)
    content, posts = (
        read_all_text(output_directory),
        read_output_table(output_directory, "posts").sort_values("likes"),
    )
    for raw in ("raw", "900100", "900200", "900300", KEY):
        assert raw not in content.replace(str(tmp_path.parent), "")
    assert list(posts.likes) == [1, 2]
    assert posts.parent_id.iloc[1] == posts.post_id.iloc[0]
    with pytest.raises(InputError, match="identifies a post's author"):
        score_in_process(file, output_directory, **options | {"keep": "text"})
    monkeypatch.setenv("RAY_PERSONA_KEY", KEY[::-1])
    score_in_process(file, output_directory, **options, overwrite=True)
    assert read_output_table(output_directory, "users").user_id[0] != posts.user_id.iloc[0]
    monkeypatch.delenv("RAY_PERSONA_KEY")
    with pytest.raises(InputError, match="RAY_PERSONA_KEY"):
        score_in_process(file, output_directory, **options)


def test_groups_only_omits_users_and_small_groups(
    score_in_process, varied_corpus, reference_output, output_directory
):
    record = score_in_process(varied_corpus, output_directory, groups_only=True, **GROUP_OPTIONS)
    assert sorted(path.name for path in output_directory.iterdir()) == ["groups", "run.json", "trends"]
    assert "user1" not in read_all_text(output_directory)
    assert record["groups"] == {"written": 2, "hidden": 1}
    for table in ("groups", "trends"):
        published, keys = read_output_table(output_directory, table), TABLE_KEYS[table]
        expected = published[keys].merge(read_output_table(reference_output, table), on=keys)
        assert len(published) and published.n_users.min() >= 10 and published.big5_openness.notna().all()
        pd.testing.assert_frame_equal(
            published, expected.where(published.notna()), atol=1e-5, check_dtype=False
        )
