"""HTTP throughput and latency of the starters, against FastAPI with stock models and an empty endpoint.

One server runs at a time, with a replica or worker per core, and shares the cores with the clients. The load
is closed-loop: a client sends its next request when the previous one completes. A server sees no tweet twice
until all are used. The repeats are consecutive time windows of one run, after a warm-up.
"""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

import aiohttp
import numpy as np
import orjson
import psutil
import uvloop

from benchmarks.corpora import load_masked_tweets
from benchmarks.harness import BenchmarkRunner, ResultRow
from ray_persona.models.config import STARTERS
from ray_persona.runtime.embedded import get_default_worker_count

CLIENT_COUNT = 32
TWEET_COUNT = 200_000
ONE_POST = "one-post requests"
REQUEST_TYPES = {  # name -> (path, posts per request)
    "64-post requests": ("/v1/score", 64),
    "profiles of 100 posts": ("/v1/profile", 100),
    ONE_POST: ("/v1/score", 1),
}
_POLL_INTERVAL_SECONDS = 0.5
_MAX_IDLE_CPU_SECONDS = 0.15  # per poll interval


@dataclass(frozen=True)
class LoadTestResult:
    """Requests per second in each time window, and each request's latency in seconds."""

    rates: np.ndarray
    latencies: np.ndarray

    def __str__(self) -> str:
        median, p99 = np.percentile(self.latencies, [50, 99]) * 1000
        return f"(median {median:,.1f} ms, p99 {p99:,.1f} ms)"


def run_benchmark(runner: BenchmarkRunner, models: tuple[str, ...] = STARTERS) -> Iterator[ResultRow]:
    """Load-test `serve` and each baseline server in sequence."""
    core_count = str(get_default_worker_count(gpu=False))
    flags = ["--min-replicas", core_count, *(f"--model={model}" for model in models)]
    cases = list(itertools.product((CLIENT_COUNT, 1), REQUEST_TYPES))
    with start_server("ray_persona", "serve", "--port", "{port}", *flags) as tester:
        results = {case: tester.measure_throughput(runner, *case) for case in cases}
        memory_row = tester.measure_memory_growth(runner.scale_size(50_000))
    with start_server("benchmarks.stock.fastapi_server", "{port}", core_count, *models) as tester:
        for case in cases:
            stock_result = tester.measure_throughput(runner, *case)
            yield _build_row("`serve`", case, results[case], "FastAPI with the stock models", stock_result)
    case, baseline = (CLIENT_COUNT, ONE_POST), "an empty Serve endpoint"
    with start_server("benchmarks.serve_proxy", "{port}", "1") as tester:
        empty_result = tester.measure_throughput(runner, *case)
    with start_server("benchmarks.serve_proxy", "{port}", "1", *models) as tester:
        proxy_result = tester.measure_throughput(runner, *case)
    yield _build_row("`serve`", case, results[case], baseline, empty_result)
    yield _build_row("Behind Serve's proxy, one replica", case, proxy_result, baseline, empty_result)
    yield memory_row


@contextmanager
def start_server(*arguments: str) -> Iterator[LoadTester]:
    """Run `python -m ARGUMENTS` with a free port in place of `{port}`, and wait until it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", *(argument.replace("{port}", str(port)) for argument in arguments)]
    environment = os.environ | {"RAY_PERSONA_API_KEY": ""}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            tester = LoadTester(process, port)
            uvloop.run(tester.wait_until_ready())
            yield tester
        finally:
            process.terminate()


class LoadTester:
    """Sends requests to one server process on the loopback address."""

    def __init__(self, process: subprocess.Popen, port: int) -> None:
        self._process, self._url = process, f"http://127.0.0.1:{port}"
        self._tweets = itertools.cycle(_load_serialized_tweets())
        self._pending_ids: set[int] = set()

    def measure_throughput(
        self, runner: BenchmarkRunner, client_count: int, request_type: str
    ) -> LoadTestResult:
        """Send requests for a warm-up and then one time window per repeat."""
        window_seconds, start = 3.0 if client_count > 1 else 1.0, time.perf_counter()
        window_edges = window_seconds * np.arange(runner.repeats + 1)

        def generate_request_ids() -> Iterator[int]:
            request_ids = itertools.count()
            # The warm-up includes each client's first request, which did not wait behind a full queue.
            while (
                time.perf_counter() < start + window_seconds
                or min(self._pending_ids, default=client_count) < client_count
            ):
                yield next(request_ids)
            window_edges[:] += time.perf_counter()
            while time.perf_counter() < window_edges[-1]:
                yield next(request_ids)

        intervals = uvloop.run(self._send_requests(client_count, request_type, generate_request_ids()))
        start_times, end_times = np.array(intervals).T
        latencies = end_times - start_times
        # Batches complete in bursts, so a request counts in each window by its fraction of time there.
        completed = np.clip((window_edges[:, None] - start_times) / latencies, 0, 1).sum(1)
        return LoadTestResult(np.diff(completed) / window_seconds, latencies[end_times > window_edges[0]])

    def measure_memory_growth(self, request_count: int) -> ResultRow:
        """Compare the process tree's USS after `request_count` requests and after the first tenth."""
        initial_count, memory_bytes = request_count // 10, []
        for count in (initial_count, request_count - initial_count):
            uvloop.run(self._send_requests(3 * CLIENT_COUNT, ONE_POST, iter(range(count))))
            parent = psutil.Process(self._process.pid)
            processes = [parent, *parent.children(recursive=True)]
            memory_bytes.append(sum(process.memory_full_info().uss for process in processes))
        initial_megabytes, final_megabytes = np.array(memory_bytes)[:, None] / 1e6
        workload = f"`serve`: memory of all processes after {request_count:,} one-post requests (1x is flat)"
        return ResultRow(
            workload, f"after {initial_count:,} of them", final_megabytes, initial_megabytes, "MB"
        )

    async def wait_until_ready(self) -> None:
        """Wait until the health check passes and every worker has loaded its models."""
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            while self._process.poll() is None:
                with suppress(aiohttp.ClientError):
                    await session.get(f"{self._url}/healthz")
                    return await self._wait_until_idle()
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        raise RuntimeError(f"{self._process.args!r} exited with status {self._process.returncode}.")

    async def _wait_until_idle(self) -> None:
        """Wait for low CPU use, because one worker passes the health check while the others still load."""
        parent, previous_cpu_seconds = psutil.Process(self._process.pid), -1.0
        while True:
            with suppress(psutil.NoSuchProcess):
                cpu_seconds = sum(sum(child.cpu_times()[:2]) for child in parent.children(recursive=True))
                if cpu_seconds - previous_cpu_seconds < _MAX_IDLE_CPU_SECONDS:
                    return
                previous_cpu_seconds = cpu_seconds
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    async def _send_requests(
        self, client_count: int, request_type: str, request_ids: Iterator[int]
    ) -> list[tuple[float, float]]:
        """Send one request per id, and return their start and end times."""
        (path, post_count), intervals = REQUEST_TYPES[request_type], []

        async def run_client(session: aiohttp.ClientSession) -> None:
            for request_id in request_ids:
                self._pending_ids.add(request_id)
                body = b'{"user_id":"u","posts":[%s]}' % b",".join(itertools.islice(self._tweets, post_count))
                start = time.perf_counter()
                async with session.post(self._url + path, data=body, raise_for_status=True) as response:
                    await response.read()
                self._pending_ids.remove(request_id)
                intervals.append((start, time.perf_counter()))

        async with aiohttp.ClientSession(headers={"Content-Type": "application/json"}) as session:
            await asyncio.gather(*(run_client(session) for _ in range(client_count)))
        return intervals


def _build_row(
    server_name: str,
    case: tuple[int, str],
    result: LoadTestResult,
    baseline: str,
    baseline_result: LoadTestResult,
) -> ResultRow:
    client_count, request_type = case
    clients = "one client" if client_count == 1 else f"{client_count} clients"
    workload = f"{server_name}: {request_type}, {clients} {result}"
    return ResultRow(
        workload, f"{baseline} {baseline_result}", result.rates, baseline_result.rates, "requests/s"
    )


@cache
def _load_serialized_tweets() -> list[bytes]:
    """Serialize distinct tweets, except those that `serve` would reject and the stock server would score."""
    texts = load_masked_tweets(TWEET_COUNT).unique().to_pylist()
    return [orjson.dumps({"text": text}) for text in texts if text and not text.startswith("RT @")]
