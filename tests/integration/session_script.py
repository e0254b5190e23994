"""Scenarios that test_embedded_ray.py runs in a separate process: `python session_script.py SCENARIO`."""

import os
import signal
import socket
import sys
import time
from types import SimpleNamespace

import psutil
import ray  # before the session, as a Python caller may
from ray._private import node, services, utils

from ray_persona.errors import InputError
from ray_persona.runtime import resources
from ray_persona.runtime.session import RayOptions, start_session

CONTROL_ADDRESS = ("192.0.2.1", 4321)  # the test assigns this IP address inside its network namespace
GIB = 2**30


def raise_in_batch(batch):
    raise InputError("A worker's own message.")


def raise_in_train_loop():
    ray.train.report({})
    time.sleep(2)  # long enough for Ray Train to poll the dashboard
    raise InputError("A trainer's own message.")


def connect_to_control_address():
    with socket.create_server(CONTROL_ADDRESS), socket.create_connection(CONTROL_ADDRESS):
        pass


def run_two_sessions():
    environment, handler = dict(os.environ), signal.getsignal(signal.SIGTERM)
    try:
        with start_session(RayOptions(workers=1)):
            ray.get(ray.remote(connect_to_control_address).remote())
            ray.data.range(4).map_batches(raise_in_batch).take_all()
    except InputError as error:
        print(error)
    try:
        with start_session(RayOptions(workers=1)):
            from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

            run_config = ray.train.RunConfig(storage_path=os.getcwd())
            DataParallelTrainer(raise_in_train_loop, run_config=run_config).fit()
    except InputError as error:
        print(error)
    assert dict(os.environ) == environment, set(os.environ.items()) ^ set(environment.items())
    assert signal.getsignal(signal.SIGTERM) == handler


def block_on_task():
    with start_session() as session:
        ray.get(ray.remote(lambda: None).remote())
        object_ref = ray.remote(lambda: time.sleep(600)).remote()
        print(session.workers, flush=True)
        ray.get(object_ref)


def block_as_on_macos():
    """Fake what Ray's Python code sees on a large Mac: no kernel fate sharing, and the object store limit."""
    resources.sys = services.sys = SimpleNamespace(**vars(sys) | {"platform": "darwin"})
    utils.detect_fate_sharing_support = lambda: False
    resources._get_memory_limit = lambda: 64 * GIB
    process_group = os.getpgrp()
    with start_session(RayOptions(workers=1), extra_cpus=7):
        assert ray.cluster_resources()["object_store_memory"] == 2 * GIB
        assert os.getpgrp() == process_group
        object_ref = ray.remote(lambda: time.sleep(600)).remote()
        print(1, flush=True)
        ray.get(object_ref)


def terminate_during_init():
    start_raylet = node.Node.start_raylet

    def start_raylet_then_terminate(*args, **kwargs):
        start_raylet(*args, **kwargs)
        print(*(process.pid for process in psutil.Process().children(recursive=True)), flush=True)
        signal.raise_signal(signal.SIGTERM)

    node.Node.start_raylet = start_raylet_then_terminate
    with start_session(RayOptions(workers=1)):
        pass


def compete_for_agent_port():
    """Try to bind the runtime environment agent's port before the agent starts."""
    start_raylet = node.Node.start_raylet

    def bind_then_start_raylet(self, *args, **kwargs):
        try:
            competitor.bind(("127.0.0.1", self._ray_params.runtime_env_agent_port))
        except OSError:
            print("refused")
        start_raylet(self, *args, **kwargs)

    node.Node.start_raylet = bind_then_start_raylet
    with socket.socket() as competitor, start_session(RayOptions(workers=1)):
        # A task with a runtime environment needs the agent.
        make_task = ray.remote(runtime_env={"env_vars": {"MESSAGE": "ran"}})
        print(ray.get(make_task(lambda: os.environ["MESSAGE"]).remote()))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
