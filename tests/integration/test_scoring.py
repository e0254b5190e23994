"""Scoring on Ray, through the command line and the Python API."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

import ray_persona
from ray_persona.cli import main
from ray_persona.errors import RunError
from ray_persona.runtime.session import RayOptions, Session
from ray_persona.scoring import pipeline
from ray_persona.scoring.executor import RayExecutor
from ray_persona.scoring.options import ScoreOptions
from ray_persona.scoring.pipeline import MAX_ATTEMPTS, Placement
from ray_persona.scoring.shards import ShardScorer
from tests.polling import wait_until
from tests.scoring.corpora import GROUP_OPTIONS, assert_same_results, read_output_table, read_record


@pytest.fixture
def command(varied_corpus, tiny_models, tmp_path, output_directory):
    varied_corpus.to_parquet(tmp_path / "corpus.parquet")
    models = [f"--model={directory}" for directory in tiny_models.values()]
    options = ["--precision", "fp32", "--group-by", "community", "--period", "month"]
    return ["score", str(tmp_path / "corpus.parquet"), "-o", str(output_directory), *models, *options]


def test_command_matches_local_result(ray_session, command, reference_output, output_directory, capsys):
    assert main(command) == 0
    captured = capsys.readouterr()
    assert "Scored 751 posts by 28 users" in captured.out
    assert "big5: 2 users with too little text (thin), 1 user in another language" in captured.out
    assert "scoring" in captured.err
    assert_same_results(output_directory, reference_output)
    assert main(command) == 0
    assert "Already done" in capsys.readouterr().out
    assert main([*command, "--keep-repeats"]) == 2
    assert "--overwrite" in capsys.readouterr().err


def test_ray_dataset_survives_worker_crash(
    ray_session, varied_corpus, tiny_models, reference_output, output_directory, tmp_path, monkeypatch
):
    import ray.data

    class CrashingShardScorer(ShardScorer):
        def __call__(self, shard):
            with open(tmp_path / "calls", "a") as calls:
                print(shard, file=calls)
            super().__call__(shard)
            if shard == 2 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)

    monkeypatch.setattr(pipeline, "ShardScorer", CrashingShardScorer)
    dataset, events = ray.data.from_pandas([varied_corpus[:300], varied_corpus[300:]]), []
    options = {"model": list(tiny_models.values()), "precision": "fp32", "shard_size": 100, **GROUP_OPTIONS}
    record = ray_persona.score(dataset, output_directory, progress=events.append, **options)

    assert record == read_record(output_directory)
    assert_same_results(output_directory, reference_output)
    assert read_output_table(output_directory, "rejected").equals(
        read_output_table(reference_output, "rejected")
    )
    calls = sorted(map(int, (tmp_path / "calls").read_text().split()))
    assert calls == sorted([2, *range(record["timings"]["shards"])])
    fractions = [event.completed / event.total for event in events if event.stage == "scoring"]
    assert fractions == sorted(fractions) and len(fractions) == record["timings"]["shards"] + 1
    assert (fractions[0], fractions[-1]) == pytest.approx((0, 1))


def test_repeatedly_crashing_shard_fails_and_resumes(
    ray_session, varied_corpus, tiny_models, score_in_process, reference_output, output_directory, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "ShardScorer", lambda *_: lambda shard: os._exit(1))
        with pytest.raises(RunError, match=f"shard 0 died {MAX_ATTEMPTS} times"):
            options = {
                "model": list(tiny_models.values()),
                "precision": "fp32",
                "shard_size": 10_000,
                **GROUP_OPTIONS,
            }
            ray_persona.score(varied_corpus, output_directory, workers=1, **options)
    score_in_process(varied_corpus, output_directory, **GROUP_OPTIONS)
    assert_same_results(output_directory, reference_output)


def test_tasks_respect_worker_limit_and_cancel_on_close(ray_session, tmp_path):
    def process_item(item):
        (tmp_path / f"started {item}").write_text(str(os.getpid()))
        time.sleep(600 * (item > 0))

    job = SimpleNamespace(options=ScoreOptions())
    executor = RayExecutor(job, None, Session(2, embedded=True), RayOptions())
    finished_items = executor.run(process_item, range(5), Placement.ANY_NODE)
    assert next(finished_items) == 0
    pid = wait_until(lambda: (tmp_path / "started 1").exists() and (tmp_path / "started 1").read_text(), 60)
    worker = psutil.Process(int(pid))
    finished_items.close()
    worker.wait(30)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["started 0", "started 1"]
    assert sorted(executor.run(lambda item: None, range(5), Placement.ANY_NODE)) == list(range(5))


def test_pool_error_terminates_other_actors(ray_session, tmp_path):
    def process_item(item):
        if item == 1:
            (tmp_path / "worker_pid").write_text(str(os.getpid()))
            time.sleep(600)
        while not (tmp_path / "worker_pid").exists():
            time.sleep(0.05)
        raise RunError("The disk is full.")

    job = SimpleNamespace(options=ScoreOptions())
    executor = RayExecutor(job, None, Session(2, embedded=True), RayOptions())
    with pytest.raises(RunError, match="The disk is full"):
        list(executor.run(process_item, range(2), Placement.MODEL_POOL))
    wait_until(lambda: not psutil.pid_exists(int((tmp_path / "worker_pid").read_text())), 30)


@pytest.mark.slow
def test_killed_command_resumes(command, reference_output, output_directory):
    command = [sys.executable, "-m", "ray_persona", *command, "--shard-size", "15", "--workers", "1"]
    process = psutil.Popen(command)
    wait_until(
        lambda: len(list(output_directory.glob("posts/*.parquet"))) >= 3 or process.poll() is not None, 400
    )
    processes = [process, *process.children(recursive=True)]
    process.kill()
    assert not psutil.wait_procs(processes, 60)[1]
    assert not (output_directory / "run.json").exists()
    mtimes = {file: file.stat().st_mtime_ns for file in output_directory.glob("posts/*.parquet")}

    subprocess.run(command, check=True)
    assert_same_results(output_directory, reference_output)
    assert sum(file.stat().st_mtime_ns != mtime for file, mtime in mtimes.items()) <= 1
