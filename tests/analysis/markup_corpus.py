"""A synthetic corpus whose texts, user ids, groups and labels contain HTML, TeX and formulas."""

import numpy as np

from tests.factories import make_posts_table

POST_SUFFIX = "<script>alert(1)</script><img src=x onerror=alert(2)> {{ 7 * 7 }}"
GROUPS = ["</svg><b>cats</b>", r"$\dogs$ & 犬", "=1+1"]
LABELS = ["<b>bold</b>", r"$\frac{$", "_hidden", '"><img src=x>', *(f"topic {index}" for index in range(8))]
USER_IDS = {
    "user0": '=HYPERLINK("x","y")',
    "user1": "@zoë",
    "user2": "-minus-",
    "user3": "+1",
    "user4": "'quoted",
    "user5": "<script>alert(3)</script>",
    "user6": 'comma, "quote"',
    "user7": "007",
}


def make_markup_corpus():
    """Build a DataFrame of 40 users with 2 to 29 posts each, so that some have the status `thin`."""
    posts = make_posts_table(40, 29).to_pandas()
    user_indices = posts.user_id.str[4:].astype(int)
    post_counts = np.select([user_indices >= 37, user_indices >= 18], [2, 14], 29)
    posts = posts.assign(**{"<u>community": np.array(GROUPS)[np.array([0, 0, 0, 1, 1, 2])[user_indices % 6]]})
    posts = posts[posts.groupby("user_id").cumcount() < post_counts]
    return posts.assign(user_id=posts.user_id.replace(USER_IDS), text=posts.text + " " + POST_SUFFIX)
