"""Job files, through `ray-persona run`."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_persona import cli
from ray_persona.cli import score
from ray_persona.jobs.job_file import JobFile

TWO_STEPS = """
variables:
  OUT:
  USER: 007
steps:
  - score 'my posts.csv' -o ${OUT}/a --where user_id=${USER}
  - >-
    ray-persona score b.csv
    -o ${OUT}/b
"""


@pytest.fixture
def score_calls(monkeypatch, tmp_path):
    """The arguments of each call of the `score` command, which is mocked."""
    monkeypatch.chdir(tmp_path)
    calls = []
    monkeypatch.setattr(score, "run_command", calls.append)
    return calls


def run_job_file(text, *arguments):
    Path("job.yaml").write_text(text)
    return cli.main(["run", "job.yaml", *arguments])


def test_steps_run_in_order_with_variables_and_flags(score_calls):
    assert run_job_file(TWO_STEPS, "--var", "OUT=x y", "--workers", "3") == 0
    assert [(step.inputs, step.out, step.workers) for step in score_calls] == [
        (["my posts.csv"], "x y/a", "3"),
        (["b.csv"], "x y/b", "3"),
    ]
    assert score_calls[0].where == ["user_id=007"]


def test_run_flag_overrides_step_flag(score_calls):
    assert run_job_file("steps: [score a -o b --workers 2]", "--workers", "3") == 0
    assert score_calls[0].workers == "3"


def test_suffix_precedes_uri_query():
    query = "?endpoint_override=http://127.0.0.1:9000"
    job = JobFile(
        variables={"OUT": f"s3://bucket/out{query}", "N": "1"}, steps=("${OUT}/a${N} --out=${OUT}",)
    )
    assert job.build_commands() == [[f"s3://bucket/out/a1{query}", f"--out=s3://bucket/out{query}"]]


@given(st.text(min_size=1).filter(lambda value: value not in ("~", "null")))
def test_variable_value_is_one_argument(value):
    job = JobFile(variables={"A": "", "B": "b"}, steps=("score ${A} -o ${B}",))
    assert job.build_commands([f"A={value}"]) == [["score", value, "-o", "b"]]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (TWO_STEPS, [], "Add --var OUT=VALUE"),
        (
            TWO_STEPS,
            ["--var", "OUTT=x"],
            "--var OUTT: the job has no such variable. Its variables: OUT, USER",
        ),
        (TWO_STEPS, ["--var", "OUT"], "NAME=VALUE"),
        (TWO_STEPS, ["--var", "OUT=x", "--var", "OUT=y"], "--var OUT takes one value"),
        ("steps: [score a -o b]\nsteps: [score c -o d]", [], "the key 'steps' twice, on lines 1 and 2"),
        ("variables:\n  A: x\n  A: y\nsteps: [score a -o b]", [], "the key 'A' twice, on lines 2 and 3"),
        (
            "steps: [score a -o b, score a -o b -o c]",
            [],
            "Remove one of them. The error is in step 2 of the job",
        ),
        ("steps: ['score ${A}']", [], "Add A to its `variables`"),
        ("steps: [score a -o b, score a --typo]", [], "step 2 of the job. Nothing was run"),
        ("steps: [score a -o b, run job.yaml]", [], "`run` cannot be a step"),
        ('steps: ["score \'a"]', [], "Step 1 cannot be split"),
        ("steps: [score a -o b]\nvariable: {}", [], "The nearest is 'variables'"),
        ("epochs: 3", [], "pass it to --config"),
        ("steps: [", [], "not valid YAML at line 1"),
    ],
)
def test_invalid_job_fails_before_any_step(score_calls, capsys, text, arguments, message):
    assert run_job_file(text, *arguments) == 2
    assert message in capsys.readouterr().err
    assert score_calls == []
