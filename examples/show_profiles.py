"""Print ten of the profiles in an output directory of `score`."""

import sys

import pandas as pd

output_directory = sys.argv[1]
users = pd.read_parquet(f"{output_directory}/users").set_index("user_id").sort_index()
emotions = users.filter(regex=r"^emotion_[a-z]+$").drop(columns=["emotion_status", "emotion_neutral"])
summary = users[["n_posts", "big5_extraversion", "big5_stability", "mbti_introversion", "mbti_type"]]
summary = summary.assign(top_emotion=emotions.fillna(0).idxmax(axis=1).str.removeprefix("emotion_"))
print(summary[users["big5_status"] == "ok"].head(10).to_string(float_format="{:.2f}".format))
print(
    f"\nAll columns are in {output_directory}/users and {output_directory}/posts. "
    f"Open {output_directory}/report.html in a browser."
)
