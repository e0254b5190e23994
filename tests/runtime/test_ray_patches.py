"""Each private Ray name still exists, Ray still needs its patch, and no other module uses one."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray._private import log, node, ray_constants, services, worker

import ray_persona
from ray_persona.runtime import ray_patches

PACKAGE_DIRECTORY = Path(ray_persona.__file__).parent
RAY_DIRECTORY = Path(ray.__file__).parent
# Modules without a leading underscore that Ray does not document.
UNDOCUMENTED_MODULES = re.compile(r"ray\.(core|autoscaler|dashboard|serve\.context|train\.v2)\b")
PRIVATE_COMPONENT = re.compile(r"(^|\.)_(?!_)")

# Read at collection, before the shared Ray session overrides them.
UNPATCHED_ATTRIBUTES = [
    (owner, name, getattr(owner, name))
    for owner, name in [
        (node.Node, "start_log_monitor"),
        (log.PlainRayHandler, "emit"),
        (worker, "print_to_stdstream"),
    ]
]


@pytest.fixture(autouse=True)
def unpatched_ray(monkeypatch):
    for attribute in UNPATCHED_ATTRIBUTES:
        monkeypatch.setattr(*attribute)


def find_private_ray_names(source):
    """Find private names that are imported from Ray, reached through an import, or passed to a Ray call."""
    tree = ast.parse(source)
    imported_names, aliases = [], {}
    for statement in ast.walk(tree):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            prefix = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
            for alias in statement.names:
                if (name := prefix + alias.name).split(".")[0] == "ray":
                    imported_names.append(name)
                    is_plain_import = not prefix and not alias.asname
                    aliases |= {"ray": "ray"} if is_plain_import else {alias.asname or alias.name: name}

    def resolve_name(expression):
        root, dot, rest = ast.unparse(expression).partition(".")
        return aliases[root] + dot + rest if root in aliases else ""

    used_names = []
    for expression in ast.walk(tree):
        if isinstance(expression, ast.Attribute) and re.fullmatch(r"[\w.]+", ast.unparse(expression)):
            used_names.append(resolve_name(expression))
        elif isinstance(expression, ast.Call) and (function := resolve_name(expression.func)):
            used_names += [f"{function}.{keyword.arg}" for keyword in expression.keywords]
    return {
        name
        for name in imported_names + used_names
        if PRIVATE_COMPONENT.search(name) or UNDOCUMENTED_MODULES.match(name)
    }


def read_ray_source(relative_path):
    return (RAY_DIRECTORY / relative_path).read_text()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from ray._private import node", {"ray._private.node"}),
        ("from ray.train.torch.config import _TorchBackend", {"ray.train.torch.config._TorchBackend"}),
        ("from ray import serve; serve._run()", {"ray.serve._run"}),
        ("import ray.data; ray.init(_temp_dir='x')", {"ray.init._temp_dir"}),
        ("import ray.core.generated", {"ray.core.generated"}),
        ("import ray; ray.get(self._reference), ray.__version__", set()),
    ],
)
def test_scanner_finds_private_names(source, expected):
    assert find_private_ray_names(source) == expected


def test_only_ray_patches_uses_private_ray_names():
    names_by_file = {
        path.relative_to(PACKAGE_DIRECTORY).as_posix(): names
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if (names := find_private_ray_names(path.read_text()))
    }
    assert names_by_file.pop("runtime/ray_patches.py")
    assert names_by_file == {}


@pytest.mark.parametrize(
    ("module", "excluded"),
    [("ray_patches", {"ray.data", "ray.train", "ray.serve", "torch"}), ("session", {"ray", "torch"})],
)
def test_import_loads_no_slow_library(module, excluded):
    program = f"import sys, ray_persona.runtime.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert excluded.isdisjoint(loaded)


@pytest.mark.parametrize("embedded", [True, False])
def test_settings_are_overridden_and_restored(embedded):
    original = dict(vars(ray_constants))
    with ray_patches.override_import_time_settings(embedded=embedded):
        assert not ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
        assert ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER
        if embedded:
            assert not ray_constants.ENABLE_RAY_CLUSTER
        else:
            assert ray_constants.NUM_REDIS_GET_RETRIES == 1
    assert vars(ray_constants) == original


@pytest.mark.parametrize(
    ("setting", "reader_path"),
    [
        ("ENABLE_RAY_CLUSTER", "_private/services.py"),
        ("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "_private/worker.py"),
        ("NUM_REDIS_GET_RETRIES", "_private/node.py"),
        ("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "_raylet.so"),
    ],
)
def test_ray_reads_setting_from_import_time_constant(setting, reader_path):
    assert re.search(rf"^{setting} = .*(env_bool|os\.environ)", inspect.getsource(ray_constants), re.M)
    assert setting.encode() in (RAY_DIRECTORY / reader_path).read_bytes()


def test_ray_caches_token_until_reloaded():
    program = """
import os
from ray._raylet import AuthenticationTokenLoader
from ray_persona.runtime.ray_patches import reload_auth_token

def print_token():
    print(*AuthenticationTokenLoader.instance().get_token_for_http_header().values())

os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="first")
reload_auth_token()
print_token()
os.environ["RAY_AUTH_TOKEN"] = "second"
print_token()
reload_auth_token()
print_token()
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines() == ["Bearer first", "Bearer first", "Bearer second"]


@pytest.mark.parametrize(("forward_logs", "started"), [(False, False), (True, True)])
def test_skipped_services_are_not_started(forward_logs, started):
    start_log_monitor = node.Node.start_log_monitor
    with ray_patches.skip_head_services(forward_logs=forward_logs):
        # Ray's methods would fail on this argument.
        node.Node.start_api_server(None)
        node.Node.start_monitor(None)
        assert (node.Node.start_log_monitor is start_log_monitor) == started


def test_ray_init_cannot_disable_services_or_set_agent_ports():
    head_source = inspect.getsource(node.Node.start_head_processes)
    assert "\n        self.start_api_server(" in head_source  # outside any condition
    assert "self.start_monitor()" in head_source
    assert "self.start_log_monitor()" in inspect.getsource(node.Node.start_ray_processes)
    assert "169.254.169.254" in read_ray_source("_common/usage/usage_lib.py")
    parameters = "no_monitor|include_log_monitor|runtime_env_agent_port|dashboard_agent_listen_port"
    assert not re.search(parameters, inspect.getsource(ray.init))
    assert "metrics_export_port" not in inspect.signature(ray.init).parameters


@pytest.mark.parametrize(("metrics_port", "port_file_count"), [(None, 3), (9000, 1)])
def test_agent_ports_are_known_before_raylet_starts(metrics_port, port_file_count, monkeypatch, tmp_path):
    from ray._private.parameter import RayParams

    assert isinstance(node.Node.node_id, property) and node.Node.get_session_dir_path
    fake_node = SimpleNamespace(
        _ray_params=RayParams(), node_id=ray.NodeID.from_random().hex(), get_session_dir_path=tmp_path.__str__
    )
    port_files = []
    monkeypatch.setattr(node.Node, "start_raylet", lambda _: port_files.extend(tmp_path.iterdir()))
    with ray_patches.preassign_agent_ports(5000, metrics_port):
        node.Node.start_raylet(fake_node)
    assert [path.read_text().strip() for path in port_files] == ["-1"] * port_file_count
    assert fake_node._ray_params.runtime_env_agent_port == 5000
    assert fake_node._ray_params.metrics_export_port == (metrics_port or 0)


def test_ray_starts_and_stops_processes_through_patched_names():
    assert "ConsolePopen(" in inspect.getsource(services.start_ray_process)
    assert "self.start_reaper_process()" in inspect.getsource(node.Node.__init__)
    assert "os.setpgrp()" in inspect.getsource(services.start_reaper)
    assert "_global_node.kill_all_processes(" in inspect.getsource(ray.shutdown)
    with ray_patches.take_over_node_processes(lambda command, **_: command):
        assert services.start_ray_process(["true"], "test", fate_share=False).process == ["true"]


def test_driver_console_is_muted(capsys):
    def print_messages():
        log.PlainRayHandler().handle(ray.logger.makeRecord("ray", 40, "", 0, "logged", (), None))
        worker.print_to_stdstream({"lines": ["printed"], "pid": "raylet", "is_err": False}, False)

    with ray_patches.mute_driver_console():
        print_messages()
    assert capsys.readouterr() == ("", "")
    print_messages()
    stdout, stderr = capsys.readouterr()
    assert "printed" in stdout and "logged" in stderr
    assert "print_to_stdstream(" in inspect.getsource(worker.listen_error_messages)
    assert "PlainRayHandler" in read_ray_source("data/_internal/logging.py")


@pytest.mark.parametrize(("visible_devices", "expected"), [(None, 4), ("1,3", 2), ("", 0)])
def test_gpu_count_respects_visible_devices(visible_devices, expected, monkeypatch):
    monkeypatch.setattr(
        ray_patches.NvidiaGPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert ray_patches.count_local_gpus() == expected


def test_autoscaler_state_has_expected_fields():
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    assert callable(is_autoscaler_v2) and callable(ray._raylet.InnerGcsClient.get_cluster_status)
    assert set(GetClusterStatusReply().autoscaling_state.DESCRIPTOR.fields_by_name) >= {
        "infeasible_gang_resource_requests",
        "pending_instance_requests",
        "pending_instances",
        "failed_instance_requests",
    }


def test_scheduler_polling_backs_off_until_a_task_finishes(monkeypatch):
    from ray.data._internal.execution import streaming_executor_state as scheduler

    assert set(re.findall(r"(?<![\w.`])ray\.(\w+)\(", inspect.getsource(scheduler))) == {"wait"}
    assert scheduler.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S == 0.1
    timeouts, ready = [], []

    def record_wait(tasks, timeout, **kwargs):
        timeouts.append(timeout)
        return ready, []

    monkeypatch.setattr(ray, "wait", record_wait)
    with ray_patches.reduce_scheduler_polling():
        for _ in range(10):
            scheduler.ray.wait(["task"])
        ready.append("task")
        assert scheduler.ray.wait(["task"]) == scheduler.ray.wait(["task"]) == (["task"], [])
    assert timeouts[::2] == [0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1, 1, 1, 0.005]


@pytest.mark.parametrize(("node_address", "expected"), [("127.0.0.1", "127.0.0.1:0"), ("10.0.0.5", "[::]:0")])
def test_replica_binds_loopback_only_on_loopback_node(node_address, expected, monkeypatch):
    from ray.serve._private import replica

    assert re.search(r"add_port_to_grpc_server\(", inspect.getsource(replica))
    # Registers the original function for restoration, because the patch is permanent.
    monkeypatch.setattr(replica, "add_port_to_grpc_server", replica.add_port_to_grpc_server)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: node_address)
    ray_patches.bind_replica_to_loopback()
    server = SimpleNamespace(add_insecure_port=lambda address: address)
    assert replica.add_port_to_grpc_server(server, "[::]:0") == expected


def test_serve_has_no_public_check_for_a_controller():
    from ray import serve
    from ray.serve.context import _get_global_client

    assert "raise_if_no_controller_running" in inspect.signature(_get_global_client).parameters
    assert "return ServeStatus()" in inspect.getsource(serve.status)


def test_job_client_sets_timeouts_and_reports_cluster_version(monkeypatch):
    from ray.job_submission import JobSubmissionClient

    timeouts = []

    def record_request(method, url, timeout=None, **kwargs):
        timeouts.append(timeout)
        body = {"ray_version": "2.40.0"} if url.endswith("/version") else []
        return SimpleNamespace(status_code=200, text="", json=lambda: body, raise_for_status=lambda: None)

    monkeypatch.setattr("requests.request", record_request)
    url = "http://127.0.0.1:8265"  # never contacted
    client, version = ray_patches.connect_job_client(
        url, connect_timeout=1, handshake_timeout=2, request_timeout=3
    )
    client.list_jobs()
    assert (version, timeouts[0], timeouts[-1]) == ("2.40.0", (1, 2), (1, 3))
    JobSubmissionClient(url, headers={"Authorization": ""})
    assert timeouts[-1] is None
