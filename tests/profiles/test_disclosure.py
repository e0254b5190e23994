"""Under --groups-only, no linear combination of published values isolates under ten users."""

from collections import Counter
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import null_space, orth

from tests.factories import make_posts_table, save_tiny_model
from tests.scoring.corpora import CHINESE, read_output_table, read_record

COLUMNS = ["user_id", "community", "month", "is_readable"]
PER_USER_COLUMNS = ["mbti_thinking", "mbti_thinking_se", "mbti_n_thin_users"]


@pytest.fixture(scope="module")
def score_rows(score_in_process, tmp_path_factory):
    """Score a post for each (user, community, month, is_readable), and return the posts."""
    model = save_tiny_model(tmp_path_factory.mktemp("model") / "mood", "mood", "ngram", "traits", ["calm"])

    def score(rows, out, extra_models=(), **options):
        posts = pd.DataFrame(rows, columns=COLUMNS).astype({"user_id": str})
        texts = make_posts_table(1, len(posts)).to_pandas().text
        posts["text"] = texts.where(posts.is_readable, CHINESE) + " " + posts.index.astype(str)
        posts["period"] = [None if pd.isna(month) else f"2024-0{month:.0f}-01" for month in posts.month]
        posts = posts.assign(created_at=posts.period, site=np.where(posts.community == "a", "x", "y"))
        options = {"group_by": "community", "period": "month", "groups_only": True} | options
        score_in_process(posts.drop(columns="period"), out, model=[model, *extra_models], **options)
        return posts

    return score


def make_rows(users, months, community="a", is_readable=True):
    return [(user, community, month, is_readable) for user, month in product(users, months)]


def can_isolate_users(forms, users):
    """Return whether a non-zero combination of `forms` [rows, variables] depends on under ten users.

    The search is exhaustive: each class of users with equal coefficients is either cancelled, which
    restricts the combinations to a null space, or counted against a budget of nine.
    """
    if not forms:
        return False
    matrix, users = np.transpose(forms), np.asarray(users)
    classes = Counter(frozenset(map(tuple, matrix[users == user])) for user in np.unique(users))
    classes = [(np.array(list(coefficients)), size) for coefficients, size in classes.most_common()]

    def search(basis, index, budget):
        if budget < 0 or not basis.shape[1]:
            return False
        if index == len(classes):
            return True
        coefficients, size = classes[index]
        restricted = coefficients @ basis
        if np.abs(restricted).max() < 1e-9:
            return search(basis, index + 1, budget)
        cancelled = basis @ null_space(restricted, rcond=1e-9)
        return search(cancelled, index + 1, budget) or search(basis, index + 1, budget - size)

    return search(orth(np.array(forms)), 0, 9)


def find_leaks(posts, tables):
    """Return the statistics for which a combination of the non-null values of `tables` isolates users."""
    is_readable = posts.is_readable.to_numpy()
    forms = {"posts": [np.ones(len(posts))], "means": [], "squares": [], "thin": [], "per user": []}
    same_user = posts.user_id.to_numpy()[:, None] == posts.user_id.to_numpy()
    first, second = np.nonzero(np.triu(same_user))
    for rows in tables:
        keys = rows.columns[: rows.columns.get_loc("n_users")]
        for _, row in rows.iterrows():
            is_member = np.all([posts[key] == str(row[key]) for key in keys], axis=0)
            scored_counts = same_user @ (is_member & is_readable).astype(float)
            weights = (is_member & is_readable) / np.maximum(scored_counts, 1)
            # A per-user score is one variable, whichever of the user's posts are in the row.
            is_scored_user = (same_user @ is_member) & (same_user @ is_readable)
            for statistic, column, form in [
                ("posts", "n_posts", is_member * 1.0),
                ("means", "mood_calm", weights),
                ("squares", "mood_calm_se", weights[first] * weights[second]),
                ("thin", "mood_n_thin_users", (scored_counts > 0) * 1.0),
                *[("per user", name, is_scored_user * 1.0) for name in PER_USER_COLUMNS],
            ]:
                if pd.notna(row.get(column)):
                    forms[statistic].append(form)
    users = dict.fromkeys(forms, posts.user_id) | {"squares": posts.user_id[first]}
    return {statistic for statistic in forms if can_isolate_users(forms[statistic], users[statistic])}


def read_tables(out):
    return [read_output_table(out, table) for table in ("groups", "trends") if (out / table).exists()]


PANEL = make_rows(range(12), [1, 2])
TWO_PERIODS = make_rows(range(10), [1]) + make_rows(range(10, 22), [2])


@pytest.mark.parametrize(
    ("rows", "score_count"),
    [
        pytest.param(make_rows(range(10), [1]) + make_rows([99], [2]), 0, id="one hidden user"),
        pytest.param(TWO_PERIODS + make_rows([0], [None]), 1, id="one post without a time"),
        pytest.param(TWO_PERIODS + make_rows([0], [2]), 1, id="one user in two periods"),
        pytest.param(PANEL + make_rows([0], [2]), 1, id="one user with other post fractions"),
        pytest.param(
            TWO_PERIODS + make_rows([99], [3]) + make_rows(range(30, 40), [3], is_readable=False),
            1,
            id="one user that the model reads",
        ),
    ],
)
def test_complementary_suppression_prevents_isolating_user(score_rows, tmp_path, rows, score_count):
    posts = score_rows(rows, tmp_path / "public")
    groups, trends = read_tables(tmp_path / "public")
    assert (groups.mood_calm.count(), trends.mood_calm.count()) == (1, score_count)
    assert not find_leaks(posts, [groups, trends])
    score_rows(rows, tmp_path / "all", groups_only=False)
    large_rows = [table.query("mood_n_users >= 10") for table in read_tables(tmp_path / "all")]
    assert "means" in find_leaks(posts, large_rows)


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(TWO_PERIODS, id="disjoint periods"),
        pytest.param(PANEL, id="balanced panel"),
        pytest.param(
            make_rows(range(20), [1, 2]) + make_rows(range(10), [2]), id="ten users with other post fractions"
        ),
        pytest.param(
            TWO_PERIODS + make_rows(range(5), [3]) + make_rows(range(5, 10), [4]), id="ten hidden users"
        ),
    ],
)
def test_safe_rows_are_kept(score_rows, output_directory, rows):
    posts = score_rows(rows, output_directory, shard_size=10)
    groups, trends = read_tables(output_directory)
    assert groups.notna().all(axis=None) and (len(groups), trends.mood_calm.count()) == (1, 2)
    assert not find_leaks(posts, [groups, trends])


def test_totals_exclude_suppressed_group(score_rows, output_directory):
    rows = make_rows(range(10), [1]) + make_rows(range(10, 22), [1], "b") + make_rows([99], [1, 1, 1], "c")
    score_rows(rows, output_directory)
    for table in read_tables(output_directory):
        assert table.n_posts.isna().tolist() == [True, False] and table.mood_calm.notna().all()
    record = read_record(output_directory)
    assert record["posts_scored"] == 25 and not record["languages"]
    assert set(record["models"]["mood"]["statuses"].values()) == {None}


def test_duplicate_accounts_count_once_toward_min_users(score_in_process, output_directory):
    posts = make_posts_table(2, 20).to_pandas().assign(community="a")
    copies = [posts[20:].assign(user_id=f"copy{index}") for index in range(10)]
    record = score_in_process(
        pd.concat([posts, *copies]), output_directory, group_by="community", groups_only=True
    )
    groups = read_output_table(output_directory, "groups")
    assert groups.n_users.tolist() == [12] and groups.filter(regex="big5|emotion").isna().all(axis=None)
    assert set(record["reliability"].values()) == {None}


def draw_rows(rng):
    """Return regular populations with a few exceptions, which is where subtraction isolates users."""
    rows = []
    for community in "ab":
        for _ in range(rng.integers(1, 3)):
            start, months = rng.choice([0, 0, 12, 24]), rng.choice([1, 2, 3], rng.integers(1, 4))
            rows += make_rows(range(start, start + rng.integers(9, 13)), months, community)
    for _ in range(rng.integers(0, 4)):
        start, month = rng.integers(40), [1, 2, 3, 4, None][rng.integers(5)]
        community = ["a", "a", "b", "c", None][rng.integers(5)]
        users = range(start, start + rng.choice([1, 2, 10]))
        rows += make_rows(users, [month], community, bool(rng.random() < 0.7))
    return rows


@pytest.mark.parametrize("seed", range(30))
def test_no_combination_isolates_under_ten_users(score_rows, output_directory, seed):
    group_by = ["community", ["site", "community"], []][seed % 3]
    posts = score_rows(
        draw_rows(np.random.default_rng(seed)), output_directory, group_by=group_by, shard_size=30
    )
    tables = read_tables(output_directory)
    assert not find_leaks(posts, tables)
    keys = list(tables[0].columns[: tables[0].columns.get_loc("n_users")])
    assert len(tables[0]) == (posts.groupby(keys).user_id.nunique() >= 10).sum()


@pytest.mark.parametrize("seed", range(9))
def test_no_combination_of_per_user_scores_isolates_under_ten_users(
    score_rows, tiny_models, output_directory, seed
):
    rows = draw_rows(np.random.default_rng(seed))
    if seed % 3:  # each user is in one group; otherwise users may be in several
        rows = [(f"{user} {community}", community, *other_values) for user, community, *other_values in rows]
    options = {}
    if seed % 3 == 2:
        communities = {user: community for user, community, *_ in rows if community}
        options["metadata"] = pd.DataFrame(communities.items(), columns=["user_id", "community"])
    posts = score_rows(rows, output_directory, [tiny_models["mbti"]], shard_size=30, **options)
    groups, trends = read_tables(output_directory)
    assert not find_leaks(posts, [groups, trends])
    assert "mbti_thinking" not in trends
    if posts.groupby("user_id").community.nunique(dropna=False).max() == 1:
        scored_counts = posts[posts.is_readable].groupby("community").user_id.nunique()
        assert groups.mbti_thinking.count() == (scored_counts >= 10).sum()


def test_per_user_model_is_omitted_from_overlapping_groups(score_rows, tiny_models, output_directory):
    rows = make_rows(range(10), [1]) + make_rows(range(11), [1], "b")
    posts = score_rows(rows, output_directory, [tiny_models["mbti"]])
    groups = read_output_table(output_directory, "groups")
    assert groups.mood_calm.count() == 2 and not find_leaks(posts, [groups])
    assert find_leaks(posts, [groups.assign(mbti_thinking=0.5)]) == {"per user"}
