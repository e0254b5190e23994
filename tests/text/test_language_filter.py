"""The language filter, through each entry point that uses it."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ray_persona
from ray_persona import InputError
from ray_persona.cli import main
from ray_persona.inference.api import read_configs
from ray_persona.inference.texts import TextBatch, UserTimeline
from ray_persona.text import language_filter, languages
from ray_persona.text.language_filter import find_readable_posts
from ray_persona.text.languages import detect_scripts, parse_languages
from ray_persona.text.normalization import clean_texts, mask_texts
from tests.factories import EMOTIONS, TRAITS, make_posts_table
from tests.scoring.corpora import CHINESE, SPANISH, read_output_table

ENGLISH = make_posts_table(1, 400, seed=3)["text"].unique().to_pylist()
FOREIGN = [f"{text} {index}" for index in range(15) for text in SPANISH]
GERMAN = "Heute haben wir im Garten endlich die Kartoffeln geerntet"


def find_readable(texts, *language_lists):
    masked = mask_texts(clean_texts(pa.array(texts, pa.string())))
    masks = find_readable_posts(masked, detect_scripts(masked), language_lists)
    return [masks[codes].tolist() for codes in language_lists]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SPANISH[0], False),
        (SPANISH[0].upper(), False),
        (GERMAN, False),
        ("@amie je suis très fatiguée https://example.com #monday #tired", False),
        ("Mañana vamos a ver The Office con mis hermanos", False),
        ("muchas gracias", False),
        (CHINESE, False),
        ("gracias", True),
        ("😀 123 !!!", True),
        ("Sunny afternoon @ Los Angeles, California", True),
        ("omg it’s so late already", True),
        ("WHY IS EVERY TRAIN LATE TODAY", True),
        ("We had huevos rancheros con salsa verde at the market", True),
    ],
)
def test_english_model_reads_only_english_or_undecidable_posts(text, expected):
    assert find_readable([text], ("en",)) == [[expected]]
    # Larger batches use Arrow's regular expressions instead of the `re2` module.
    assert find_readable([text, *ENGLISH[:20]], ("en",)) == [[expected] + [True] * 20]


def test_each_language_list_gets_its_own_result():
    texts = ["Watering tomatoes every single morning", SPANISH[0], GERMAN, CHINESE]
    expected = {
        ("en",): [True, False, False, False],
        ("de", "es"): [False, True, True, False],
        ("zh",): [False, False, False, True],
        (): [True, True, True, True],
        ("zu",): [True, True, True, False],  # the detector has no Zulu, so only the script is checked
    }
    assert find_readable(texts, *expected) == list(expected.values())
    assert [find_readable(texts, codes)[0] for codes in expected] == list(expected.values())


def test_detection_runs_once_for_all_models_and_never_without_languages(tiny_models, monkeypatch):
    detected = []

    def record_texts(texts, min_probability):
        detected.extend(texts.to_pylist())
        return languages.detect_probabilities(texts, min_probability)

    monkeypatch.setattr(language_filter, "detect_probabilities", record_texts)
    texts = [*ENGLISH[:30], *SPANISH]
    TextBatch(read_configs([tiny_models["big5"]]), texts)
    expected, detected[:] = sorted(detected), []
    UserTimeline(read_configs(list(tiny_models.values())), texts)
    assert sorted(detected) == expected != []

    monkeypatch.setattr(languages, "_load_detector", lambda: pytest.fail("The detector was used."))
    UserTimeline(read_configs(list(tiny_models.values()), "any"), texts)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(None, None), ([], None), ("any", ()), ("es, EN", ("en", "es")), (["es,en", "es"], ("en", "es"))],
)
def test_parse_languages(value, expected):
    assert parse_languages(value) == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [("english", "'english'"), ("en,xx", "'xx'"), ("", "code ''"), (["any", "en"], "either"), (3, "got 3")],
)
def test_parse_languages_rejects_invalid_values(value, message):
    with pytest.raises(InputError, match=message):
        parse_languages(value)


def test_load_replaces_languages_and_keeps_the_fingerprint(tiny_models):
    texts = [ENGLISH[0], SPANISH[0], GERMAN]
    fingerprints = set()
    for value, expected in [(None, [1, 0, 0]), ("en,es", [1, 1, 0]), ("any", [1, 1, 1])]:
        scorer = ray_persona.load(tiny_models["big5"], languages=value)
        assert scorer.predict(texts)["big5_openness"].is_valid().to_pylist() == expected
        fingerprints.add(scorer.configs[0].fingerprint)
    assert len(fingerprints) == 1


def test_batch_without_users_excludes_foreign_posts(score_in_process, output_directory):
    frame = pd.DataFrame({"text": [*ENGLISH[:5], *SPANISH], "post_id": list("abcdefghi")})
    score_in_process(frame, output_directory, models=["emotion"], no_users=True)
    posts = read_output_table(output_directory, "posts")
    assert sorted(posts.post_id[posts.emotion_joy.isna()]) == list("fghi")


@pytest.mark.parametrize("shard_size", [40, 10_000])
def test_profile_ignores_foreign_posts_for_any_shard_size(
    score_in_process, tiny_models, output_directory, shard_size
):
    texts = [*ENGLISH, *FOREIGN[:40]]
    frame = pd.DataFrame({"user_id": "bilingual", "text": texts}).sample(frac=1, random_state=shard_size)
    record = score_in_process(frame, output_directory, shard_size=shard_size)
    assert (record["timings"]["shards"] > 5) == (shard_size == 40)

    unfiltered = ray_persona.load(list(tiny_models.values()), "fp32", languages="any").profile(ENGLISH)
    expected = {
        name: value
        for name, value in unfiltered.items()
        if name.startswith(tuple(tiny_models)) and not name.endswith("_percentile")
    }
    python_row = ray_persona.load(list(tiny_models.values()), "fp32").profile(texts)
    for row in (read_output_table(output_directory, "users").iloc[0], python_row):
        assert row["n_posts"] == len(texts)
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_counts_cover_script_post_language_and_user_language(tiny_models):
    configs = read_configs([tiny_models["big5"], tiny_models["mbti"]])
    for texts, expected in [([*ENGLISH[:40], CHINESE, GERMAN], 2), ([*FOREIGN[:30], ENGLISH[0]], 31)]:
        batch = UserTimeline(configs, texts).batch
        assert batch.count_other_language_posts() == {"big5": expected, "mbti": expected}


def test_evaluate_excludes_and_counts_foreign_posts(tiny_models, tmp_path, capsys):
    texts = [*ENGLISH[:40], *FOREIGN[:10]]
    labels = np.random.default_rng(0).integers(2, size=(len(texts), len(EMOTIONS)))
    frame = pd.DataFrame(labels, columns=EMOTIONS).assign(text=texts)
    model = tiny_models["emotion"]
    result = ray_persona.evaluate(model, frame, precision="fp32")
    assert (result["posts"], result["other_language"]) == (40, {"posts": 10, "users": 0})
    expected = ray_persona.evaluate(model, frame[:40], precision="fp32", languages="any")
    assert result["metrics"] == expected["metrics"]
    with pytest.raises(InputError, match=r"None of the 10 labelled posts.*--languages any"):
        ray_persona.evaluate(model, frame[40:])

    frame.to_csv(path := tmp_path / "labelled.csv", index=False)
    assert not main(["evaluate", str(model), str(path)])
    assert "Excluded for another language (posts: 10)" in capsys.readouterr().out
    assert not main(["evaluate", str(model), str(path), "--languages", "en", "--languages", "es", "--json"])
    assert json.loads(capsys.readouterr().out)["posts"] == 50


def test_evaluate_counts_excluded_users_and_keeps_labels_of_excluded_rows(tiny_models):
    labels = pd.DataFrame(np.random.default_rng(0).normal(size=(7, len(TRAITS))), columns=TRAITS)
    labels["user_id"] = [f"user{index}" for index in range(7)]
    english = make_posts_table(6, 30).select(["user_id", "text"]).to_pandas()
    spanish = pd.DataFrame({"user_id": "user6", "text": [*FOREIGN[:30], ENGLISH[0]]})
    frame = pd.concat([labels.assign(text=SPANISH[0]), english, spanish], ignore_index=True)
    result = ray_persona.evaluate(tiny_models["big5"], frame, precision="fp32")
    assert result["other_language"] == {"posts": 7 + 31, "users": 1}
    expected = ray_persona.evaluate(tiny_models["big5"], english.merge(labels), precision="fp32")
    assert result["metrics"] == expected["metrics"]


def test_exclusion_rates_on_real_tweets(real_data):
    tweets = pd.read_parquet(real_data / "umsab/test.parquet")
    (readable,) = find_readable(tweets.text[tweets.language != "english"].tolist(), ("en",))
    assert np.mean(readable) <= 0.15
    for name in ("emoji", "irony", "sentiment"):
        texts = pd.read_parquet(real_data / f"tweeteval/{name}-test.parquet").text.tolist()
        assert np.mean(find_readable(texts, ("en",))) >= 0.99, name
