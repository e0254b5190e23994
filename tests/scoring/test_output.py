"""The output directory: resuming, overwriting, locking and storage errors."""

import errno
import itertools
import shutil

import pytest

from ray_persona import InputError
from ray_persona.errors import RunError
from ray_persona.profiles.run import FinishedRun
from ray_persona.scoring.pipeline import LocalExecutor, Placement
from ray_persona.scoring.shards import ShardScorer
from ray_persona.storage.location import Location
from tests.factories import make_posts_table
from tests.scoring.corpora import (
    GROUP_OPTIONS,
    assert_same_results,
    read_output_table,
    read_record,
    snapshot_directory,
)

UNUSABLE_EXECUTOR = object()  # for a call that must not run any stage


class SimulatedKill(BaseException):
    pass


class RecordingExecutor(LocalExecutor):
    """Records the shards that it scores, and raises SimulatedKill after `max_shards` of them."""

    def __init__(self, max_shards=None):
        self.max_shards, self.shards = max_shards, []

    def run(self, function, items, placement):
        for item in super().run(function, items, placement):
            if placement is Placement.MODEL_POOL:
                self.shards.append(item)
                if len(self.shards) == self.max_shards:
                    raise SimulatedKill
            yield item


@pytest.fixture
def score_small_corpus(score_in_process, output_directory):
    def score(executor=None, user_count=3, **options):
        options = {"models": ["big5"], "shard_size": 1000} | options
        return score_in_process(make_posts_table(user_count, 12), output_directory, executor, **options)

    return score


def test_resume_scores_only_remaining_shards(
    score_in_process, varied_corpus, reference_output, output_directory
):
    first, second = RecordingExecutor(5), RecordingExecutor()
    with pytest.raises(SimulatedKill):
        score_in_process(varied_corpus, output_directory, first, shard_size=60, **GROUP_OPTIONS)
    assert not (output_directory / "run.json").exists()
    assert (output_directory / ".ray-persona").stat().st_mode & 0o077 == 0
    timings = score_in_process(varied_corpus, output_directory, second, shard_size=500, **GROUP_OPTIONS)[
        "timings"
    ]
    assert sorted(first.shards + second.shards) == list(range(timings["shards"]))
    assert timings["shards_resumed"] == 5
    assert_same_results(output_directory, reference_output)


@pytest.mark.parametrize("overwrite", [False, True])
def test_resume_after_kill_at_every_write(
    score_small_corpus, output_directory, tmp_path, monkeypatch, overwrite
):
    score_small_corpus(user_count=2)
    old_output = shutil.move(output_directory, tmp_path / "old")
    score_small_corpus()
    new_output = shutil.move(output_directory, tmp_path / "new")
    remaining_writes = None

    def inject_kill(method):
        def call_or_kill(*arguments):
            nonlocal remaining_writes
            if remaining_writes is not None:
                remaining_writes -= 1
                if remaining_writes < 0:  # all later calls fail too, so that no cleanup runs
                    raise SimulatedKill
            return method(*arguments)

        return call_or_kill

    for name in ("open_atomic", "move_to", "delete"):
        monkeypatch.setattr(Location, name, inject_kill(getattr(Location, name)))
    options = {"overwrite": overwrite, "reuse": output_directory if overwrite else None}
    for write_count in itertools.count():
        if overwrite:
            shutil.copytree(old_output, output_directory)
        remaining_writes = write_count
        try:
            score_small_corpus(**options)
            break
        except SimulatedKill:
            remaining_writes = None
        if (output_directory / "run.json").exists():
            expected_output = old_output if read_record(output_directory)["users"] == 2 else new_output
            assert_same_results(output_directory, expected_output, ["posts", "users"])
        elif overwrite:
            assert list(output_directory.glob(".ray-persona/*/run.json")), (
                "the old result was deleted before the commit"
            )
        score_small_corpus(**options)
        assert_same_results(output_directory, new_output, ["posts", "users"])
        assert set(snapshot_directory(output_directory)) == set(snapshot_directory(new_output))
        shutil.rmtree(output_directory)
    assert write_count > 30


def test_finished_run_is_unchanged(score_small_corpus, output_directory):
    record, snapshot = score_small_corpus(), snapshot_directory(output_directory)
    assert score_small_corpus(UNUSABLE_EXECUTOR) == record
    assert score_small_corpus(overwrite=True, workers=3, shard_size=9) == record
    assert snapshot_directory(output_directory) == snapshot


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize(
    ("change", "expected"),
    [({"user_count": 4}, "input"), ({"models": ["emotion"]}, "models"), ({"min_posts": 2}, "options")],
)
def test_different_run_requires_overwrite(
    score_small_corpus, output_directory, is_finished, change, expected
):
    if is_finished:
        score_small_corpus()
    else:
        with pytest.raises(SimulatedKill):
            score_small_corpus(RecordingExecutor(1))
    snapshot = snapshot_directory(output_directory)
    with pytest.raises(InputError, match=f"different {expected}.*--overwrite"):
        score_small_corpus(**change)
    assert snapshot_directory(output_directory) == snapshot
    record = score_small_corpus(**change, overwrite=True)
    assert len(read_output_table(output_directory, "posts")) == record["posts_scored"]


def test_overwrite_keeps_user_files(score_small_corpus, output_directory):
    score_small_corpus(period="month")
    for name in ("report.html", "users.csv"):
        with FinishedRun.open(output_directory).open_derived_file(name) as stream:
            stream.write(b"generated")
    user_files = ["notes.txt", "users.csv", "groups.csv", "posts/mine.parquet", "norms/notes/a.txt"]
    for name in user_files:
        (output_directory / name).parent.mkdir(exist_ok=True)
        (output_directory / name).write_text("edited")
    with (
        pytest.raises(InputError, match="Move it"),
        FinishedRun.open(output_directory).open_derived_file("users.csv"),
    ):
        pass
    record = score_small_corpus(user_count=4, overwrite=True)
    assert {name for name in snapshot_directory(output_directory) if record["id"] not in name} == {
        "run.json",
        *user_files,
    }
    assert not (output_directory / "periods").exists()


def test_rejected_input_keeps_previous_result(score_small_corpus, output_directory):
    score_small_corpus()
    snapshot = snapshot_directory(output_directory)
    with pytest.raises(InputError, match="filtered: 36"):
        score_small_corpus(since="2030", overwrite=True)
    assert snapshot_directory(output_directory) == snapshot


@pytest.mark.parametrize("name", ["notes.txt", "run.json", "posts/part-00000.parquet"])
def test_directory_with_other_files_is_rejected(score_small_corpus, output_directory, name):
    (output_directory / name).parent.mkdir(parents=True)
    (output_directory / name).write_text("{}")
    with pytest.raises(InputError, match=r"other files|not written by"):
        score_small_corpus(overwrite=True)
    assert list(snapshot_directory(output_directory)) == [name]


def test_damaged_output_is_detected_and_repaired(score_small_corpus, output_directory):
    score_small_corpus()
    (output_directory / "run.json").unlink()
    assert score_small_corpus()["posts_scored"] == len(read_output_table(output_directory, "posts")) == 36
    shutil.rmtree(output_directory / "users")
    with pytest.raises(InputError, match="0 of the 1 files"):
        score_small_corpus()
    score_small_corpus(overwrite=True)
    assert len(read_output_table(output_directory, "users")) == 3


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_repair_with_fewer_shards_leaves_no_stale_parts(
    score_small_corpus, output_directory, monkeypatch, is_interrupted
):
    assert score_small_corpus(shard_size=10)["files"]["posts"] > 1
    shutil.rmtree(output_directory / "norms")
    if is_interrupted:
        move_to = Location.move_to

        def move_only_posts(file, destination):
            if file.parent.name != "posts":
                raise SimulatedKill
            move_to(file, destination)

        with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
            patch.setattr(Location, "move_to", move_only_posts)
            score_small_corpus(overwrite=True)
    record = score_small_corpus(overwrite=True)
    assert record["timings"]["shards"] == 1
    assert {table: len(list((output_directory / table).iterdir())) for table in record["files"]} == record[
        "files"
    ]
    assert (
        len(read_output_table(output_directory, "posts")),
        len(read_output_table(output_directory, "users")),
    ) == (36, 3)


def test_locked_directory_is_rejected(score_small_corpus):
    class CompetingExecutor(LocalExecutor):
        def run(self, *arguments):
            with pytest.raises(InputError, match="Another command"):
                score_small_corpus()
            return super().run(*arguments)

    assert score_small_corpus(CompetingExecutor())["users"] == 3


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "disk is full"),
        (OSError("AWS Error ACCESS_DENIED during PutObject operation"), "ACCESS_DENIED.*again"),
        (OSError("AWS Error NETWORK_CONNECTION during PutObject operation: curlCode: 7"), None),
    ],
)
def test_storage_error_is_retried_or_resumable(
    score_small_corpus, output_directory, monkeypatch, error, expected
):
    errors, score_shard = [error, error], ShardScorer.__call__

    def raise_or_score(*arguments):
        if errors:
            raise errors.pop()
        score_shard(*arguments)

    monkeypatch.setattr(ShardScorer, "__call__", raise_or_score)
    if expected:
        with pytest.raises(RunError, match=expected):
            score_small_corpus()
        errors.clear()
    assert score_small_corpus()["posts_scored"] == len(read_output_table(output_directory, "posts")) == 36


def test_full_disk_on_driver_is_resumable(score_small_corpus, monkeypatch):
    write_bytes = Location.write_bytes

    def fail_on_record(file, content):
        if file.name == "run.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(file, content)

    with (
        monkeypatch.context() as patch,
        pytest.raises(RunError, match=r"disk is full.*Finished work is kept"),
    ):
        patch.setattr(Location, "write_bytes", fail_on_record)
        score_small_corpus()
    assert score_small_corpus()["timings"]["shards_resumed"] == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model": "nothing"}, "not a model"),
        ({"models": ["big5", "big5"]}, "each model once"),
        ({"models": ["mbti"], "no_users": True}, "mbti is a per-user model"),
        ({"no_users": True, "period": "day"}, "--period needs users"),
        ({"models": ["mbti"], "period": "day"}, "--period needs a model that scores posts"),
        ({"period": "fortnight"}, "period"),
        ({"group_by": "nothing"}, "nothing"),
        ({"period": "day", "time_column": ""}, "--time-column"),
        ({"groups_only": True}, "--group-by"),
        ({"reuse": "nowhere"}, "no finished run"),
        ({"norms": "nowhere"}, "no finished run"),
        ({"text_colum": "text"}, "nearest is 'text_column'"),
        ({"gpu_share": 0.5}, "needs --gpu"),
    ],
)
def test_invalid_options_leave_no_output(score_small_corpus, output_directory, options, expected):
    with pytest.raises(InputError, match=expected):
        score_small_corpus(UNUSABLE_EXECUTOR, **options)
    assert not output_directory.exists()
