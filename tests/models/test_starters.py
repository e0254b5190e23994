"""Behaviour of the starter models, on the demo's invented posts and on the real corpora."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import ray_persona
from ray_persona.models.config import STARTERS, STARTERS_DIRECTORY
from ray_persona.models.devices import supports_bf16
from tests.models.gpu import parametrize_devices

DEMO = pd.read_csv(Path(__file__).parents[2] / "examples" / "posts.csv").dropna(subset="text")


@pytest.fixture(scope="module")
def starters():
    return ray_persona.load(STARTERS)


def build_profiles(scorer, posts, transform=lambda text: text):
    rows = [scorer.profile(texts.map(transform)) for _, texts in posts.groupby("user_id")["text"]]
    return pd.DataFrame(rows)


def select_scores(scorer, users):
    return users[[column for config in scorer.configs for column in config.score_columns]].dropna()


def add_typos(text):
    """Swap two letters in every tenth word."""
    words = text.split()
    for index in range(len(text) % 10, len(words), 10):
        if (word := words[index]).isalpha() and len(word) > 3:
            words[index] = word[0] + word[2] + word[1] + word[3:]
    return " ".join(words)


def test_starters_fit_size_limit():
    assert sum(file.stat().st_size for file in STARTERS_DIRECTORY.rglob("*") if file.is_file()) < 20e6


def test_scores_ignore_links_mentions_and_type_names(starters):
    posts = DEMO[DEMO["user_id"].isin(DEMO["user_id"].unique()[:3])]
    first, second = (
        build_profiles(starters, posts, lambda text, suffix=suffix: text + suffix)
        for suffix in (" @ann https://a.example/1 as an INFJ", " @bo_2 www.b.example/x?y as an estp")
    )
    pd.testing.assert_frame_equal(select_scores(starters, first), select_scores(starters, second), atol=1e-6)


@pytest.mark.parametrize(
    ("transform", "max_fraction"), [(str.upper, 0.02), (str.lower, 0.02), (add_typos, 0.35)]
)
def test_typos_and_case_shift_profiles_less_than_user_variation(starters, transform, max_fraction):
    before, after = (
        select_scores(starters, build_profiles(starters, DEMO)),
        select_scores(starters, build_profiles(starters, DEMO, transform)),
    )
    for config in starters.configs:
        columns = config.score_columns
        assert (after - before)[columns].abs().mean().sum() < max_fraction * before[columns].std().sum()


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("Thank you so much for your help!", "gratitude"),
        ("I'm terrified of what happens next.", "fear"),
        ("How does that even work?", "curiosity"),
        ("I am so sorry, that was my fault.", "remorse"),
    ],
)
def test_explicit_emotions_are_predicted(starters, text, label):
    assert label in starters.predict([text])["emotion_labels"][0].as_py()


def test_single_post_types_stay_near_base_rates(starters):
    config = next(config for config in starters.configs if config.name == "mbti")
    single_post_profiles = pd.DataFrame([starters.profile([text]) for text in DEMO["text"].unique()[:40]])
    assert (single_post_profiles[config.score_columns] - config.label_means).abs().max(axis=None) < 0.3


@pytest.fixture(scope="module")
def timelines(real_data):
    tweets = pd.read_parquet(real_data / "timelines" / "tweets.parquet")
    return tweets[tweets["user_id"].isin(tweets["user_id"].unique()[:40])].groupby("user_id").head(400)


@pytest.fixture
def reduced_precision(monkeypatch):
    """Make `auto` select the 16-bit and 8-bit paths on any processor, so that it never equals fp32.

    Without bf16 instructions, torch multiplies 8-bit matrices in a slow scalar loop. The fp32 product of the
    same integers replaces it there: that is exact up to 2**24.
    """
    if not supports_bf16("cpu"):
        capabilities = dict(torch.cpu.get_capabilities()) | {"avx512_bf16": True}
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
        monkeypatch.setattr(torch, "_int_mm", lambda left, right: (left.float() @ right.float()).int())


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.usefixtures("reduced_precision")
@parametrize_devices
def test_real_users_differ_and_auto_agrees_with_fp32(starters, timelines, device):
    users, fp32 = (
        build_profiles(ray_persona.load(STARTERS, precision, device=device), timelines)
        for precision in ("auto", "fp32")
    )
    for column, values in select_scores(starters, users).items():
        assert values.std() > (0.02 if column.startswith("mbti") else users[f"{column}_se"].mean()), column
        assert values.corr(fp32[column]) >= 0.999, column
        assert not values.equals(fp32[column]), f"`auto` computed {column} in fp32"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.usefixtures("reduced_precision")
@parametrize_devices
@pytest.mark.parametrize(
    ("starter", "data", "labels", "floors"),
    [
        ("emotion", "goemotions/test.tsv", None, {"micro_f1": 0.58, "macro_f1": 0.5}),
        ("big5", "essays/test.csv", None, {"r": 0.2}),
        ("big5", "persuasion/test.csv", "persuasion/users.csv", {"r": 0.15}),
        ("mbti", "kaggle-mbti/test.csv", None, {"mix_weighted_auc": 0.75}),
    ],
)
def test_starters_meet_accuracy_floors_at_both_precisions(starter, data, labels, floors, device, real_data):
    options = {"labels": labels and str(real_data / labels), "gpu": device == "cuda"}
    auto, fp32 = (
        ray_persona.evaluate(starter, real_data / data, precision=precision, **options)
        for precision in ("auto", "fp32")
    )
    assert (auto["precision"], fp32["precision"]) == ("bf16", "fp32")
    for metric, floor in floors.items():
        auto_value, fp32_value = (result["metrics"][metric]["value"] for result in (auto, fp32))
        assert min(auto_value, fp32_value) >= floor
        assert auto_value == pytest.approx(fp32_value, abs=0.003)
