"""A multi-node Ray cluster on loopback, with write breakpoints for fault injection."""

import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.polling import wait_until
from tests.s3 import find_free_port

NODE_SCRIPTS_DIRECTORY = Path(__file__).with_name("node_scripts")
_DRIVER_ARGUMENTS = ["-m", "ray_persona_job.cluster_entrypoint"]


class LoopbackCluster:
    """Controls node_scripts/node_manager.py, and the write hook in node_scripts/sitecustomize.py."""

    def __init__(self, directory, head_options, node_variables):
        self.directory, self.token = directory, secrets.token_hex(16)
        # A Ray head queries the cloud metadata addresses unless this file is in its home directory.
        (directory / "ray_bootstrap_config.yaml").write_text("{}")
        (directory / "writes.jsonl").touch()
        self._environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(directory),
            "RAY_TMPDIR": str(directory),
            "RAY_AUTH_TOKEN": self.token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_worker_niceness": "0",
            "RAY_agent_register_timeout_ms": "300000",
            "RAY_worker_register_timeout_seconds": "300",
            "GLOO_SOCKET_IFNAME": "lo",
            "AWS_EC2_METADATA_DISABLED": "true",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }
        self._reported_pause_files = set()
        dashboard_port = find_free_port()
        self.url = f"http://127.0.0.1:{dashboard_port}"
        ports = {"dashboard_port": dashboard_port, "dashboard_agent_listen_port": find_free_port()}
        hook_variables = {"PYTHONPATH": str(NODE_SCRIPTS_DIRECTORY), "TEST_CLUSTER_DIRECTORY": str(directory)}
        self._node_manager = subprocess.Popen(
            [sys.executable, NODE_SCRIPTS_DIRECTORY / "node_manager.py", json.dumps(ports | head_options)],
            env=self._environment | hook_variables | node_variables,  # without storage credentials
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.address = self._node_manager.stdout.readline().strip()
        assert self.address, "the cluster did not start"

    def add_node(self):
        """Start a node with one CPU."""
        self._send_command("add")

    def kill_node(self, name):
        """Kill the node's raylet and all its processes."""
        self._send_command(f"kill {name}")

    def _send_command(self, command):
        print(command, file=self._node_manager.stdin, flush=True)
        assert self._node_manager.stdout.readline() == "done\n"

    def start_command(self, *arguments, cwd=None, **variables):
        """Start a ray-persona command with the cluster's token and the storage credentials."""
        return self.start_python("-m", "ray_persona", *arguments, cwd=cwd, **variables)

    def start_python(self, *arguments, cwd=None, **variables):
        """Start Python with the cluster's token and the storage credentials."""
        credentials = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=credentials | self._environment | variables,
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run_job_command(self, *arguments, expected_status=0):
        """Run `ray-persona job` against this cluster, and return its stdout and stderr."""
        return wait_for_exit(self.start_command("job", *arguments, "--address", self.url), expected_status)

    def submit(self, *arguments, **kwargs):
        """Start `ray-persona submit`, forwarding the storage credentials to the job."""
        env_flags = [f"--env={name}" for name in os.environ if name.startswith("AWS_")]
        return self.start_command("submit", "--address", self.url, *env_flags, *arguments, **kwargs)

    def list_processes(self):
        """List the processes of all nodes."""
        return psutil.Process(self._node_manager.pid).children(recursive=True)

    def find_driver(self):
        """Find the driver process of the one running job."""
        (driver,) = [
            process for process in self.list_processes() if _get_cmdline(process)[1:] == _DRIVER_ARGUMENTS
        ]
        return driver

    def find_nodes_running(self, title_prefix):
        """Find the names of the nodes that have a worker whose title starts with `title_prefix`."""
        return {
            process.parent().environ().get("TEST_NODE", "head")  # a worker's parent is its raylet
            for process in self.list_processes()
            if "".join(_get_cmdline(process)).startswith(title_prefix)
        }

    def list_writes(self, path_pattern):
        """List the logged writes to matching paths, each with its `path`, `pid` and `node`."""
        events = map(json.loads, (self.directory / "writes.jsonl").read_text().splitlines())
        return [event for event in events if re.search(path_pattern, event["path"])]

    def set_breakpoint(self, path_pattern, *, kill=False, exclude_head=False):
        """Pause the next process that starts to write a matching path. If `kill`, kill every such process."""
        partial_file = self.directory / "breakpoint.partial"
        partial_file.write_text(
            json.dumps({"path": path_pattern, "kill": kill, "exclude_head": exclude_head})
        )
        partial_file.rename(self.directory / "breakpoint.json")

    def wait_for_breakpoint(self, command):
        """Wait until a process pauses at the breakpoint, and return its write. `command` must not exit."""

        def find_new_pause_file():
            assert command.poll() is None, command.communicate()
            return min(set(self.directory.glob("paused-*.json")) - self._reported_pause_files, default=None)

        pause_file = wait_until(find_new_pause_file, 300)
        self._reported_pause_files.add(pause_file)
        return json.loads(pause_file.read_text())

    def resume(self, next_breakpoint=None, **breakpoint_options):
        """Replace or clear the breakpoint, then resume the paused processes."""
        (self.directory / "breakpoint.json").unlink(missing_ok=True)
        if next_breakpoint:
            self.set_breakpoint(next_breakpoint, **breakpoint_options)
        for pause_file in self.directory.glob("paused-*.json"):
            if pause_file in self._reported_pause_files or not next_breakpoint:
                pause_file.unlink()

    def close(self):
        """Stop all nodes."""
        self._node_manager.communicate()


@contextmanager
def start_cluster(head_options, **node_variables):
    """Run a cluster that has only its head node at first."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:
        cluster = LoopbackCluster(Path(directory), head_options, node_variables)
        try:
            yield cluster
        finally:
            cluster.close()


def wait_for_exit(command, expected_status=0):
    """Wait for `command` to exit with `expected_status` and no traceback. Return its stdout and stderr."""
    try:
        stdout, stderr = command.communicate(timeout=400)
    finally:
        command.kill()
    assert command.returncode == expected_status, stderr
    assert "Traceback" not in stderr, stderr
    return stdout, stderr


def _get_cmdline(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []
