"""Autoscaling, replica failure and rollouts under load. The tests share one server."""

import shutil
import signal

import psutil
import pytest

import ray_persona
from tests.integration.serve.harness import (
    TEXTS,
    build_expected_scores,
    generate_load,
    make_body,
    start_server,
    wait_for_responses,
)
from tests.polling import wait_until

pytestmark = pytest.mark.slow

CHUNKS = [TEXTS[start : start + 6] for start in range(0, 144, 6)]
REQUESTS = [make_body(chunk) for chunk in CHUNKS]


@pytest.fixture(scope="module")
def model_directory(tiny_models, tmp_path_factory):
    return shutil.copytree(tiny_models["big5"], tmp_path_factory.mktemp("served") / "big5")


@pytest.fixture(scope="module")
def server(model_directory):
    flags = "--min-replicas 0 --max-replicas 2 --upscale-delay 0 --downscale-delay 3 --batch-tokens 128"
    with start_server([model_directory], model_directory.with_name("log"), *flags.split()) as running:
        yield running


def compute_expected_responses(model_directory):
    model = ray_persona.load(model_directory, "fp32")
    return [build_expected_scores(model, chunk) for chunk in CHUNKS]


def test_replicas_scale_from_zero_and_survive_a_kill(server, model_directory):
    wait_until(lambda: server.count_replicas("posts") == server.count_replicas("profiles") == 0)
    assert server.client.get("/healthz").status_code == 200

    with generate_load(server.client, "/v1/score", REQUESTS, client_count=12) as responses:
        wait_until(lambda: server.count_replicas("posts") == 2)
        assert server.read_metric("replicas", pool="posts") == 2
        wait_for_responses(responses)
        titles = {process: "".join(process.cmdline()) for process in server.list_processes()}
        replicas = [process for process, title in titles.items() if "-posts:" in title]
        assert replicas, list(titles.values())
        replicas[0].kill()
        wait_for_responses(responses, 200)

    assert server.count_replicas("profiles") == 0
    expected = compute_expected_responses(model_directory)
    assert all(response.json() == expected[index] for index, response in responses)
    wait_until(lambda: server.count_replicas("posts") == 0)


def test_rollout_drops_no_request_and_skips_broken_model(server, model_directory, next_big5):
    old, new = compute_expected_responses(model_directory), compute_expected_responses(next_big5)
    with generate_load(server.client, "/v1/score", REQUESTS, client_count=1) as responses:
        wait_for_responses(responses)
        shutil.copy(next_big5 / "config.json", model_directory)
        wait_until(lambda: "is missing or was changed" in server.log_path.read_text())
        wait_for_responses(responses)
        assert all(response.json() == old[index] for index, response in responses.copy())

        shutil.copytree(next_big5, model_directory, dirs_exist_ok=True)
        wait_until(lambda: "Now serving big5" in server.log_path.read_text())
        wait_for_responses(responses)

    assert all(response.json() in (old[index], new[index]) for index, response in responses)
    assert responses[-1][1].json() == new[responses[-1][0]]
    assert len(server.client.get("/v1/models").json()["models"][0]["columns"]) == 3


def test_sigint_stops_all_processes(server):
    processes = server.list_processes()
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait() == 130
    assert not psutil.wait_procs(processes, timeout=10)[1]
    assert "Traceback" not in server.log_path.read_text()
