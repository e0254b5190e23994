"""Detection of the task `classes`, its column and its classes."""

import pytest

from ray_persona.corpus.labels.corpus import open_labelled_corpus
from ray_persona.corpus.options import ReadOptions
from ray_persona.errors import InputError
from tests.corpus.helpers import write_file
from tests.corpus.test_labels import load_labelled


def write_columns(directory, **columns):
    rows = [
        [f"post {index}", *row]
        for index, row in enumerate(zip(*map(str.split, columns.values()), strict=True))
    ]
    return write_file(
        directory / "posts.csv", "".join(",".join(row) + "\n" for row in [["text", *columns], *rows])
    )


@pytest.mark.parametrize(
    ("columns", "options", "task", "targets"),
    [
        ({"label": "b a B"}, {}, "classes", ["a", "b"]),
        ({"labels": "b a b"}, {}, "classes", ["a", "b"]),
        ({"labels": "b a b"}, {"task": "labels"}, "labels", ["a", "b"]),
        ({"labels": "b a b"}, {"target": "a"}, "labels", ["a"]),
        ({"labels": "b a;b b"}, {}, "labels", ["a", "b"]),
        ({"labels": "b a []"}, {}, "labels", ["a", "b"]),
        ({"label": "b a;b b"}, {"task": "labels"}, "labels", ["a", "b"]),
        ({"label": "0 1 1"}, {}, "labels", ["label"]),
        ({"label": "0 1 1"}, {"task": "classes"}, "classes", ["0", "1"]),
        ({"label": "0 1 1 0 1 2"}, {}, "classes", ["0", "1", "2"]),
        ({"label": "10 9.0 -1"}, {}, "classes", ["-1", "9", "10"]),
        ({"label": "yes no maybe"}, {}, "classes", ["maybe", "no", "yes"]),
        ({"label": "Sci/Tech none NA"}, {}, "classes", ["none", "sci_tech"]),
        ({"mood": "a b a b"}, {}, "classes", ["a", "b"]),
        ({"city": "x z x", "sentiment": "a b a", "likes": "3 9 4"}, {}, "classes", ["a", "b"]),
        ({"city": "x z x", "label": "a b a"}, {"target": "city"}, "classes", ["x", "z"]),
        ({"stars": "1 5 3", "label": "a b a"}, {"target": "stars"}, "classes", ["1", "3", "5"]),
        ({"joy": "1 0 1", "label": "a b a"}, {}, "labels", ["joy"]),
        ({"user": "u v w", "calm": "2 3 5", "label": "a b a"}, {}, "traits", ["calm"]),
        ({"user": "u v w", "label": "2 3 4"}, {}, "traits", ["label"]),
        ({"user": "u v w", "label": "a b a"}, {"task": ("traits", "classes")}, "classes", ["a", "b"]),
    ],
)
def test_task_and_targets(tmp_path, columns, options, task, targets):
    labelled, result = load_labelled(write_columns(tmp_path, **columns), **options)
    assert (labelled.task, labelled.targets) == (task, targets)
    assert {len(labels) for labels in result["truth"]} == {len(targets)}


def test_labels_are_one_hot_in_the_models_order(tmp_path):
    path = write_file(tmp_path / "p.csv", 'text,label,gold\nx,q,"Arts, culture"\ny,q,\nz,r,Very good\n')
    _, result = load_labelled(path, task="classes", targets=["very_good", "unused", "arts,_culture"])
    assert result["truth"] == [[0, 0, 1], [None] * 3, [1, 0, 0]]


def test_class_that_where_excludes_is_no_target(tmp_path):
    path = write_columns(tmp_path, label="a b c")
    assert open_labelled_corpus(path, ReadOptions(where="label!=b")).targets == ["a", "c"]


def test_unused_class_column_is_logged(tmp_path, caplog):
    load_labelled(write_columns(tmp_path, joy="1 0 1", label="a b a"))
    assert "--task classes reads): 'label'" in caplog.text


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"label": "a a a"}, {}, "needs 2 to 1,000 classes"),
        ({"label": "a label b"}, {}, "repeats the header"),
        ({"intent": "refund Status"}, {}, "<name>_status is reserved"),
        ({"label": "sv sv-SE"}, {}, "<name>_sv_se is reserved"),
        ({"topic": "matrix vector"}, {}, "<name>_vector is reserved"),
        ({"label": "a a;b b"}, {}, "'a;b', which is several labels"),
        ({"labels": "a c;d b"}, {"task": "classes"}, "pass --task labels"),
        ({"label": "a b c"}, {"task": "classes", "targets": ["a", "b"]}, "'c', which is not one of the"),
        ({"label": "0 1 0 1 99"}, {}, "holds '99'"),
        ({"label": "0 1 0 1 oops"}, {}, "holds 'oops'"),
        ({"city": "x z x z", "mood": "a b a b"}, {}, "pass --target"),
        ({"note": "w x y z"}, {}, "has no labels"),
        ({"city": "x z x z"}, {"task": "labels", "targets": ["joy"]}, "no labels for 'joy'"),
        ({"city": "x y", "mood": "a b"}, {"task": "classes", "target": ["city", "mood"]}, "reads one column"),
    ],
)
def test_invalid_classes_are_refused(tmp_path, columns, options, message):
    with pytest.raises(InputError, match=message):
        load_labelled(write_columns(tmp_path, **columns), **options)
