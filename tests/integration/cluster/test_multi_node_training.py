"""`submit -- train` on two of three nodes, with the data, the checkpoints and the model in S3."""

import pytest
import torch
import yaml
from safetensors.torch import load

import ray_persona
from ray_persona.storage.location import Location
from tests.factories import get_tiny_settings
from tests.integration.cluster.harness import wait_for_exit
from tests.training.helpers import TASK_BY_ARCHITECTURE, make_labelled_table

pytestmark = pytest.mark.slow

CHECKPOINT_PATTERN = r"checkpoint\.safetensors$"
WORKER_TITLE = "ray::RayTrainWorker"


@pytest.fixture
def submit_training(cluster, tiny_encoder, tmp_path):
    """Return a function that submits a job file whose config file exists only on the client."""

    def submit_job(architecture, output_uri):
        data_uri = f"s3://bucket/labelled/{architecture}.parquet"
        table = make_labelled_table(TASK_BY_ARCHITECTURE[architecture])
        Location.from_path(data_uri).write_bytes(table.to_parquet())
        settings = get_tiny_settings(architecture, tiny_encoder) | {"epochs": 3, "patience": 3}
        (tmp_path / "tiny.yaml").write_text(yaml.dump(settings))
        step = f"train {architecture} {data_uri} -o ${{OUT}} --name model --config tiny.yaml --workers 2"
        (tmp_path / "job.yaml").write_text(yaml.dump({"variables": {"OUT": ""}, "steps": [step]}))
        return cluster.submit("job.yaml", "--var", f"OUT={output_uri}", cwd=tmp_path)

    return submit_job


def load_weights(model_uri):
    return load(Location.from_path(f"{model_uri}/weights.safetensors").read_bytes())


@pytest.mark.parametrize("architecture", TASK_BY_ARCHITECTURE)
def test_each_architecture_trains_on_two_nodes(cluster, submit_training, architecture):
    output_uri = f"s3://bucket/models/{architecture}"
    cluster.set_breakpoint(CHECKPOINT_PATTERN)
    command = submit_training(architecture, output_uri)
    cluster.wait_for_breakpoint(command)
    assert len(cluster.find_nodes_running(WORKER_TITLE)) == 2
    cluster.resume()
    wait_for_exit(command)
    profile = ray_persona.load(output_uri).profile(["I love this quiet morning", "we walk today"])
    assert profile["n_posts"] == 2
    files = Location.from_path(output_uri).list_files(recursive=True)
    assert not [file for file in files if "checkpoint" in file.path]


def test_training_resumes_after_node_loss_with_identical_weights(cluster, submit_training):
    baseline_uri, output_uri = "s3://bucket/models/su4mlc", "s3://bucket/models/interrupted"
    if not Location.from_path(baseline_uri).exists():
        wait_for_exit(submit_training("su4mlc", baseline_uri))
    cluster.set_breakpoint(CHECKPOINT_PATTERN)
    command = submit_training("su4mlc", output_uri)
    cluster.wait_for_breakpoint(command)
    cluster.resume(next_breakpoint=CHECKPOINT_PATTERN)
    cluster.wait_for_breakpoint(command)
    cluster.kill_node(max(cluster.find_nodes_running(WORKER_TITLE) - {"head"}))
    try:
        cluster.resume()
        wait_for_exit(command)
    finally:
        cluster.add_node()
    torch.testing.assert_close(load_weights(output_uri), load_weights(baseline_uri), atol=0, rtol=0)
    write_count = len(cluster.list_writes(f"/interrupted/.*{CHECKPOINT_PATTERN}"))
    baseline_write_count = len(cluster.list_writes(f"/su4mlc/.*{CHECKPOINT_PATTERN}"))
    assert write_count <= baseline_write_count + 1  # training did not restart from the first step
