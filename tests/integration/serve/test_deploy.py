"""The files in deploy/."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

import ray_persona
from ray_persona.runtime.serve.command import SERVE_ENVIRONMENT
from ray_persona.runtime.serve.options import API_KEY_VARIABLE, ServeOptions
from tests.integration.serve.harness import (
    API_KEY,
    TEXTS,
    build_expected_profile,
    build_expected_scores,
    create_client,
    generate_load,
    make_body,
    send_oversized_header,
    sum_metric,
    wait_for_responses,
)
from tests.kuberay import check_manifest
from tests.polling import wait_until

DEPLOY_DIRECTORY = Path(__file__).parents[3] / "deploy"
CONFIG = yaml.safe_load((DEPLOY_DIRECTORY / "serve.yaml").read_text())
SECRET, SERVICE = yaml.safe_load_all((DEPLOY_DIRECTORY / "rayservice.yaml").read_text())
ENVIRONMENT = dict(
    line.split("=")
    for line in (DEPLOY_DIRECTORY / "serve.env").read_text().splitlines()
    if line and line[0] != "#"
)

# Starts a single-node cluster, and runs `serve run` on each config path that it reads from stdin.
CLUSTER_SCRIPT = """
import subprocess, sys, ray
from ray_persona.runtime.session import RayOptions, start_session
with start_session(RayOptions(workers=5), metrics_port=int(sys.argv[1])):
    run = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run", "--non-blocking"]
    for line in sys.stdin:
        address = ray.get_runtime_context().gcs_address
        print(subprocess.call([*run, "--address", address, line.strip()], stdout=sys.stderr), flush=True)
"""


def test_rayservice_matches_kuberay_schema(real_data):
    assert check_manifest(SERVICE, real_data)["enableInTreeAutoscaling"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_deploy_files_are_consistent():
    from ray.serve.schema import ServeDeploySchema

    embedded = yaml.safe_load(SERVICE["spec"]["serveConfigV2"])
    ServeDeploySchema.model_validate(embedded)
    assert embedded["applications"][0].pop("deployments") == [{"name": "front", "num_replicas": 2}]
    assert embedded == CONFIG
    assert not ServeOptions.parse(CONFIG["applications"][0]["args"]).allow_no_key
    assert SERVE_ENVIRONMENT.items() <= ENVIRONMENT.items()

    cluster = SERVICE["spec"]["rayClusterConfig"]
    relabel_rule = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus.yaml").read_text())["scrape_configs"][1][
        "relabel_configs"
    ][0]
    for pod in (group["template"] for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]):
        (container,) = pod["spec"]["containers"]
        variables = {entry["name"]: entry.get("value") or entry["valueFrom"] for entry in container["env"]}
        assert ENVIRONMENT.items() <= variables.items()
        assert variables[API_KEY_VARIABLE]["secretKeyRef"]["name"] == SECRET["metadata"]["name"]
        assert relabel_rule["regex"] in [
            f"{pod['metadata']['labels']['app']};{port['name']}" for port in container["ports"]
        ]


def test_dockerfile_copies_existing_files_and_runs_unprivileged():
    steps = [
        line.split()
        for line in (DEPLOY_DIRECTORY / "Dockerfile").read_text().splitlines()
        if line[:1].isupper()
    ]
    copied = {name for step in steps if step[0] == "COPY" and step[1][0] != "-" for name in step[1:-1]}
    included = {
        line[1:]
        for line in (DEPLOY_DIRECTORY / "Dockerfile.dockerignore").read_text().split()
        if line[0] == "!"
    }
    assert copied == included
    assert [name for name in copied if not (DEPLOY_DIRECTORY.parent / name).exists()] == []
    assert [step[1] for step in steps if step[0] == "USER"] == ["1000:1000"]


@pytest.mark.slow
def test_serve_config_runs_and_rolls_out_new_model(tiny_models, next_big5, scorer, tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as http_socket,
        socket.create_server(("127.0.0.1", 0)) as metrics_socket,
    ):
        port, metrics_port = http_socket.getsockname()[1], metrics_socket.getsockname()[1]
    client = create_client(f"http://127.0.0.1:{port}")
    variables = os.environ | ENVIRONMENT | {API_KEY_VARIABLE: API_KEY, "RAY_AUTH_SKIP_METRICS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def deploy_models(models):
        config = yaml.safe_load((DEPLOY_DIRECTORY / "serve.yaml").read_text())
        config["http_options"] = {"host": "127.0.0.1", "port": port}
        config["applications"][0]["args"] |= {"model": list(map(str, models)), "precision": "fp32"}
        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
        print(tmp_path / "serve.yaml", file=cluster.stdin, flush=True)
        assert cluster.stdout.readline() == "0\n"

    def scrape_metric(name, **labels):
        text = httpx.get(f"http://127.0.0.1:{metrics_port}/metrics", trust_env=False, timeout=60).text
        return sum_metric(text, f"ray_persona_{name}", **labels)

    with subprocess.Popen(
        [sys.executable, "-c", CLUSTER_SCRIPT, str(metrics_port)], env=variables, **pipes
    ) as cluster:
        deploy_models(tiny_models.values())
        wait_until(lambda: client.get("/healthz", headers={"Authorization": ""}).status_code == 200)
        assert client.post("/v1/profile", json=make_body(TEXTS[:60])).json() == build_expected_profile(
            scorer, TEXTS[:60]
        )
        assert client.post("/v1/score", json=make_body([])).json() == build_expected_scores(scorer, [])
        assert client.get("/docs").status_code == 200
        for path in ("/v1/models", "/-/routes"):
            assert client.get(path, headers={"Authorization": ""}).status_code == 401
        assert client.post("/v1/score", content=(b" " * 2**20 for _ in range(20))).status_code == 413
        assert send_oversized_header(port).startswith(b"HTTP/1.1 431 ")
        wait_until(
            lambda: scrape_metric("posts_total", pool="profiles") == 60 and scrape_metric("replicas") == 2
        )

        old_scores = build_expected_scores(scorer, TEXTS[:2])
        new_scores = build_expected_scores(ray_persona.load(next_big5, "fp32"), TEXTS[:2])
        with generate_load(client, "/v1/score", [make_body(TEXTS[:2])], client_count=1) as responses:
            wait_for_responses(responses)
            deploy_models([next_big5])
            wait_until(
                lambda: (
                    responses[-1][1].json() == new_scores
                    and len(client.get("/v1/models").json()["models"]) == 1
                )
            )
            wait_for_responses(responses, 200)
        assert responses[0][1].json() == old_scores
        assert [
            response.text for _, response in responses if response.json() not in (old_scores, new_scores)
        ] == []
