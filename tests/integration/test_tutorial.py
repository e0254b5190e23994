"""The commands and code blocks of docs/tutorial.md, executed verbatim. `console` blocks need the Hub."""

import json
import re
import shlex
from compression import zstd
from pathlib import Path

import numpy as np
import pandas as pd

from ray_persona.cli import main
from tests.factories import make_posts_table

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"
SUFFIXES_BY_SUBREDDIT = {
    "gardening": ["I am so happy, what a joy!", "This makes me so glad.", "I really enjoyed it."],
    "gamedev": ["This is so annoying.", "I hate this stupid bug.", "Why does it crash?"],
    "cooking": ["Add salt."],
}


def write_reddit_dump(file):
    """Write a Reddit dump: 12 users per subreddit, a deleted user, a bot and a single-comment user."""
    rng, comments = np.random.default_rng(0), []
    for post in make_posts_table(36, 9).to_pylist():
        subreddit = list(SUFFIXES_BY_SUBREDDIT)[int(post["user_id"][4:]) % 3]
        body = f"{post['text']} {rng.choice(SUFFIXES_BY_SUBREDDIT[subreddit])}"
        comment = {"author": post["user_id"], "body": body, "id": post["post_id"], "subreddit": subreddit}
        comments.append(comment | {"created_utc": 1704067200 + int(rng.integers(14 * 86400)), "score": 1})
    for index, overrides in enumerate(
        [{"author": "[deleted]"}, {"author": "AutoModerator"}, {"author": "visitor"}]
    ):
        comments.append(comments[0] | overrides | {"id": f"extra{index}"})
    file.write_bytes(zstd.compress("\n".join(map(json.dumps, comments)).encode()))


def test_tutorial_runs_verbatim(ray_session, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_reddit_dump(tmp_path / "RC_2024-01.zst")
    survey = {
        "author": [f"user{index}" for index in range(35)],
        "age": range(20, 55),
        "gender": list("ffmmf") * 7,
    }
    pd.DataFrame(survey)[1:].to_csv("survey.csv", index=False)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text(), re.S):
        if language == "python":
            exec(code, {})
        if language != "sh":
            continue
        for line in code.replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line)
            assert program == "ray-persona" and main(arguments) == 0, line

    assert "emotion_joy_low" in capsys.readouterr().out
    groups = pd.read_csv("communities/groups.csv").set_index("subreddit")
    assert groups.n_users.to_dict() == {"gamedev": 12, "gardening": 12}
    assert groups.emotion_joy_low["gardening"] > groups.emotion_joy_high["gamedev"]
    joy = pd.read_csv("communities/compare-main.csv").set_index("score").loc["emotion_joy"]
    assert (joy.contrast, joy.n_users) == ("gardening vs gamedev", 23) and joy.low > 0 and joy.q < 0.05
    methods = Path("communities/compare-main.methods.txt").read_text()
    assert (
        "controlling for age and gender" in methods and "excluded 1 without a row in the metadata" in methods
    )
    assert "difference in differences" in Path("communities/compare-event.methods.txt").read_text()
    for file_name in re.findall(r"`(compare-main[.\w]+)`", TUTORIAL.read_text()):
        assert Path("communities", file_name).stat().st_size > 500
    full_page, groups_only_page = (Path(out, "report.html").read_text() for out in ("communities", "public"))
    for page in (full_page, groups_only_page):
        assert re.search(r"<tr><td><bdi>emotion_joy</bdi>( †)?<td class=.text.>", page)  # a significant row
    assert "compare-main" in full_page and "compare-event" in full_page
    assert "<blockquote>" in full_page and "<blockquote>" not in groups_only_page
    assert not Path("public/users").exists()
