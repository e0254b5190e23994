"""The statistics of `compare`, against NumPy, SciPy and statsmodels, and in simulations."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats
from statsmodels.regression.linear_model import OLS

import ray_persona
from ray_persona import InputError
from ray_persona.analysis.compare import regression, words
from ray_persona.analysis.compare.api import run_comparison
from ray_persona.analysis.compare.options import CompareOptions
from ray_persona.analysis.compare.results import depends_on_length
from ray_persona.profiles.observations import format_text_set_column
from tests.analysis.synthetic_run import write_run, write_run_from_posts
from tests.factories import WORDS

SCORES = ["m_0", "m_1", "m_2"]
SPLIT = "2024-03-01"
NULL_SCORE_COUNT = 1000


def simulate_study(user_count=150, score_count=3, seed=0):
    """Simulate users with skewed activity, and posts in overlapping forums. No variable affects a score."""
    rng = np.random.default_rng(seed)
    users = pd.DataFrame(
        {
            "party": rng.choice(["green", "red", "blue"], user_count, p=[0.5, 0.3, 0.2]),
            "age": rng.integers(18, 70, user_count),
            "gender": rng.choice(["f", "m", "x"], user_count),
            "user_id": [f"user{index:04d}" for index in range(user_count)],
        }
    ).set_index("user_id")
    post_counts = np.ceil(rng.lognormal(np.where(users.party == "red", 0.7, 1.8), 1)).astype(int)
    writers = np.repeat(np.arange(user_count), post_counts)
    values = rng.normal(size=(user_count, score_count))[writers] + rng.normal(
        0, 2, (len(writers), score_count)
    )
    columns = {
        "user_id": users.index[writers],
        "n_words": rng.integers(3, 40, len(writers)),
        "forum": np.where(rng.random(len(writers)) < rng.random(user_count)[writers], "cats", "dogs"),
        "created_at": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(120, size=len(writers)), "D"),
    }
    scores = pd.DataFrame(values.astype(np.float32).astype(float)).add_prefix("m_")
    return users, pd.DataFrame(columns).join(scores)


def compare_scores(out, users=None, **options):
    metadata = None if users is None else users.reset_index()
    return ray_persona.compare(out, metadata=metadata, no_save=True, **options).to_pandas()


def fit_reference(outcome, design, clusters=None):
    """Return the estimates, errors and p values of HC3 or CR1 regression, from the textbook formulas."""
    x, y = np.column_stack([np.ones(len(outcome)), design]).astype(float), outcome.to_numpy()
    (row_count, term_count), bread = x.shape, np.linalg.inv(x.T @ x)
    estimates = bread @ x.T @ y
    residuals = y - x @ estimates
    if clusters is None:
        gradients = x * (residuals / (1 - np.diag(x @ bread @ x.T)))[:, None]
        factor, degrees_of_freedom = 1, row_count - term_count
    else:
        gradients = pd.DataFrame(x * residuals[:, None]).groupby(np.asarray(clusters)).sum().to_numpy()
        degrees_of_freedom = len(gradients) - 1
        factor = len(gradients) / degrees_of_freedom * (row_count - 1) / (row_count - term_count)
    errors = np.sqrt(np.diag(factor * bread @ gradients.T @ gradients @ bread))
    return np.array([estimates, errors, 2 * stats.t.sf(abs(estimates / errors), degrees_of_freedom)]).T


def assert_matches(rows, expected):
    assert rows[["estimate", "se", "p"]].to_numpy() == pytest.approx(np.array(expected), rel=1e-4, abs=1e-6)


def compute_changes(posts, keys=("user_id",)):
    before, after = (
        posts[mask].groupby(list(keys))[[*SCORES, "n_words"]].mean()
        for mask in (posts.created_at < SPLIT, posts.created_at >= SPLIT)
    )
    return (after - before).dropna()


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    users, posts = simulate_study()
    means = posts.groupby("user_id")[[*SCORES, "n_words"]].mean()
    return write_run_from_posts(tmp_path_factory.mktemp("study") / "out", posts), users, posts, means


def test_levels_with_controls_match_hc3(study, monkeypatch):
    monkeypatch.setattr(regression, "_MAX_BLOCK_CELLS", 300)
    out, users, _, means = study
    rows = compare_scores(out, users, by="party", control=["age", "gender"])
    assert rows.contrast.tolist() == ["blue vs green", "red vs green"] * 3 and set(rows.n_users) == {150}
    design = np.column_stack(
        [users.party == "blue", users.party == "red", users.age, users.gender == "m", users.gender == "x"]
    )
    assert_matches(rows, np.concatenate([fit_reference(means[name], design)[1:3] for name in SCORES]))
    assert rows.q.to_numpy() == pytest.approx(stats.false_discovery_control(rows.p))
    adjusted = [fit_reference(means[name], np.c_[design, means.n_words])[1:3, 2] for name in SCORES]
    expected_q = stats.false_discovery_control(np.concatenate(adjusted))
    assert rows.q_length_adjusted.to_numpy() == pytest.approx(expected_q, rel=1e-4)

    fit = OLS(means.m_0.to_numpy(), np.c_[np.ones(150), design]).fit(cov_type="HC3", use_t=True)
    assert rows[["low", "high"]][:2].to_numpy() == pytest.approx(fit.conf_int()[1:3], abs=1e-5)
    assert rows.omnibus_p[0] == pytest.approx(float(fit.f_test(np.eye(6)[1:3]).pvalue), rel=1e-4)
    assert rows.omnibus_q[::2].to_numpy() == pytest.approx(stats.false_discovery_control(rows.omnibus_p[::2]))
    by_party = means.m_0.groupby(users.party)
    pooled_std = np.average(by_party.var(), weights=by_party.size() - 1) ** 0.5
    assert rows.effect_size[0] == pytest.approx(rows.estimate[0] / pooled_std, rel=1e-5)


def test_reference_sets_the_sign(study):
    out, users, _, means = study
    rows = compare_scores(out, users, by="party", reference="RED").query("level == 'green'")
    expected = means[SCORES].groupby(users.party).mean()
    assert rows.estimate.to_numpy() == pytest.approx(expected.loc["green"] - expected.loc["red"], abs=1e-6)


def test_slope_matches_hc3_and_pearson(study):
    out, users, _, means = study
    rows = compare_scores(out, users.astype({"age": str}), by="age")
    assert_matches(rows, [fit_reference(means[name], users.age)[1] for name in SCORES])
    assert rows.effect_size.to_numpy() == pytest.approx(means[SCORES].corrwith(users.age), abs=1e-6)


def test_reference_makes_a_number_categorical(study):
    out, users, _, _ = study
    rows = compare_scores(out, users.assign(wave=users.age % 3 * 5.0), by="wave", reference=5.0)
    assert rows.contrast[:2].tolist() == ["0 vs 5", "10 vs 5"]


def test_overlapping_levels_are_clustered_by_user(study):
    out, users, posts, _ = study
    rows = compare_scores(out, users, by="forum", reference="cats", control="age")
    cells = posts.groupby(["user_id", "forum"], as_index=False)[SCORES].mean()
    design = np.c_[cells.forum == "dogs", cells.user_id.map(users.age)]
    assert_matches(rows, [fit_reference(cells[name], design, cells.user_id)[1] for name in SCORES])
    assert len(cells) > 200 and set(rows.n_users) == {150}


def test_per_post_control_is_the_share_of_posts(study):
    out, users, posts, means = study
    design = np.c_[users.age, (posts.forum == "dogs").groupby(posts.user_id).mean()]
    rows = compare_scores(out, users, by="age", control="forum")
    assert_matches(rows, [fit_reference(means[name], design)[1] for name in SCORES])


@pytest.mark.parametrize("control", [(), "age"])
def test_split_is_the_paired_t_test(study, control):
    out, users, posts, _ = study
    rows, changes = compare_scores(out, users, split_at=SPLIT, control=control), compute_changes(posts)
    p_values = stats.ttest_1samp(changes[SCORES], 0).pvalue
    assert_matches(rows, np.c_[changes[SCORES].mean(), changes[SCORES].sem(), p_values])
    assert set(rows.n_users) == {len(changes)} and len(changes) < 150
    adjusted = [fit_reference(changes[name], changes.n_words)[0, 2] for name in SCORES]
    assert rows.p_length_adjusted.to_numpy() == pytest.approx(adjusted, rel=1e-4)


def test_difference_in_differences(study):
    out, users, posts, _ = study
    users = users.assign(is_green=users.party == "green")
    rows = compare_scores(out, users, split_at=SPLIT, by="is_green", reference=False, control="age")
    changes = compute_changes(posts)
    design = users.loc[changes.index, ["is_green", "age"]]
    assert_matches(rows, [fit_reference(changes[name], design)[1] for name in SCORES])

    rows = compare_scores(out, split_at=SPLIT, by="forum", reference="cats")
    cells = compute_changes(posts, ["user_id", "forum"]).reset_index()
    assert_matches(
        rows, [fit_reference(cells[name], cells.forum == "dogs", cells.user_id)[1] for name in SCORES]
    )


def test_exclusions_are_counted(study):
    out, users, posts, means = study
    metadata = users.assign(age=users.age.where(np.arange(150) % 10 > 0))[5:]
    metadata.loc["stranger"] = ["red", 30, "f"]
    options = CompareOptions(by="age", metadata=metadata.reset_index(), exclude_thin=True, no_save=True)
    comparison, _ = run_comparison(out, options)
    ages = metadata.age.drop("stranger").dropna()
    kept_ages = ages[posts.groupby("user_id").n_words.sum() >= 100]
    assert_matches(
        pd.DataFrame(comparison.rows[:1]), [fit_reference(means.m_0[kept_ages.index], kept_ages)[1]]
    )
    assert (
        "excluded 5 without a row in the metadata, 14 without a value of age and "
        f"{len(ages) - len(kept_ages)} with too little text"
    ) in comparison.methods
    assert "5 had no row in the metadata, and 1 of its rows matched no user" in comparison.methods


@pytest.mark.parametrize("options", [{"by": "party"}, {"by": "forum"}, {"by": "age"}, {"split_at": SPLIT}])
def test_duplicate_users_are_one_observation(study, tmp_path, options):
    out, users, posts, _ = study
    posts = posts.assign(text_hash=posts.index.astype(str))
    original = posts.user_id.value_counts().index[0]
    copies = {f"copy{index}": original for index in range(40)}
    copied_posts = [posts[posts.user_id == original].assign(user_id=name) for name in copies]
    copied_out = write_run_from_posts(tmp_path / "out", pd.concat([posts, *copied_posts], ignore_index=True))
    copied_users = pd.concat([users, users.loc[[original] * 40].set_axis(list(copies))]).rename_axis(
        "user_id"
    )
    rows, expected = (
        compare_scores(copied_out, copied_users, **options),
        compare_scores(out, users, **options),
    )
    assert_matches(rows, expected[["estimate", "se", "p"]])
    assert (rows.n_users == expected.n_users + 40).all() and (rows.n_independent == expected.n_users).all()


def test_singleton_control_level_has_no_influence(study):
    out, users, _, _ = study
    users = users.assign(gender=["unique", *users.gender[1:]])
    rows, expected = (compare_scores(out, table, by="age", control="gender") for table in (users, users[1:]))
    assert rows[["estimate", "se"]].to_numpy() == pytest.approx(expected[["estimate", "se"]].to_numpy())


@pytest.fixture(scope="module")
def null_study(tmp_path_factory):
    users, posts = simulate_study(300, NULL_SCORE_COUNT, seed=1)
    users["club"] = np.where(np.arange(300) < 6, "small", "large")
    return write_run_from_posts(tmp_path_factory.mktemp("null") / "out", posts), users


@pytest.mark.parametrize(
    "options",
    [
        {"by": "party", "control": ["age", "gender"]},
        {"by": "age"},
        {"by": "forum"},
        {"by": "club"},
        {"split_at": SPLIT},
        {"split_at": SPLIT, "by": "party"},
        {"split_at": SPLIT, "by": "forum"},
    ],
    ids=str,
)
def test_false_positive_rate_is_five_percent(null_study, options):
    rows = compare_scores(*null_study, **options)
    low, high = np.array(stats.binom.interval(0.999, NULL_SCORE_COUNT, 0.05)) / NULL_SCORE_COUNT
    if options.get("by") == "club":  # the test of a small level may be conservative
        low = 0.01
    for name in ("p", "p_length_adjusted", "omnibus_p"):
        assert rows[name].isna().all() or low <= (rows[name] < 0.05).mean() <= high, name
    assert rows.p.notna().all() and (rows.q < 0.05).sum() <= 2


@pytest.mark.parametrize("level_size", [19, 20])
def test_skewed_scores_in_unbalanced_levels(tmp_path, level_size):
    scores = pd.DataFrame(np.random.default_rng(0).lognormal(0, 1.5, (150, NULL_SCORE_COUNT))).add_prefix(
        "m_"
    )
    is_small = np.arange(150) < level_size
    posts = scores.assign(user_id=scores.index.astype(str), n_words=9, club=np.where(is_small, "a", "b"))
    out = write_run_from_posts(tmp_path / "out", posts)
    comparison, _ = run_comparison(out, CompareOptions(by="club", no_save=True))
    rows = pd.DataFrame(comparison.rows)
    expected = np.array([fit_reference(scores[name], is_small)[1] for name in scores])
    assert (expected[:, 2] < 0.05).mean() > 0.1 and (rows.p_skew_adjusted < 0.05).mean() < 0.05
    has_warning = "may be false positives" in " ".join(comparison.notes)
    if level_size < regression.SMALL_LEVEL_SIZE:
        assert (rows.p < 0.05).mean() < 0.05 and not has_warning
    else:
        assert_matches(rows, expected)
        assert set(rows.se_type) == {"HC3"} and has_warning


def test_models_share_a_design_only_for_the_same_users(study, tmp_path):
    out, users, _, means = study
    table = pd.read_parquet(out / "users").rename(columns={name: f"{name}_score" for name in SCORES})
    for name in SCORES:
        table[f"{name}_status"], table[format_text_set_column(name)] = "ok", table.user_id
    table.loc[:9, "m_1_score"] = np.nan
    columns = {name: [f"{name}_score"] for name in SCORES}
    out = write_run(tmp_path / "out", {"users": pa.Table.from_pandas(table)}, columns)
    rows = compare_scores(out, users, by="age")
    starts = zip(SCORES, (0, 10, 0), strict=True)
    assert_matches(rows, [fit_reference(means[name][start:], users.age[start:])[1] for name, start in starts])
    assert rows.n_users.tolist() == [150, 140, 150]


@pytest.mark.parametrize("options", [{"by": "forum"}, {"split_at": SPLIT}])
def test_length_adjustment_removes_a_length_confound(tmp_path, options):
    _, posts = simulate_study(400, seed=2)
    is_exposed = posts.forum == "dogs" if "by" in options else posts.created_at >= SPLIT
    posts["n_words"] += 12 * is_exposed
    posts["m_0"] += 0.15 * posts.n_words
    posts["m_1"] += 2 * is_exposed
    out = write_run_from_posts(tmp_path / "out", posts)
    comparison, _ = run_comparison(out, CompareOptions(no_save=True, **options))
    confounded, real, _ = comparison.rows
    assert confounded["q"] < 1e-6 and confounded["q_length_adjusted"] > 0.05
    assert real["q"] < 1e-6 and real["q_length_adjusted"] < 1e-4
    assert list(map(depends_on_length, comparison.rows)) == [True, False, False]
    assert "1 of those (†) does not survive" in comparison.summarize_findings()


def test_length_that_is_constant_or_collinear(study, tmp_path):
    out, users, posts, _ = study
    rows = compare_scores(write_run_from_posts(tmp_path / "out", posts.assign(n_words=9)), users, by="party")
    assert rows.q_length_adjusted.tolist() == rows.q.tolist()
    controlled = compare_scores(out, users, by="party", control="words_per_post")
    expected = compare_scores(out, users, by="party").q_length_adjusted.to_numpy()
    assert controlled.q.to_numpy() == pytest.approx(expected)
    assert controlled.q_length_adjusted.tolist() == controlled.q.tolist()
    assert compare_scores(out, by="words_per_post").q_length_adjusted.isna().all()


def test_sparse_and_constant_scores(study, tmp_path):
    _, users, posts, _ = study
    users = users.assign(club=np.where(np.arange(150) < 20, "small", "large"))
    posts = posts.assign(m_1=0.1, m_2=posts.user_id.isin(users.index[20::8]).astype(float))
    options = CompareOptions(by="club", metadata=users.reset_index(), no_save=True)
    comparison, _ = run_comparison(write_run_from_posts(tmp_path / "out", posts), options)
    assert [row["score"] for row in comparison.rows] == ["m_0", "m_2"]
    assert "constant or fitted exactly: 'm_1'" in " ".join(comparison.notes)
    means, is_small = posts.groupby("user_id").m_2.mean(), users.club == "small"
    assert fit_reference(means, is_small)[1, 2] < 1e-4
    assert comparison.rows[1]["p"] == pytest.approx(stats.ttest_ind(means[is_small], means[~is_small]).pvalue)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to compare"),
        ({"by": "prty"}, "no column 'prty' for --by. Did you mean 'party'"),
        ({"by": "party", "reference": "pink"}, "'pink' is not a level of 'party'.*'blue'"),
        ({"by": "country"}, "--by 'country' is constant"),
        ({"by": "year"}, "--by 'year' is constant"),
        ({"by": "party", "control": "year"}, "--control 'year' is constant"),
        ({"by": "party", "control": "country"}, "--control 'country' is constant"),
        ({"by": "party", "control": "party"}, "'party' is also --by"),
        ({"by": "party", "control": ["age", "born"]}, "--control 'born' is collinear with --control 'age',"),
        ({"by": "party", "control": "is_red"}, "--control 'is_red' is collinear with --by 'party',"),
        ({"by": "party", "control": "nickname"}, "'nickname' is not numeric, and has 150 levels"),
        ({"by": "nickname"}, "'nickname': the reference level has 1, and the largest other level has 1"),
        ({"by": "rare"}, "Too few users for --by 'rare': only 2 differ"),
        ({"by": "mostly_missing"}, "Too few users: 3"),
        ({"by": "party", "control": "missing"}, "'missing' has no value"),
        ({"split_at": "2030"}, "Too few users: 0 have scored posts both before and after"),
        ({"split_at": "spring"}, "Invalid --split-at 'spring'"),
        ({"by": "party", "output": "table.xlsx"}, "must end in .csv or .parquet"),
    ],
)
def test_errors_name_the_cause(study, options, message):
    out, users, _, _ = study
    indices = np.arange(150)
    users = users.assign(country="nl", year=2024, born=2024 - users.age, is_red=users.party == "red")
    users = users.assign(nickname=users.index, rare=1 * (indices < 2), missing=None)
    with pytest.raises(InputError, match=message):
        compare_scores(out, users.assign(mostly_missing=users.age.where(indices < 3)), **options)


@pytest.fixture(scope="module")
def text_study(tmp_path_factory):
    """Add text in which party, age, forum and time each have a word. Age also differs by party."""
    rng, (users, posts) = np.random.default_rng(0), simulate_study(240, seed=3)
    users["party"] = users.party.replace("blue", "red")
    users["age"] += 20 * (users.party == "red")
    probabilities = {
        "cash": np.where(posts.user_id.map(users.party) == "red", 0.8, 0.1),
        "pension": (posts.user_id.map(users.age) - 18) / 72,
        "woof": np.where(posts.forum == "dogs", 0.7, 0.1),
        "spring": np.where(posts.created_at >= SPLIT, 0.7, 0.1),
    }
    tokens = [
        np.where(rng.random(len(posts)) < values, word, "the") for word, values in probabilities.items()
    ]
    tokens += list(rng.choice(WORDS, (12, len(posts))))
    posts["text"] = [" ".join(post_tokens) for post_tokens in zip(*tokens, strict=True)]
    posts.loc[posts.user_id.isin(users.index[users.party == "red"][:4]), "text"] += " secret"
    return write_run_from_posts(tmp_path_factory.mktemp("text") / "out", posts), users, posts


def find_words(out, users, **options):
    comparison, _ = run_comparison(out, CompareOptions(metadata=users.reset_index(), no_save=True, **options))
    return pd.DataFrame(comparison.words), comparison.methods


def test_words_follow_the_variable_under_controls(text_study):
    out, users, posts = text_study
    unadjusted, _ = find_words(out, users, by="party", reference="green")
    rows, _ = find_words(out, users, by="party", reference="green", control="age")
    assert rows.term[0] == "cash" and ("money", "category") in set(zip(rows.term, rows.kind, strict=True))
    assert "pension" in set(unadjusted.term) - set(rows.term) and "secret" not in set(unadjusted.term)
    counts = pd.DataFrame({"cash": posts.text.str.count("cash"), "all": posts.text.str.count(" ") + 1})
    sums = counts.groupby(posts.user_id).sum()
    expected = fit_reference(100 * sums["cash"] / sums["all"], np.c_[users.party == "red", users.age])[1]
    assert rows.estimate[0] == pytest.approx(expected[0], rel=1e-5) and rows.se[0] >= expected[1] * 0.9999


@pytest.mark.parametrize(
    ("options", "word"), [({"by": "forum", "reference": "cats"}, "woof"), ({"split_at": SPLIT}, "spring")]
)
def test_words_on_a_bounded_sample(text_study, monkeypatch, options, word):
    monkeypatch.setattr(words, "MAX_USERS", 100)
    monkeypatch.setattr(words, "MAX_POSTS", 600)
    rows, methods = find_words(*text_study[:2], **options)
    assert rows.term[0] == word and rows.estimate[0] > 0 and len(rows.query("kind == 'word'")) <= 3
    assert 50 <= rows.n_users[0] <= 100 and int(methods.split(" posts by ")[-2].split()[-1]) <= 600
