"""`--gpu` on Ray's logical GPUs, and without a GPU that torch can use."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

import ray_persona
from ray_persona.cli import main
from tests.factories import make_posts_table
from tests.integration.cluster.harness import start_cluster
from tests.models.gpu import needs_gpu, needs_no_gpu
from tests.scoring.corpora import read_output_table
from tests.training.helpers import make_labelled_table, write_table

SCRIPT = Path(__file__).with_name("logical_gpu_script.py")
# As on a cluster whose autoscaler starts the first GPU node after the session has opened.
SKIP_SESSION_CHECK = """
import sys
from ray_persona.cli import main
from ray_persona.runtime import gpu

require_usable_gpu = gpu.require_usable_gpu  # restored after the first call
gpu.require_usable_gpu = lambda: setattr(gpu, "require_usable_gpu", require_usable_gpu)
sys.exit(main())
"""
ROW_COUNT = 2400  # above the 2,000 rows that one task scores without the actor pool


def run_on_logical_gpus(commands, *arguments):
    process = subprocess.run(
        [sys.executable, SCRIPT, json.dumps(commands, default=str), *arguments],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def assert_gpu_error(exit_status, stderr):
    assert exit_status == 2, stderr
    (message,) = stderr.splitlines()
    assert message.startswith("ray-persona: No usable GPU for --gpu")


@pytest.fixture(scope="module")
def corpus_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "posts.parquet"
    make_posts_table(40, ROW_COUNT // 40).to_pandas().to_parquet(path)
    return path


@pytest.fixture
def commands(corpus_path, tiny_models, tmp_path):
    labelled_path, model = (
        write_table(make_labelled_table("labels", people=60), tmp_path / "labelled.parquet"),
        tiny_models["emotion"],
    )
    evaluation_path = tmp_path / "evaluation.csv"
    targets = ray_persona.load(model).configs[0].targets
    pd.DataFrame({"text": ["a good day", "a bad day"], **dict.fromkeys(targets, (0, 1))}).to_csv(
        evaluation_path
    )
    arguments = {
        "score": [corpus_path, "-o", tmp_path / "out", "--model", model],
        "train": ["su4mlc", labelled_path, "-o", tmp_path / "model"],
        "crossval": ["su4mlc", labelled_path],
        "evaluate": [model, evaluation_path],
        "serve": ["--model", model, "--port", "0"],
    }
    return {name: [name, *map(str, values), "--gpu"] for name, values in arguments.items()}


@needs_no_gpu
@pytest.mark.parametrize("name", ["score", "train", "crossval", "evaluate", "serve"])
def test_missing_gpu_prints_one_error(name, commands, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_gpu_error(main(commands[name]), capsys.readouterr().err)


@pytest.mark.parametrize(
    "name",
    ["score", *(pytest.param(name, marks=pytest.mark.slow) for name in ("train", "crossval", "serve"))],
)
def test_gpu_unusable_by_torch_prints_one_error(name, commands):
    (result,) = run_on_logical_gpus([commands[name]])
    assert_gpu_error(*result)


@pytest.fixture(scope="module")
def gpu_cluster():
    head_options = {"num_cpus": 2, "num_gpus": 1, "include_dashboard": False}
    with start_cluster(head_options, CUDA_VISIBLE_DEVICES="90") as cluster:
        yield cluster


@pytest.mark.slow
@pytest.mark.parametrize(("name", "check_in_session"), [("train", True), ("score", False)])
def test_cluster_worker_reports_unusable_gpu(name, check_in_session, commands, gpu_cluster):
    program = ["-m", "ray_persona"] if check_in_session else ["-c", SKIP_SESSION_CHECK]
    process = gpu_cluster.start_python(*program, *commands[name], "--address", gpu_cluster.address)
    *progress_lines, message = process.communicate()[1].splitlines()
    assert_gpu_error(process.returncode, message)
    assert all(line.startswith(("reading", "scoring")) for line in progress_lines), progress_lines


@pytest.mark.parametrize(
    ("gpu_share", "actors_per_gpu"), [(1, 1), pytest.param(0.5, 2, marks=pytest.mark.slow)]
)
def test_actor_pool_uses_every_gpu(gpu_share, actors_per_gpu, commands, corpus_path, tiny_models, tmp_path):
    assignment_directory = tmp_path / "assignments"
    assignment_directory.mkdir()
    options = ["--precision", "fp32", "--gpu-share", str(gpu_share), "--shard-size", "300"]
    ((exit_status, stderr),) = run_on_logical_gpus([commands["score"] + options], assignment_directory)
    assert exit_status == 0, stderr

    assignments = [json.loads(path.read_text()) for path in assignment_directory.iterdir()]
    assert all(assignment["resources"] == {"GPU": gpu_share} for assignment in assignments)
    actor_counts = Counter(str(gpu_id) for assignment in assignments for gpu_id in assignment["gpu_ids"])
    assert actor_counts == {"90": actors_per_gpu, "91": actors_per_gpu}

    posts = read_output_table(tmp_path / "out", "posts").merge(
        pd.read_parquet(corpus_path)[["post_id", "text"]]
    )
    assert len(posts) > 2000
    scorer = ray_persona.load(tiny_models["emotion"], "fp32")
    columns = scorer.configs[0].score_columns
    expected = scorer.predict(posts["text"].tolist()).to_pandas()
    pd.testing.assert_frame_equal(posts[columns], expected[columns], atol=1e-5, rtol=0)


def test_more_workers_than_gpus_are_rejected(commands, tmp_path):
    ((exit_status, stderr),) = run_on_logical_gpus([[*commands["score"], "--workers", "3"]], tmp_path)
    assert exit_status == 2, stderr
    assert "needs 3 x (1 GPU)" in stderr and "fewer --workers" in stderr


@needs_gpu
@pytest.mark.slow
def test_gpu_scores_match_cpu_scores(corpus_path, tiny_models, tmp_path):
    command = [sys.executable, "-m", "ray_persona", "score", corpus_path, "--precision", "fp32"]
    command += [argument for model in tiny_models.values() for argument in ("--model", model)]
    subprocess.run([*command, "-o", tmp_path / "cpu", "--workers", "2"], check=True)
    subprocess.run([*command, "-o", tmp_path / "gpu", "--gpu", "--gpu-share", "0.5"], check=True)
    for table_name in ("posts", "users"):
        actual, expected = (
            read_output_table(tmp_path / name, table_name)
            .select_dtypes("floating")
            .filter(regex="^(?!.*_percentile$)")
            for name in ("gpu", "cpu")
        )
        pd.testing.assert_frame_equal(actual, expected, atol=1e-3, rtol=0)
