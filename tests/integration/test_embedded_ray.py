"""The embedded Ray stays on loopback, prints nothing, and leaves no process or file behind."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.polling import wait_until

SCRIPT = Path(__file__).with_name("session_script.py")
IN_NETWORK_NAMESPACE = [
    *("unshare", "--net", "--map-root-user", "sh", "-c"),
    *('ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$@"', "sh"),
]
LOOPBACK_ADDRESSES = {"127.0.0.1", "::ffff:127.0.0.1"}


@pytest.fixture
def environment():
    """Yield a user's environment with no Ray variable, and empty home and temporary directories."""
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory(dir="/tmp") as temp:
        yield {"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": temp, "OMP_NUM_THREADS": "1"}


def run_scenario(scenario, environment):
    return subprocess.run([sys.executable, SCRIPT, scenario], env=environment, capture_output=True, text=True)


def list_leftover_files(environment):
    return [*Path(environment["HOME"]).iterdir(), *Path(environment["TMPDIR"]).iterdir()]


def list_running(processes):
    return [process for process in processes if process.is_running()]


def list_listening_addresses(process):
    return [connection.laddr.ip for connection in process.net_connections() if connection.status == "LISTEN"]


def test_two_sessions_print_nothing_and_contact_no_other_host(environment, tmp_path):
    if (
        not shutil.which("strace")
        or subprocess.run([*IN_NETWORK_NAMESPACE, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs strace, ip and network namespaces")
    trace_path = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-o", trace_path, "-e", "trace=connect,sendto,sendmmsg,bind"]
    command = [*IN_NETWORK_NAMESPACE, *strace, sys.executable, SCRIPT, "run_two_sessions"]
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == "A worker's own message.\nA trainer's own message.\n"
    assert list_leftover_files(environment) == []
    calls = re.findall(r'(\w+)\(\d+, .*?sin6?_port=htons\((\d+)\).*?"([0-9a-f.:]+)"', trace_path.read_text())
    destinations = {(host, int(port)) for call, port, host in calls if call != "bind"}
    external = {
        (host, port)
        for host, port in destinations
        if port == 53 or not re.search(r"127\.0\.0\.1|^::1$", host)
    }
    # The one deliberate connection from a worker shows that the trace would detect another.
    assert external == {("192.0.2.1", 4321)}
    assert len(destinations) > 5


def test_agent_port_is_reserved_during_startup(environment):
    result = run_scenario("compete_for_agent_port", environment)
    assert (result.returncode, result.stdout) == (0, "refused\nran\n")


def test_sigterm_during_init_leaves_no_process_or_file(environment):
    result = run_scenario("terminate_during_init", environment)
    assert (result.returncode, result.stderr) == (143, "")
    process_ids = [int(field) for field in result.stdout.split()]
    assert process_ids and not any(map(psutil.pid_exists, process_ids))
    assert list_leftover_files(environment) == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
@pytest.mark.parametrize(
    ("scenario", "signal_number", "exit_status"),
    [
        ("block_on_task", signal.SIGINT, -signal.SIGINT),
        pytest.param("block_on_task", signal.SIGTERM, 143, marks=pytest.mark.slow),
        pytest.param("block_on_task", signal.SIGKILL, -signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("block_as_on_macos", signal.SIGKILL, -signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_signal_on_one_core_leaves_no_process_or_file(environment, scenario, signal_number, exit_status):
    def pin_to_one_core():
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it

    command = [sys.executable, SCRIPT, scenario]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=pin_to_one_core
    ) as driver:
        try:
            assert driver.stdout.readline() == b"1\n"
            list_descendants = psutil.Process(driver.pid).children
            # The dashboard agent starts last, with one gRPC and one HTTP listener.
            wait_until(
                lambda: any(
                    process.name().startswith("ray::Dashboard")
                    and len(list_listening_addresses(process)) >= 2
                    for process in list_descendants(recursive=True)
                )
            )
            descendants = list_descendants(recursive=True)
            assert "raylet" in [process.name() for process in descendants]
            addresses = {address for process in descendants for address in list_listening_addresses(process)}
            assert addresses and addresses <= LOOPBACK_ADDRESSES
        finally:
            driver.send_signal(signal_number)
        stderr = driver.stderr.read()
    assert driver.returncode == exit_status
    assert (b"killed, or disconnected from Ray" in stderr) == (signal_number == signal.SIGKILL)
    if signal_number == signal.SIGKILL:
        wait_until(lambda: not list_running(descendants), 60)
    assert list_running(descendants) == []
    assert list_leftover_files(environment) == []
