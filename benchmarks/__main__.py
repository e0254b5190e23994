"""Run benchmarks and print one Markdown table."""

import argparse
import importlib
import re
import sys
import time
from pathlib import Path

from benchmarks.harness import BenchmarkRunner, describe_hardware, format_table_row
from ray_persona.errors import InputError

COLUMNS = ["Workload", "Baseline", "ray-persona", "Baseline's result", "Ratio", "Range over repeats"]
DEFAULT_BENCHMARKS = ["command", "recurrent", "trignet", "starters"]  # these have performance targets


def list_benchmarks() -> list[str]:
    """List the modules that define `run_benchmark`, without importing their dependencies."""
    paths = sorted(Path(__file__).parent.glob("*.py"))
    return [path.stem for path in paths if re.search(r"^def run_benchmark\(", path.read_text(), re.MULTILINE)]


def main() -> int:
    """Run the benchmarks named on the command line, and return the exit status."""
    available = list_benchmarks()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"any of {', '.join(available)} (default: {', '.join(DEFAULT_BENCHMARKS)})",
    )
    parser.add_argument(
        "--quick", action="store_true", help="smoke test: run an eighth of the workload, once"
    )
    parser.add_argument("--repeats", type=int, default=3, help="timed runs per measurement (default: 3)")
    parser.add_argument(
        "--cpu-time", action="store_true", help="measure CPU time instead of wall time, for a busy machine"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(available):
        parser.error(f"unknown benchmark {min(unknown)!r}. Choose from {', '.join(available)}.")

    clock = time.process_time if arguments.cpu_time else time.perf_counter
    runner = BenchmarkRunner(arguments.quick, 1 if arguments.quick else max(arguments.repeats, 1), clock)
    clock_name = "CPU" if arguments.cpu_time else "wall"
    print(f"{describe_hardware()}. Medians of {runner.repeats}, by {clock_name} time.\n")
    print(format_table_row(COLUMNS), format_table_row(["---"] * len(COLUMNS)), sep="\n")
    try:
        for name in arguments.names or DEFAULT_BENCHMARKS:
            for row in importlib.import_module(f"benchmarks.{name}").run_benchmark(runner):
                print(row, flush=True)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
