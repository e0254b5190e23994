"""Output directories with given scores, for tests and benchmarks that need known effects and no model."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ray_persona.profiles.observations import format_text_set_column
from ray_persona.profiles.run import POST_KEYS, RECORD_FILE, RUN_FORMAT, RUN_FORMAT_VERSION, format_part_name

_RUN_ID = "0" * 16


def write_run(directory, tables, columns_by_model, *, file_count=2, kept_columns=(), text_columns=()):
    """Write the Arrow `tables`, which must include `users`, and the part of run.json that `compare` reads."""
    for name, table in tables.items():
        (directory / name).mkdir(parents=True)
        file_size = -(-len(table) // file_count)
        for index in range(file_count):
            rows = table.slice(index * file_size, file_size)
            pq.write_table(rows, directory / name / format_part_name(_RUN_ID, index), use_dictionary=False)
    post_count = int(tables["users"]["n_posts"].to_numpy().sum())
    model = {
        "architecture": "ngram",
        "task": "traits",
        "per_user": False,
        "fingerprint": "0",
        "metrics": None,
    }
    options = dict.fromkeys(["user_column", "groups_only", "no_users", "pseudonymise", "since", "until"])
    record = {
        "format": RUN_FORMAT,
        "format_version": RUN_FORMAT_VERSION,
        "id": _RUN_ID,
        "files": dict.fromkeys(tables, file_count),
        "rows_read": post_count,
        "posts_scored": post_count,
        "users": len(tables["users"]),
        "rejected": {},
        "models": {name: model | {"columns": list(columns)} for name, columns in columns_by_model.items()},
        "options": options | {"where": [], "sample": None, "only_users": None, "min_posts": 1},
        "kept_columns": list(kept_columns),
        "text_columns": list(text_columns),
        "user_columns": [],
        "masked_columns": [],
        "metadata": None,
        "key_check": None,
        "versions": {"ray-persona": None},
    }
    (directory / RECORD_FILE).write_text(json.dumps(record))
    return directory


def write_run_from_posts(directory, posts):
    """Write a run of the model `m` from a DataFrame with `user_id`, `n_words` and scores named `m_*`."""
    scores = [name for name in posts if name.startswith("m_")]
    kept_columns = [name for name in posts if name not in (*scores, *POST_KEYS)]
    defaults = {"text_hash": posts.index.astype(str), "created_at": pd.NaT}
    posts = posts.astype(dict.fromkeys(scores, "float32")).copy()
    posts = posts.assign(**{name: values for name, values in defaults.items() if name not in posts})
    posts["created_at"] = pd.to_datetime(posts.created_at, utc=True).dt.as_unit("us")
    by_user = posts.groupby("user_id")
    counts = pd.DataFrame({"n_posts": by_user.size(), "n_words": by_user.n_words.sum(), "language": "en"})
    counts["m_status"] = counts.n_words.map(lambda word_count: "ok" if word_count >= 100 else "thin")
    counts[format_text_set_column("m")] = by_user.text_hash.agg(lambda hashes: " ".join(sorted(hashes)))
    frames = {"users": counts.join(by_user[scores].mean()).reset_index(), "posts": posts}
    tables = {name: pa.Table.from_pandas(frame, preserve_index=False) for name, frame in frames.items()}
    text_columns = ["text"] * ("text" in posts)
    return write_run(
        directory,
        {name: _cast_large_strings(table) for name, table in tables.items()},
        {"m": scores},
        kept_columns=kept_columns,
        text_columns=text_columns,
    )


def _cast_large_strings(table):
    fields = (
        field.with_type(pa.string()) if field.type == pa.large_string() else field for field in table.schema
    )
    return table.cast(pa.schema(fields))
