"""Detection of tasks, targets and persons in labelled corpora."""

import math

import pytest

from ray_persona.corpus.labels.corpus import open_labelled_corpus
from ray_persona.corpus.options import LabelOptions
from ray_persona.errors import InputError
from tests.corpus.helpers import read_all_splits, read_corpus, to_json_lines, write_file

TRAITS = ["extraversion", "stability", "agreeableness", "conscientiousness", "openness"]
ESSAYS = '#AUTHID,TEXT,cEXT,cNEU,cAGR,cCON,cOPN\ne1,"{}",y,y,n,n,y\n'


def load_labelled(inputs, task=None, targets=None, **options):
    labelled = open_labelled_corpus(inputs, None, LabelOptions.parse(options), task=task, targets=targets)
    result = read_all_splits(labelled)
    for post in result.posts:
        post["truth"] = [None if math.isnan(value) else round(value, 4) for value in post["truth"]]
    return labelled, result


def test_pan_labels(tmp_path):
    for user in "abcd":
        write_file(
            tmp_path / f"{user}.xml",
            f"<author><document><![CDATA[@username <3 {user}\t]]></document></author>",
        )
    demographics = {"a": "F:::18-24", "b": "F:::18-24", "c": "M:::18-24", "gone": "M:::25-34"}
    write_file(
        tmp_path / "truth.txt",
        "".join(f"{user}:::{fields}:::.1:::-.2:::.3:::.4:::0\r\n" for user, fields in demographics.items()),
    )
    labelled, result = load_labelled(tmp_path)
    assert (labelled.task, labelled.targets, labelled.labelled_users) == ("traits", TRAITS, set(demographics))
    assert result["user_id", "text", "truth"][2:] == [
        ("c", "@username <3 c", [0.1, -0.2, 0.3, 0.4, 0]),
        ("d", "@username <3 d", [None] * 5),
    ]
    a, b, c, d = result["person"]
    assert a == b and len({b, c, d}) == 3
    assert load_labelled(tmp_path, split_by="id")[1]["person"] == list("abcd")
    assert read_corpus(tmp_path, where="gender=F")["user_id"] == ["a", "b"]


def test_kaggle_mbti_labels(tmp_path):
    train = write_file(
        tmp_path / "a" / "mbti.csv", "type,posts\nINFJ,\"'one|||two, too|||'\"\nESTP,it's three\n"
    )
    labelled, result = load_labelled(train)
    assert (labelled.task, labelled.targets) == (
        "types",
        ["introversion", "intuition", "thinking", "perceiving"],
    )
    assert result["text", "truth"] == [
        ("one", [1, 1, 0, 0]),
        ("two, too", [1, 1, 0, 0]),
        ("it's three", [0, 0, 1, 1]),
    ]
    assert (len(set(result["user_id"])), result.rejected) == (2, [(1, "no_text")])
    dev = write_file(tmp_path / "b" / "mbti.csv", "type,posts\nENTJ,four\n")
    assert not set(load_labelled(dev)[1]["user_id"]) & set(result["user_id"])
    assert read_corpus(train, keep="type")["post_id", "type"][:2] == [
        ("mbti.csv:1", "INFJ"),
        ("mbti.csv:1:2", "INFJ"),
    ]


def test_essay_windows_preserve_text(tmp_path):
    essay = " ".join(f"Sentence number {index} is here." for index in range(60))
    file = write_file(tmp_path / "essays.csv", ESSAYS.format(essay))
    labelled, result = load_labelled(file)
    assert (labelled.task, labelled.targets, labelled.reversed_targets) == ("traits", TRAITS, [])
    assert " ".join(result["text"]) == essay
    assert max(map(len, result["text"])) <= 300
    assert result["user_id", "truth"][-1] == ("e1", [1, 0, 0, 0, 1])
    assert load_labelled(file, task="types")[0].targets == TRAITS


def test_mixed_input_formats(tmp_path):
    essays = write_file(tmp_path / "essays.csv", ESSAYS.format("An essay."))
    chats = write_file(tmp_path / "chats.csv", "user_id,text,likes\np1,hi,3\np2,ho,4\n")
    self_labelled = write_file(tmp_path / "own.csv", "user_id,text,grit\nq,hey,0.5\n")
    users = write_file(
        tmp_path / "users.csv", "user_id,age,Neuroticism,extraversion\np1,30,1.5,\np9,40,2,3\n"
    )
    labelled, result = load_labelled([essays, chats, self_labelled], labels=users)
    assert (labelled.targets, labelled.reversed_targets) == ([*TRAITS, "grit"], ["stability"])
    assert labelled.labelled_users == {"p1", "p9"}
    assert result["input", "truth"] == [
        (0, [1, 0, 0, 0, 1, None]),
        (1, [None, -1.5, None, None, None, None]),
        (1, [None] * 6),
        (2, [None] * 5 + [0.5]),
    ]
    assert load_labelled(chats, labels=users)[0].targets == ["Neuroticism", "extraversion"]
    assert load_labelled(chats, labels=users, target=["age", "stability"])[1]["truth"][0] == [30, -1.5]


@pytest.mark.parametrize(
    "files",
    [
        {"train.tsv": '"Oh, ""no"""\t0,1\tid1\nfine\t1\tid2\n', "emotions.txt": "anger\njoy"},
        {"train.txt": 'ID\tTweet\tanger\tjoy\r\n1\tOh, "no"\t1\t1\r\n2\tfine\t0\t1\r\n'},
        {"train.csv": 'id,text,anger,joy\n1,"Oh, ""no""",1,1\n2,fine,0,1\n'},
        {"train.csv": 'text,anger,joy\n"Oh, ""no""",TRUE,yes\nfine,False,y\n'},
        {"train.src": 'Oh, "no"\nfine\n', "train.tgt": "joy anger\njoy\n\n"},
        {"train.csv": 'text,labels\n"Oh, ""no""","[\'joy\', \'anger\']"\nfine,joy\n'},
        {
            "train": to_json_lines(
                {"text": 'Oh, "no"', "labels": ["joy", "anger"]}, {"text": "fine", "labels": ["joy"]}
            )
        },
    ],
)
def test_post_label_formats(tmp_path, files):
    file, *_ = (write_file(tmp_path / name, content) for name, content in files.items())
    labelled, result = load_labelled(file)
    assert (labelled.task, labelled.targets) == ("labels", ["anger", "joy"])
    assert result["user_id", "text", "truth"] == [(None, 'Oh, "no"', [1, 1]), (None, "fine", [0, 1])]
    assert result["person"] == read_corpus(file, no_users=True)["text_hash"]
    assert load_labelled(file, targets=["joy", "anger"])[1]["truth"] == [[1, 1], [1, 0]]
    assert load_labelled(file, target="anger")[1]["truth"] == [[1], [0]]


def test_missing_target(tmp_path):
    columns = write_file(tmp_path / "a.csv", "text,joy,fear\nx,1,\ny,0,1\n")
    lists = write_file(tmp_path / "b.csv", "text,labels\nx,joy;fear\n")
    assert load_labelled(columns, targets=["pride", "fear"])[1]["truth"] == [[None, None], [None, 1]]
    assert load_labelled(lists, targets=["pride", "joy"])[1]["truth"] == [[0, 1]]
    with pytest.raises(InputError, match="no labels for 'pride'"):
        load_labelled(columns, targets=["pride"])


@pytest.mark.parametrize(
    ("columns", "rows", "requested_task", "task", "targets"),
    [
        ("calm,likes", ("2.5,1", "2.5,9", "4,3"), None, "traits", ["calm"]),
        ("calm,gender", ("1,0", "1,0", "0,1"), None, "types", ["calm"]),
        ("calm,joy", ("2.5,0", "2.5,1", "4,1"), None, "labels", ["joy"]),
        ("calm,joy", ("2.5,0", "2.5,1", "4,1"), "traits", "traits", ["calm"]),
        ("calm,thread_id", ("1,5", "1,5", "0,6"), "labels", "labels", ["calm"]),
        (
            "mbti,city",
            ("intj,Oslo", "intj,Oslo", "ESFP-A,Rome"),
            None,
            "types",
            ["introversion", "intuition"],
        ),
    ],
)
def test_task_inference(tmp_path, columns, rows, requested_task, task, targets):
    body = "".join(f"{user},x,{row}\n" for user, row in zip("aab", rows, strict=True))
    labelled, _ = load_labelled(
        write_file(tmp_path / "p.csv", f"user,text,{columns}\n{body}"), task=requested_task
    )
    assert (labelled.task, labelled.targets[:2]) == (task, targets)


def test_person_column_is_not_a_target(tmp_path):
    self_labelled = write_file(tmp_path / "p.csv", "user,text,who,calm\na,x,1,2\nb,y,1,3\nc,z,,4\n")
    labelled, result = load_labelled(self_labelled, person_column="who")
    assert (labelled.targets, result["person"]) == (["calm"], ["1", "1", "c"])
    posts = write_file(tmp_path / "q.csv", "user,text\na,x\nb,y\n")
    table = write_file(tmp_path / "users.csv", "user;who;calm\na;9;2,5\nb;9;3\n")
    assert load_labelled(posts, labels=table, person_column="who")[1]["person", "truth"] == [
        ("9", [2.5]),
        ("9", [3]),
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("user,text\na,x\n", {}, "has no labels"),
        ("text,calm\nx,2.5\n", {"task": "traits"}, "needs a user column"),
        ("user,text,calm\na,x,2.5\n", {"task": "types"}, "0/1 columns"),
        ("user,text,calm\na,x,2.5\nb,y,high\n", {}, "'calm' holds 'high'"),
        ("user,text,calm\na,x,2.5\n", {"target": "clam"}, "Choose from 'calm'"),
        ("user,text,calm\na,x,2\na,y,3\n", {"target": "calm", "task": "traits"}, "varies within"),
        ("user,text\na,x\n", {"labels": "user,calm\na,1\na,2\n"}, "'a' twice"),
        ("user,text\na,x\n", {"labels": "name,calm\na,1\n"}, "no user column"),
        ("text\nx\n", {"labels": "user,calm\na,1\n"}, "--labels needs users"),
        ("x\t3\tid1\n", {}, "emotions.txt"),
    ],
)
def test_invalid_labelled_data(tmp_path, content, options, message):
    if "labels" in options:
        options = {"labels": write_file(tmp_path / "users.csv", options["labels"])}
    with pytest.raises(InputError, match=message):
        load_labelled(write_file(tmp_path / "p.csv", content), **options)


def write_two_rows_per_user(path, **columns):
    rows = zip(*columns.values(), strict=True)
    body = "".join(
        f"u{index // 2},post {index},{','.join(map(str, row))}\n" for index, row in enumerate(rows)
    )
    return write_file(path, f"user,text,{','.join(columns)}\n{body}")


@pytest.mark.parametrize(
    ("name", "values", "options"),
    [
        ("openness", [3.5, 3.6, 2, 2, 1, 1], {}),
        ("openness", [3.5, 3.6, 2, 3, 1, 2], {}),
        ("grit", [3.5, 3.6, 2, 2, 1, 1], {}),
        ("grit", [3.5, 3.6, 2, 2, 1, 1], {"task": "traits"}),
        ("grit", [3.5, 3.6, 2, 3, 1, 2], {"target": ["grit"]}),
        ("grit", [3.5, 3.6, 2, 3, 1, 2], {"target": ["grit", "calm"]}),
        ("grit", [3.5, 3.6, 2, 3, 1, 2], {"task": "traits", "targets": ["grit", "calm"]}),
        ("smoker", [0, 1, 1, 1, 0, 0], {}),
        ("smoker", [0, 1, 1, 1, 0, 0], {"task": "types"}),
    ],
)
def test_target_that_varies_within_a_user_is_refused(tmp_path, name, values, options):
    path = write_two_rows_per_user(tmp_path / "p.csv", calm=[1, 1, 0, 0, 1, 1], **{name: values})
    with pytest.raises(InputError, match=f"p.csv: column '{name}' varies within a user: user 'u0' has both"):
        load_labelled(path, **options)
    assert load_labelled(path, target="calm")[0].targets == ["calm"]


@pytest.mark.parametrize(
    ("name", "values", "options", "message"),
    [
        ("fear", [0, 1, 0, 1, 99, 0], {}, "'fear' holds '99'"),
        ("fear", [0, 1, 2, 3, 2, 0], {"task": "labels", "targets": ["joy", "fear"]}, "'fear' does not suit"),
        ("fear", ["high", "low"] * 3, {"task": "labels", "targets": ["joy", "fear"]}, "'fear' holds 'high'"),
        ("openness", ["high"] * 6, {"task": "traits"}, "'openness' holds 'high'"),
    ],
)
def test_target_with_invalid_values_is_refused(tmp_path, name, values, options, message):
    path = write_two_rows_per_user(tmp_path / "p.csv", joy=[1, 0, 0, 1, 1, 0], **{name: values})
    with pytest.raises(InputError, match=message):
        load_labelled(path, **options)


def test_unused_numeric_columns_are_logged(tmp_path, caplog):
    path = write_two_rows_per_user(
        tmp_path / "p.csv",
        calm=[2, 2, 3, 3, 4, 4],
        likes=[5, 9, 1, 0, 7, 7],
        replies=[0, 0, 0, 0, 0, 3],
        age=[30, 30, 40, 40, 50, 50],
    )
    assert load_labelled(path)[0].targets == ["calm"]
    assert "needs one value per user): 'likes', 'replies'." in caplog.text
    assert "not named by --target): 'age'." in caplog.text


def test_sparse_post_label_is_not_a_per_user_target(tmp_path):
    labelled, _ = load_labelled(write_two_rows_per_user(tmp_path / "p.csv", grief=[0] * 9 + [1]))
    assert (labelled.task, labelled.targets) == ("labels", ["grief"])


def test_parallel_line_count_mismatch(tmp_path):
    write_file(tmp_path / "train.tgt", "joy\n")
    with pytest.raises(InputError, match="number of lines"):
        load_labelled(write_file(tmp_path / "train.src", "one\ntwo\n"))
