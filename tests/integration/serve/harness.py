"""`ray-persona serve` in a subprocess, and helpers for its clients."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.factories import make_posts_table
from tests.polling import wait_until

API_KEY = "a-key-for-the-tests"
TEXTS = make_posts_table(users=40, posts_each=50)["text"].to_pylist()


def make_body(texts, **fields):
    """Build the JSON body of a request."""
    return {"posts": [{"text": text} for text in texts], **fields}


def approx_rows(expected):
    """Wrap the floats of a row, or of a list of rows, in `pytest.approx`."""
    if isinstance(expected, list) and expected and isinstance(expected[0], dict):
        return [approx_rows(row) for row in expected]
    return {
        key: pytest.approx(value, abs=1e-4) if isinstance(value, float) else value
        for key, value in expected.items()
    }


def get_fingerprints(configs):
    """Return the `models` field of a response from the models `configs`."""
    return {config.name: config.fingerprint for config in configs}


def build_expected_scores(scorer, texts):
    """Build the response of /v1/score from the Python API's scores."""
    rows = scorer.predict(texts).to_pylist()
    configs = [config for config in scorer.configs if not config.per_user]
    return {"posts": rows and approx_rows(rows), "models": get_fingerprints(configs)}


def build_expected_profile(scorer, texts, user_id=None):
    """Build the response of /v1/profile from the Python API's profile."""
    return approx_rows(scorer.profile(texts, user_id)) | {"models": get_fingerprints(scorer.configs)}


def create_client(url):
    """Create an HTTP client that sends the API key."""
    return httpx.Client(
        base_url=url, headers={"Authorization": f"Bearer {API_KEY}"}, timeout=200, trust_env=False
    )


def read_until_closed(connection):
    """Return all that the server sends. Raise TimeoutError if it leaves the connection open."""
    received = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(65536):
            received += chunk
    return received


def send_oversized_header(port):
    """Send 65 KiB of one incomplete header, without the key, and return the response."""
    with socket.create_connection(("127.0.0.1", port), timeout=20) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nCookie: " + b"a" * 65 * 1024)
        return read_until_closed(connection)


def sum_metric(text, name, **labels):
    """Sum the samples in Prometheus `text` that have this name and these labels."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return sum(
        sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
    )


class ServerProcess:
    """A running `ray-persona serve`. The constructor waits until it is ready."""

    def __init__(self, process, log_path):
        self.process, self.log_path = process, log_path
        line = process.stdout.readline()
        assert line.startswith("Serving on "), log_path.read_text()
        self.client = create_client(line.split()[2])

    def list_processes(self):
        """Return the server's process and all its descendants."""
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def count_replicas(self, pool):
        """Return the number of running replicas in `pool`."""
        return self.client.get("/v1/models").json()["replicas"][pool]

    def read_metric(self, name, **labels):
        """Return the current value of the metric `ray_persona_<name>`."""
        return sum_metric(self.client.get("/metrics").text, f"ray_persona_{name}", **labels)


def spawn_server(models, log_path, *flags):
    """Start `ray-persona serve` on a free port, with its stderr written to `log_path`."""
    command = [sys.executable, "-m", "ray_persona", "serve", "--port", "0", "--precision", "fp32", *flags]
    with log_path.open("w") as log_file:
        return subprocess.Popen(
            [*command, *(f"--model={directory}" for directory in models)],
            env=os.environ | {"RAY_PERSONA_API_KEY": API_KEY},
            stdout=subprocess.PIPE,
            stderr=log_file,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs ignore it
        )


@contextmanager
def start_server(models, log_path, *flags):
    """Yield a ServerProcess, and kill it when the block ends."""
    with spawn_server(models, log_path, *flags) as process:
        try:
            yield ServerProcess(process, log_path)
        finally:
            process.kill()


@contextmanager
def generate_load(client, path, requests, client_count):
    """Send `requests` repeatedly during the block. Yield a growing list of (request index, response)."""
    responses, stop = [], threading.Event()

    def send_until_stopped(index):
        while not stop.is_set():
            responses.append((index % len(requests), client.post(path, json=requests[index % len(requests)])))
            index += client_count

    with ThreadPoolExecutor(client_count) as executor:
        senders = [executor.submit(send_until_stopped, index) for index in range(client_count)]
        try:
            yield responses
        finally:
            stop.set()
    for sender in senders:
        sender.result()


def wait_for_responses(responses, count=20):
    """Wait until more than `count` new responses have arrived."""
    initial_count = len(responses)
    wait_until(lambda: len(responses) > initial_count + count)
