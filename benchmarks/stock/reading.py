"""The reading baseline: pandas."""

import html
from pathlib import Path

import pandas as pd
import xxhash


def read_posts(path: Path) -> pd.DataFrame:
    """Read a Parquet, CSV or Reddit file, and clean, filter and hash its posts."""
    if path.suffix == ".parquet":
        frame = pd.read_parquet(path)
    elif path.suffix == ".csv":
        frame = pd.read_csv(path, dtype=str, keep_default_na=False)
        frame["created_at"] = pd.to_datetime(frame["created_at"], format="ISO8601", utc=True)
    else:
        frame = _read_reddit(path)
    frame = frame[frame["user_id"].notna() & ~frame["user_id"].isin(["", "[deleted]", "AutoModerator"])]
    text = frame["text"].fillna("").map(html.unescape).str.replace(r"\s+", " ", regex=True)
    frame = frame.assign(text=text.str.normalize("NFC").str.strip())
    frame = frame[~frame["text"].isin(["", "[deleted]", "[removed]"]) & ~frame["text"].str.startswith("RT @")]
    return frame.assign(
        text_hash=frame["text"].map(lambda text: xxhash.xxh3_64_hexdigest(text.encode())),
        n_words=frame["text"].str.count(" ") + 1,
    )


def _read_reddit(path: Path) -> pd.DataFrame:
    column_names = {"id": "post_id", "author": "user_id", "created_utc": "created_at", "body": "text"}
    with pd.read_json(path, lines=True, chunksize=100_000, dtype=False, convert_dates=False) as chunks:
        frame = pd.concat(chunk[list(column_names)] for chunk in chunks).rename(columns=column_names)
    text = frame["text"].str.replace(r"(?m)^[ \t]*(?:&gt;|>).*$", "", regex=True)
    return frame.assign(
        text=text.str.replace(r"\[([^\]]*)\]\(https?:[^)]*\)", r"\1", regex=True),
        created_at=pd.to_datetime(frame["created_at"], unit="s", utc=True),
    )
