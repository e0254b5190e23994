"""`ray-persona serve` on real Ray Serve. The tests share one server, which the SIGTERM test stops."""

import ipaddress
import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

from ray_persona.cli import main
from tests.factories import make_posts_table
from tests.integration.serve.harness import (
    API_KEY,
    TEXTS,
    approx_rows,
    make_body,
    send_oversized_header,
    spawn_server,
    start_server,
)
from tests.polling import wait_until

TIMELINE = make_body([f"{text} {index}" for index in range(5) for text in TEXTS], user_id="prolific")


@pytest.fixture(scope="module")
def corpus():
    rows = make_posts_table(users=6, posts_each=60).select(["user_id", "post_id", "text"]).to_pylist()
    edge_cases = [
        "",
        rows[0]["text"],
        "Fish &amp; chips  at https://example.com with @you, an INFP",
        "Привет, мир",
    ]
    rows += [
        {"user_id": "user0", "post_id": f"z{index}", "text": text} for index, text in enumerate(edge_cases)
    ]
    return [*rows, {"user_id": "brief", "post_id": "b", "text": "Hardly a word. " * 3}]


@pytest.fixture(scope="module")
def batch_output(corpus, score_in_process, tmp_path_factory):
    directory = tmp_path_factory.mktemp("batch") / "out"
    score_in_process(pa.Table.from_pylist(corpus), directory)
    return directory


@pytest.fixture(scope="module")
def server(tiny_models, batch_output, tmp_path_factory):
    log_path = tmp_path_factory.mktemp("server") / "log"
    with start_server(
        tiny_models.values(), log_path, "--workers", "1", "--max-queue", "8", "--norms", batch_output
    ) as running:
        yield running


def find_profiles_replica(server):
    return next(process for process in server.list_processes() if process.cmdline()[0].endswith(":profiles"))


def test_http_matches_batch_scoring(server, corpus, batch_output):
    scores = server.client.post("/v1/score", json={"posts": corpus}).json()["posts"]
    by_id = {post["post_id"]: score for post, score in zip(corpus, scores, strict=True)}
    posts = pq.read_table(batch_output / "posts", columns=["post_id", *scores[0]]).to_pylist()
    assert len(posts) == len(corpus) - 2
    assert by_id["z3"].pop("reason") == "other_script"
    assert [by_id[post.pop("post_id")] for post in posts] == approx_rows(posts)

    users = pq.read_table(batch_output / "users").to_pylist()
    assert sum(user["mbti_thinking_percentile"] is not None for user in users) == 6
    for user in users:
        timeline = [post for post in corpus if post["user_id"] == user["user_id"]]
        row = server.client.post("/v1/profile", json={"user_id": user["user_id"], "posts": timeline}).json()
        assert len(row.pop("rejected", [])) == len(timeline) - user["n_posts"]
        row.pop("excluded", None)
        assert list(row.pop("models")) == ["big5", "mbti", "emotion"]
        for name in [name for name in user if name.endswith("_percentile")]:
            # The user is among the norms, and a score's last bit decides whether they tie with themselves.
            assert row.pop(name) == pytest.approx(user.pop(name), abs=50 / 6 + 1e-4)
        expected = {name: value for name, value in user.items() if not name.endswith("_text_set_hash")}
        assert row == approx_rows(expected)


def test_all_sockets_are_on_loopback(server):
    sockets = [
        s for process in server.list_processes() for s in process.net_connections() if s.status == "LISTEN"
    ]
    assert len(sockets) > 5
    assert all(ipaddress.ip_address(s.laddr.ip.removeprefix("::ffff:")).is_loopback for s in sockets)
    assert server.client.get("/v1/models", headers={"Authorization": ""}).status_code == 401


def test_oversized_header_gets_431(server):
    assert send_oversized_header(server.client.base_url.port).startswith(b"HTTP/1.1 431 ")


def test_overload_gets_429_and_disconnects_free_the_queue(server, scorer):
    content = json.dumps(TIMELINE).encode()
    lines = ["POST /v1/profile HTTP/1.1", "Host: x", f"Authorization: Bearer {API_KEY}"]
    lines += ["Content-Type: application/json", f"Content-Length: {len(content)}", "", ""]
    request = "\r\n".join(lines).encode() + content
    replica = find_profiles_replica(server)
    replica.suspend()
    try:
        connections = [
            socket.create_connection(("127.0.0.1", server.client.base_url.port)) for _ in range(12)
        ]
        for index, connection in enumerate(connections):
            connection.sendall(request if index < 10 else request[: len(request) // 2])
        wait_until(lambda: server.read_metric("requests_total", status="429") == 2)
        response = server.client.post("/v1/profile", json=make_body(["a"]))
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert (
            server.client.post("/v1/score", json=make_body(["the other pool is unaffected"])).status_code
            == 200
        )
        for connection in connections:
            connection.close()
        wait_until(lambda: server.read_metric("requests_total", status="499") == 8)
    finally:
        replica.resume()
    row = server.client.post("/v1/profile", json=make_body(TEXTS[:30])).json()
    assert row["mbti_thinking"] == pytest.approx(scorer.profile(TEXTS[:30])["mbti_thinking"], abs=1e-4)


def test_sigterm_drains_requests_and_stops_all_processes(server):
    processes, batch_count = server.list_processes(), server.read_metric("batch_requests_count")
    replica = find_profiles_replica(server)

    def is_port_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.client.base_url.port))

    replica.suspend()
    with ThreadPoolExecutor() as executor:
        try:
            in_flight = executor.submit(server.client.post, "/v1/profile", json=TIMELINE)
            wait_until(lambda: server.read_metric("batch_requests_count") > batch_count)
            server.process.send_signal(signal.SIGTERM)
            wait_until(is_port_closed)
        finally:
            with suppress(psutil.NoSuchProcess):
                replica.resume()
        assert in_flight.result().json()["n_posts"] == len({post["text"] for post in TIMELINE["posts"]})
    assert server.process.wait() == 143
    assert not psutil.wait_procs(processes, timeout=10)[1]
    assert server.log_path.read_text() == ""


@pytest.mark.slow
def test_corrupt_model_prints_one_message(tiny_models, tmp_path):
    directory = shutil.copytree(tiny_models["big5"], tmp_path / "big5")
    (directory / "weights.safetensors").write_bytes(b"cut short")
    with spawn_server([directory], tmp_path / "log") as process:
        try:
            assert (process.stdout.readline(), process.wait()) == ("", 2)
        finally:
            process.kill()
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert "weights.safetensors is missing or was changed" in line


@pytest.mark.slow
def test_serving_on_cluster_leaves_no_actors(ray_session, tiny_models, tmp_path):
    def list_serve_actors():
        return [
            actor
            for actor in ray.util.list_named_actors(all_namespaces=True)
            if actor["namespace"] == "serve"
        ]

    address = ray.get_runtime_context().gcs_address
    with start_server([tiny_models["big5"]], tmp_path / "log", "--address", address) as cluster_server:
        assert cluster_server.client.post("/v1/score", json=make_body(["a post"])).json()["posts"][0][
            "big5_openness"
        ]
        assert len(list_serve_actors()) == 3
        cluster_server.process.terminate()
        assert cluster_server.process.wait() == 143
    wait_until(lambda: not list_serve_actors())


def test_invalid_options_fail_before_ray_starts(tiny_models, monkeypatch, capsys):
    monkeypatch.setenv("RAY_PERSONA_API_KEY", " \n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        for flags, expected in [
            (["--port", port], f"Port {port} is in use"),
            (["--host", "0.0.0.0"], "there is no API key"),
            (["--host", "::"], "there is no API key"),
            (["--host", "0.0.0.0", "--allow-no-key", "--port", port], "is in use"),
            (["--port", "70000"], "port = '70000'"),
            (["--norms", str(tiny_models["big5"])], "holds no finished run"),
        ]:
            assert main(["serve", "--model", str(tiny_models["big5"]), *flags]) == 2
            assert expected in capsys.readouterr().err
