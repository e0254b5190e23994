"""Runs `ray-persona` commands on an embedded Ray with two logical GPUs, which need no hardware.

Usage: python logical_gpu_script.py COMMANDS_JSON [ASSIGNMENT_DIRECTORY]

Prints each command's exit status and stderr as JSON. With ASSIGNMENT_DIRECTORY the GPU check is skipped, the
models run on the CPU, and each scoring actor writes its assigned resources to that directory.
"""

import io
import json
import os
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

import ray
from ray._private.accelerators import NvidiaGPUAcceleratorManager

from ray_persona.cli import main
from ray_persona.runtime import gpu
from ray_persona.scoring import pipeline
from ray_persona.scoring.shards import ShardScorer

GPU_COUNT = 2
START_TIMEOUT_SECONDS = 300


def score_on_cpu(assignment_directory):
    class CpuShardScorer(ShardScorer):
        def __call__(self, shard):
            context = ray.get_runtime_context()
            assignment = {"gpu_ids": ray.get_gpu_ids(), "resources": context.get_assigned_resources()}
            (assignment_directory / context.get_actor_id()).write_text(json.dumps(assignment))
            # Block until every actor has a shard, so that a fast one cannot take them all.
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            actor_count = round(GPU_COUNT / self.job.options.gpu_share)
            while len(os.listdir(assignment_directory)) < actor_count and time.monotonic() < deadline:
                time.sleep(0.1)
            self.job = replace(self.job, device="cpu")
            super().__call__(shard)

    pipeline.ShardScorer = CpuShardScorer
    gpu.require_usable_gpu = lambda: None


def run_command(command):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as stderr:
        return main(command), stderr.getvalue()


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = "90,91"  # Ray assigns these ids, and torch finds no such device
    NvidiaGPUAcceleratorManager.get_current_node_num_accelerators = staticmethod(lambda: GPU_COUNT)
    if len(sys.argv) > 2:
        score_on_cpu(Path(sys.argv[2]))
    print(json.dumps([run_command(command) for command in json.loads(sys.argv[1])]))
