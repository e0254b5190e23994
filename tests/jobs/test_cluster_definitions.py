"""The files in cluster/ and jobs/, against their tools' own schemas and parsers. Nothing is launched."""

import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml
from ray.scripts.scripts import start as ray_start

from ray_persona.cli.flags import get_explicit_options
from ray_persona.cli.parser import parse_arguments
from ray_persona.cli.run import parse_steps
from ray_persona.corpus.options import ReadOptions
from ray_persona.jobs.job_file import JobFile
from ray_persona.models.architectures import get_network_class
from ray_persona.runtime.session import RayOptions
from ray_persona.scoring.options import ScoreOptions
from ray_persona.training.options import SettingsOptions
from tests.kuberay import check_manifest

ROOT = Path(__file__).parents[2]
JOB_FILES = [
    str(path.relative_to(ROOT))
    for path in sorted(ROOT.glob("jobs/**/*.yaml"))
    if path.parent.name != "settings" and path.name != "rayjob.yaml"
]


def load_config(name):
    return yaml.safe_load((ROOT / name).read_text())


def check_ray_start_commands(script):
    """Parse each `ray start` with Ray's CLI, without running it."""
    lines = re.findall(r"ray start (.*?)(?: &)?$", script, re.MULTILINE)
    parameters = [ray_start.make_context("start", shlex.split(line)).params for line in lines]
    assert [flags["head"] for flags in parameters] == [True, False]
    assert (parameters[0]["dashboard_host"], parameters[0]["disable_usage_stats"]) == ("127.0.0.1", True)


@pytest.mark.parametrize("name", ["cluster/aws.yaml", "cluster/hosts.yaml"])
def test_launcher_files(name):
    config = load_config(name)
    jsonschema.validate(
        config, json.loads(Path(ray.__file__).with_name("autoscaler").joinpath("ray-schema.json").read_text())
    )
    assert config["auth_mode"] == "token"
    check_ray_start_commands(
        "\n".join(config["head_start_ray_commands"] + config["worker_start_ray_commands"])
    )
    if "docker" in config:
        assert config["docker"]["image"].startswith(f"rayproject/ray:{ray.__version__.rpartition('.')[0]}.")
        assert config["head_node_type"] in config["available_node_types"]


@pytest.mark.parametrize("name", ["cluster/aws.yaml", "cluster/hosts.yaml"])
def test_launcher_files_upload_only_build_inputs(name):
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    expected = ["pyproject.toml", pyproject["project"]["readme"], *packages]
    assert load_config(name)["file_mounts"] == {f"~/ray-persona/{path}": path for path in expected}


def test_slurm_script():
    script = (ROOT / "cluster/slurm.sh").read_text()
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert "export RAY_AUTH_MODE=token" in script
    check_ray_start_commands(script)
    examples = re.findall(r"sbatch .*slurm\.sh (.*)", script)
    assert [parse_arguments([*shlex.split(line), "--address", "head:6379"]).command for line in examples] == [
        "score",
        "train",
    ]


@pytest.mark.parametrize("name", ["cluster/kuberay.yaml", "jobs/cluster/rayjob.yaml"])
def test_kuberay_manifests(name, real_data):
    manifest = load_config(name)
    cluster = check_manifest(manifest, real_data)
    cluster["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["envfrom"] = []
    with pytest.raises(jsonschema.ValidationError, match="envfrom"):
        check_manifest(manifest, real_data)


def test_rayjob_entrypoint_parses():
    program, *command = shlex.split(load_config("jobs/cluster/rayjob.yaml")["spec"]["entrypoint"])
    assert (program, parse_arguments(command).command) == ("ray-persona", "score")


@pytest.mark.parametrize("name", JOB_FILES)
def test_job_file_commands_are_valid(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    job = JobFile.from_path(name)
    assert job.description
    assignments = [f"{variable}=s3://bucket/x" for variable, default in job.variables.items() if not default]
    for step in parse_steps(job.build_commands(assignments), {}):
        for options_class in (RayOptions, ReadOptions, *([ScoreOptions] if step.command == "score" else [])):
            options_class.parse(get_explicit_options(step, options_class))
        if step.command in ("train", "crossval"):
            settings = SettingsOptions.parse(get_explicit_options(step, SettingsOptions)).load_overrides()
            get_network_class(step.architecture).settings_class.parse(settings)
