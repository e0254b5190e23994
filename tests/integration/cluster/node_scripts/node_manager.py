"""Runs a test cluster's nodes, and executes the commands `add` and `kill NAME` from stdin."""

import json
import os
import signal
import sys
from contextlib import ExitStack, suppress

import psutil
from ray._private import utils
from ray.cluster_utils import Cluster

from ray_persona.runtime.embedded import reserve_port
from ray_persona.runtime.ray_patches import preassign_agent_ports

SYSTEM_CONFIG = {
    "health_check_initial_delay_ms": 0,  # with the next setting, a lost node is detected in seconds
    "health_check_period_ms": 500,
    "enable_metrics_collection": False,
}


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def main(head_options):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    utils.set_sigterm_handler = lambda _: None  # Ray's handler would drain each node slowly
    cluster = Cluster(initialize_head=True, head_node_args={"_system_config": SYSTEM_CONFIG, **head_options})
    nodes = {}
    print(cluster.address, flush=True)
    with ExitStack() as reserved_ports:
        for command in map(str.split, sys.stdin):
            if command == ["add"]:
                name = f"node{len(nodes) + 1}"
                port = reserved_ports.enter_context(reserve_port(reusable=True))
                with preassign_agent_ports(port, metrics_port=None):
                    nodes[name] = cluster.add_node(num_cpus=1, env_vars={"TEST_NODE": name})
            else:
                raylet = psutil.Process(nodes[command[1]].all_processes["raylet"][0].process.pid)
                kill_processes([raylet, *raylet.children(recursive=True)])
            print("done", flush=True)


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv[1]))
    finally:
        kill_processes(psutil.Process().children(recursive=True))
        os._exit(0)
