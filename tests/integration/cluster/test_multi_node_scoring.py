"""`submit -- score` on three nodes, with the data in S3, under injected faults."""

import json
import os
import re
import signal
import subprocess
import time
from collections import Counter

import pytest

from ray_persona.storage.location import Location
from tests.integration.cluster.harness import wait_for_exit
from tests.scoring.corpora import assert_same_results, make_varied_corpus

pytestmark = pytest.mark.slow

POSTS_URI = "s3://bucket/in/posts.parquet"
SHARD_MARKER = r"/scored/\d+$"  # the last file that a shard writes
MAX_SHARDS_IN_FLIGHT = 3


@pytest.fixture(scope="module")
def score_arguments(s3, tiny_models):
    """Return the `score` command without its output directory."""
    Location.from_path(POSTS_URI).write_bytes(make_varied_corpus().to_parquet())
    models = [f"--model={directory}" for directory in tiny_models.values()]
    return [
        "score",
        POSTS_URI,
        *models,
        "--precision=fp32",
        "--group-by=community",
        "--period=month",
        "--shard-size=100",
    ]


@pytest.fixture(scope="module")
def assert_matches_embedded(three_node_cluster, score_arguments, tmp_path_factory):
    """Return a function that compares an output with the embedded Ray's, and returns its run record."""
    embedded = tmp_path_factory.mktemp("embedded")
    wait_for_exit(three_node_cluster.start_command(*score_arguments, "--workers=1", "-o", embedded))

    def compare_output(output_uri):
        copy, directory = tmp_path_factory.mktemp("copy"), Location.from_path(output_uri)
        for file in directory.list_files(recursive=True):
            Location.from_path(f"{copy}{file.path.removeprefix(directory.path)}").write_bytes(
                file.read_bytes()
            )
        assert sorted(os.listdir(copy)) == sorted(os.listdir(embedded))
        assert_same_results(copy, embedded, ("posts", "users", "periods", "groups", "trends", "rejected"))
        return json.loads((copy / "run.json").read_text())

    return compare_output


def count_repeated_shards(cluster, output_name):
    """Count the shard completions beyond each shard's first."""
    write_counts = Counter(event["path"] for event in cluster.list_writes(f"/{output_name}/.*{SHARD_MARKER}"))
    return write_counts.total() - len(write_counts)


def test_result_matches_embedded_ray_and_leaks_no_secret(
    cluster, s3, score_arguments, assert_matches_embedded
):
    output_uri = 's3://bucket/it\'s "$HOME" `id`; año & ${A} *'
    cluster.set_breakpoint(SHARD_MARKER)
    command = cluster.submit("--", *score_arguments, "-o", output_uri)
    cluster.wait_for_breakpoint(command)
    command_lines = subprocess.check_output(
        ["ps", "-ww", "-o", "args", *(str(process.pid) for process in cluster.list_processes())], text=True
    )
    cluster.resume()
    stdout, stderr = wait_for_exit(command)

    record = assert_matches_embedded(output_uri)
    assert stdout.startswith(f"Scored {record['posts_scored']} posts") and output_uri in stdout
    assert len({event["node"] for event in cluster.list_writes("año .*" + SHARD_MARKER)}) > 1
    driver_pid = cluster.list_writes(r"año [^/]*/run\.json$")[0]["pid"]
    assert driver_pid not in {
        event["pid"] for event in cluster.list_writes(r"año .*(/spill/|/users/|\.parquet$)")
    }
    logs = [
        file.read_text(errors="replace") for file in cluster.directory.glob("ray/session_latest/logs/*.*")
    ]
    for secret in (s3.secret, cluster.token):
        assert secret not in "".join([stdout, stderr, command_lines, json.dumps(record), *logs])

    job_id = re.search(r"Submitted (\S+)", stderr)[1]
    assert f"{job_id}  succeeded  score" in cluster.run_job_command("status")[0]
    assert stdout.splitlines()[0] in cluster.run_job_command("log", job_id)[0]


def test_survives_concurrent_run_storage_outage_and_lost_worker_and_node(
    cluster, s3, score_arguments, assert_matches_embedded
):
    output_uri = "s3://bucket/faults"
    cluster.set_breakpoint("/spill/")
    command = cluster.submit("--", *score_arguments, "-o", output_uri)
    cluster.wait_for_breakpoint(command)
    concurrent_command = cluster.start_command(*score_arguments, "-o", output_uri)
    assert "Another command is writing" in wait_for_exit(concurrent_command, 2)[1]

    cluster.resume(next_breakpoint=SHARD_MARKER)
    cluster.wait_for_breakpoint(command)
    s3.stop()
    cluster.resume(next_breakpoint=SHARD_MARKER)
    time.sleep(5)
    s3.start()

    os.kill(cluster.wait_for_breakpoint(command)["pid"], signal.SIGKILL)
    cluster.resume(next_breakpoint=SHARD_MARKER, exclude_head=True)
    cluster.kill_node(cluster.wait_for_breakpoint(command)["node"])
    try:
        cluster.resume()
        wait_for_exit(command)
    finally:
        cluster.add_node()
    assert_matches_embedded(output_uri)
    assert 2 <= count_repeated_shards(cluster, "faults") <= 2 + MAX_SHARDS_IN_FLIGHT


def test_resumes_after_driver_is_killed_in_each_stage(cluster, score_arguments, assert_matches_embedded):
    output_uri = "s3://bucket/killed"
    for path_pattern in (r"/read/\d+$", r"/scored/3$", r"killed/users/", r"killed/run\.json$"):
        cluster.resume(next_breakpoint=path_pattern)
        command = cluster.submit("--", *score_arguments, "-o", output_uri)
        cluster.wait_for_breakpoint(command)
        cluster.find_driver().kill()
        assert "exited with status -9" in wait_for_exit(command, 1)[1]
        assert not Location.from_path(f"{output_uri}/run.json").exists()
    cluster.resume()
    wait_for_exit(cluster.submit("--", *score_arguments, "-o", output_uri))
    record = assert_matches_embedded(output_uri)
    assert record["timings"]["shards"] > 2 * MAX_SHARDS_IN_FLIGHT
    assert 1 <= count_repeated_shards(cluster, "killed") <= MAX_SHARDS_IN_FLIGHT


def test_shard_that_kills_every_worker_is_reported_and_resumable(
    cluster, score_arguments, assert_matches_embedded
):
    output_uri = "s3://bucket/poison"
    cluster.set_breakpoint("/scored/2$", kill=True)
    _, stderr = wait_for_exit(cluster.submit("--", *score_arguments, "-o", output_uri), 1)
    assert "The worker on shard 2 died" in stderr
    cluster.resume()
    wait_for_exit(cluster.submit("--", *score_arguments, "-o", output_uri))
    record = assert_matches_embedded(output_uri)
    assert record["timings"]["shards_resumed"] > 0


def test_full_disk_is_reported_and_resumable(cluster, score_arguments, assert_matches_embedded, tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "small", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    try:
        cluster.set_breakpoint("/scored/3$")
        command = cluster.submit("--", *score_arguments, "-o", "out", cwd=tmp_path)
        cluster.wait_for_breakpoint(command)
        with pytest.raises(OSError, match="No space left"):
            (tmp_path / "padding").write_bytes(bytes(2**23))
        cluster.resume()
        assert "The disk is full" in wait_for_exit(command, 1)[1]
        (tmp_path / "padding").unlink()
        wait_for_exit(cluster.submit("--", *score_arguments, "-o", "out", cwd=tmp_path))
        assert_matches_embedded(tmp_path / "out")
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_detached_job_can_be_followed_and_stopped(cluster, score_arguments):
    cluster.set_breakpoint("/spill/")
    stdout, _ = wait_for_exit(
        cluster.submit("--no-wait", "--", *score_arguments, "-o", "s3://bucket/stopped")
    )
    job_id = stdout.strip()
    follower = cluster.start_command("job", "log", job_id, "--follow", "--address", cluster.url)
    cluster.wait_for_breakpoint(follower)
    assert cluster.run_job_command("stop", job_id)[0].split()[:2] == [job_id, "stopped"]
    assert "has stopped" in wait_for_exit(follower, 1)[1]
    assert "has no job nobody" in cluster.run_job_command("status", "nobody", expected_status=2)[1]


def test_wrong_token_missing_gpu_and_invisible_input_are_rejected(cluster, score_arguments):
    def assert_rejected(command, message):
        assert message in wait_for_exit(command, 2)[1]

    arguments = [*score_arguments, "-o", "s3://bucket/rejected"]
    join_arguments = [*arguments, "--address", cluster.address]
    assert_rejected(cluster.submit("--", *arguments, RAY_AUTH_TOKEN="wrong"), "token is missing or wrong")
    assert_rejected(
        cluster.start_command(*join_arguments, RAY_AUTH_TOKEN="wrong"), "token is missing or wrong"
    )
    assert_rejected(cluster.submit("--", *arguments, "--gpu"), "needs 1 x (1 GPU)")
    # Without `submit`, only the driver has the storage credentials.
    assert_rejected(cluster.start_command(*join_arguments), f"cannot see {POSTS_URI}")
    assert Location.from_path("s3://bucket/rejected").list_files(recursive=True) == []
