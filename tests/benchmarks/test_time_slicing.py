"""Round-robin timing of long-running programs."""

import pytest

from benchmarks.time_slicing import Program, time_programs

TICKER_SCRIPT = """
import subprocess, sys, time
if len(sys.argv) == 2:
    sys.exit(subprocess.call([sys.executable, "-m", "ticker", sys.argv[1], "child"]))
while time.process_time() < 0.5:
    with open("ticks", "a") as ticks:
        ticks.write(sys.argv[1])
print(42)
"""


def test_process_tree_runs_only_in_its_time_slices(tmp_path, monkeypatch):
    (tmp_path / "ticker.py").write_text(TICKER_SCRIPT)
    monkeypatch.chdir(tmp_path)
    programs = {name: Program("ticker", [name], relative_duration=0.05) for name in "ab"}
    timings = time_programs(lambda: programs, repeats=1)
    ticks = (tmp_path / "ticks").read_text()
    switch_count = ticks.count("ab") + ticks.count("ba")
    slice_count = sum(timing.seconds[0] for timing in timings.values()) / 0.15
    assert 2 <= switch_count <= slice_count + 2
    assert [timing.parse_rates().tolist() for timing in timings.values()] == [[42], [42]]


def test_failure_includes_program_output():
    with pytest.raises(RuntimeError, match="No module named absent"):
        time_programs(lambda: {"absent": Program("absent")}, repeats=1)
