"""Hooks `Location.open_atomic` in every Python process of a test cluster.

The hook logs each write and applies the test's breakpoint, so that a fault is injected at a specific write.
"""

import json
import os
import re
import signal
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path

CLUSTER_DIRECTORY = Path(os.environ["TEST_CLUSTER_DIRECTORY"])


def handle_write(path):
    node_name = os.environ.get("TEST_NODE", "head")
    event = json.dumps({"path": path, "pid": os.getpid(), "node": node_name})
    with open(CLUSTER_DIRECTORY / "writes.jsonl", "a") as log:
        log.write(event + "\n")
    breakpoint_file = CLUSTER_DIRECTORY / "breakpoint.json"
    try:
        condition = json.loads(breakpoint_file.read_text())
        if not re.search(condition["path"], path) or (condition["exclude_head"] and node_name == "head"):
            return
        if condition["kill"]:
            os.kill(os.getpid(), signal.SIGKILL)
        breakpoint_file.unlink()  # succeeds in only one process
    except FileNotFoundError:
        return
    pause_file = CLUSTER_DIRECTORY / f"paused-{time.time_ns()}.json"
    pause_file.with_suffix(".partial").write_text(event)
    pause_file.with_suffix(".partial").rename(pause_file)
    while pause_file.exists():
        time.sleep(0.05)


class WriteHookFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "ray_persona.storage.location":
            return None
        spec = PathFinder.find_spec(name, path)
        exec_module = spec.loader.exec_module

        def exec_and_patch_module(module):
            exec_module(module)
            open_atomic = module.Location.open_atomic

            def open_with_hook(location):
                handle_write(location.path)
                return open_atomic(location)

            module.Location.open_atomic = open_with_hook

        spec.loader.exec_module = exec_and_patch_module
        return spec


sys.meta_path.insert(0, WriteHookFinder)
