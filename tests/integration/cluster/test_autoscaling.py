"""Ray's real autoscaler, with nodes that are processes on this machine and have logical GPUs."""

import json

import pytest

from tests.integration.cluster.harness import start_cluster, wait_for_exit
from tests.s3 import find_free_port

pytestmark = pytest.mark.slow

HEAD_NODE_ID = "f" * 51 + "00000"  # the id that the autoscaler's fake provider expects
REQUEST_CAPACITY_SCRIPT = """
import sys, ray
from ray_persona.errors import InputError
from ray_persona.runtime.capacity import require_capacity
from ray_persona.runtime.session import RayOptions, start_session

with start_session(RayOptions(address=sys.argv[1], gpu=True)):
    for workers, gpus in [(1, 2), (2, 1), (2, 0.5)]:
        try:
            require_capacity(workers, cpus=0, gpus=gpus)
            print(ray.cluster_resources()["GPU"])
        except InputError as error:
            print(error)
"""


def test_waits_for_scale_up_and_rejects_infeasible_requests(tmp_path):
    port = find_free_port()
    config = {
        "cluster_name": "test",
        "max_workers": 1,
        "provider": {
            "type": "external",  # type fake_multinode needs a file that Ray's wheel lacks
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        **{f"{stage}_commands": [] for stage in ("setup", "head_setup", "worker_setup")},
        "file_mounts": {},
        "cluster_synced_files": [],
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "gpu": {
                "resources": {"CPU": 1, "GPU": 1, "object_store_memory": 2**27},
                "node_config": {},
                "max_workers": 1,
            },
        },
    }
    (tmp_path / "autoscaling.json").write_text(json.dumps(config))
    head_options = {
        "num_cpus": 0,
        "include_dashboard": False,
        "gcs_server_port": port,
        "autoscaling_config": str(tmp_path / "autoscaling.json"),
    }
    with start_cluster(
        head_options,
        RAY_FAKE_CLUSTER="1",
        RAY_enable_autoscaler_v2="1",
        RAY_CLOUD_INSTANCE_ID=HEAD_NODE_ID,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=HEAD_NODE_ID,
        AUTOSCALER_UPDATE_INTERVAL_S="1",
    ) as cluster:
        stdout, stderr = wait_for_exit(cluster.start_python("-c", REQUEST_CAPACITY_SCRIPT, cluster.address))
    too_large, too_many, gpu_count = stdout.splitlines()
    assert "needs 1 x (2 GPU)" in too_large and "cannot supply that" in too_large
    assert "needs 2 x (1 GPU)" in too_many and "cannot supply that" in too_many
    assert gpu_count == "1.0"
    assert "needs 2 x (0.5 GPU), and the cluster has no CPU or GPU yet. Waiting" in stderr
