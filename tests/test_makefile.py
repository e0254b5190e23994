"""The Makefile's creation of the virtual environment."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]


@pytest.fixture
def run_make(tmp_path):
    """Print the commands of `make demo` in a directory without a virtual environment."""
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(REPOSITORY / name, tmp_path)
    command = ["make", "--dry-run", "--no-print-directory", "demo"]
    return lambda python: subprocess.run(
        [*command, f"PYTHON={python}"], cwd=tmp_path, capture_output=True, text=True
    )


def test_missing_python_reports_one_line_error(run_make):
    result = run_make("python-missing")
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode != 0
    assert "python-missing was not found. Install Python 3." in line


def test_venv_created_only_if_missing(run_make, tmp_path):
    assert f"{sys.executable} -m venv" in run_make(sys.executable).stdout
    (tmp_path / ".venv" / "bin").mkdir(parents=True)
    (tmp_path / ".venv" / "bin" / "python").symlink_to(sys.executable)
    result = run_make("python-missing")
    assert result.returncode == 0
    assert "-m venv" not in result.stdout
