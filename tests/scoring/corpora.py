"""A synthetic corpus with every type of user, and helpers that read and compare outputs."""

import json

import numpy as np
import pandas as pd

from tests.factories import make_posts_table

SPANISH = [
    "Hoy hemos plantado tomates en la azotea y mañana vamos a regar todas las macetas",
    "No sé por qué las hojas del limonero se ponen amarillas cuando llega el invierno",
    "Mi abuela decía que la paciencia es la mejor herramienta para cuidar un huerto pequeño",
    "Esta semana ha llovido tanto que no he podido salir a ver las plantas del patio",
]
CHINESE = "今天的天气非常好，我们一起去公园散步吧"
GROUP_OPTIONS = {"group_by": "community", "period": "month"}
TABLE_KEYS = {
    "posts": ["user_id", "post_id", "text_hash"],
    "users": ["user_id"],
    "periods": ["user_id", "period"],
    "groups": ["community"],
    "trends": ["community", "period"],
}


def make_varied_corpus():
    """Build 24 typical users, a large one, and edge cases of language, length and validity."""
    typical = make_posts_table(24, 24).to_pandas()
    typical = typical[typical.groupby("user_id").cumcount() < 13 + typical.user_id.str[4:].astype(int) // 2]
    large = make_posts_table(1, 300, seed=1).to_pandas()
    large = large.assign(user_id="large", post_id="L" + large.post_id)
    rows = [
        *[("spanish", text) for text in SPANISH],
        ("brief", "Good morning"),
        ("parrot", "lol " * 400),
        ("user0", CHINESE),
        ("user1", typical.text[typical.user_id == "user1"].iloc[0]),  # a repeat, with no time
        ("user2", " "),
        ("user2", "RT @friend: good morning"),
        (None, "whose is this"),
    ]
    edge_cases = pd.DataFrame(rows, columns=["user_id", "text"])
    edge_cases = edge_cases.assign(post_id="x" + edge_cases.index.astype(str))
    frame = pd.concat([typical, large, edge_cases], ignore_index=True)
    communities = np.random.default_rng(0).choice(
        ["cats", "dogs", "ferns", None], len(frame), p=[0.6, 0.37, 0.01, 0.02]
    )
    return frame.assign(community=communities)


def read_output_table(output_directory, table):
    """Read an output table, sorted by its keys."""
    frame = pd.read_parquet(output_directory / table)
    keys = [key for key in TABLE_KEYS.get(table, ["source", "row"]) if key in frame]
    return frame.sort_values(keys, ignore_index=True)


def read_record(output_directory):
    """Read `run.json`."""
    return json.loads((output_directory / "run.json").read_text())


def assert_same_results(actual_directory, expected_directory, tables=tuple(TABLE_KEYS)):
    """Assert that two outputs have the same `tables`, counts and reliability."""
    for table in tables:
        actual, expected = (read_output_table(path, table) for path in (actual_directory, expected_directory))
        if "input_row" not in actual:  # a file with post ids, against a table in memory
            expected = expected.drop(columns="input_row", errors="ignore")
        pd.testing.assert_frame_equal(actual, expected, atol=1e-5, rtol=0, obj=table)
    actual, expected = read_record(actual_directory), read_record(expected_directory)
    for key in ("rows_read", "posts_scored", "users", "rejected", "languages"):
        assert actual[key] == expected[key]
    pd.testing.assert_series_equal(
        pd.Series(actual["reliability"]), pd.Series(expected["reliability"]), atol=1e-3
    )


def snapshot_directory(directory):
    """Map each file's relative path to its content and modification time."""
    files = (file for file in directory.rglob("*") if file.is_file())
    return {str(file.relative_to(directory)): (file.read_bytes(), file.stat().st_mtime_ns) for file in files}
