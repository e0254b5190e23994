"""Round-robin timing of long-running programs, for machines whose speed varies from minute to minute.

Each program runs alone for a time slice of a few seconds, while the others' process trees are suspended.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import psutil

from ray_persona.runtime.embedded import get_default_worker_count

CORE_COUNT = get_default_worker_count(gpu=False)
_TIME_SLICE_SECONDS = 3


@dataclass(frozen=True)
class Program:
    """A `python -m module` command. `relative_duration` scales its time slice so that all end together."""

    module: str
    arguments: Sequence[Any] = ()
    relative_duration: float = 1

    @property
    def command(self) -> list[str]:
        """Return the argument list for `subprocess`."""
        return [sys.executable, "-m", self.module, *map(str, self.arguments)]


@dataclass(frozen=True)
class ProgramTiming:
    """One program's measurements, with one value per repeat."""

    seconds: np.ndarray
    peak_megabytes: np.ndarray  # the process tree's PSS, sampled after each time slice
    outputs: list[str]

    def parse_rates(self) -> np.ndarray:
        """Parse the number that ends each output."""
        return np.array([float(output.split()[-1]) for output in self.outputs])


def time_programs(build_programs: Callable[[], dict[str, Program]], repeats: int) -> dict[str, ProgramTiming]:
    """Run the programs to completion in alternating time slices, calling `build_programs` once per repeat."""
    results = [_run_round_robin(build_programs()) for _ in range(repeats)]
    return {
        name: ProgramTiming(
            np.array([processes[name].seconds for processes in results]),
            np.array([processes[name].peak_bytes / 1e6 for processes in results]),
            [processes[name].output for processes in results],
        )
        for name in results[0]
    }


def _run_round_robin(programs: dict[str, Program]) -> dict[str, _TimeSlicedProcess]:
    with ExitStack() as stack:
        processes = {}
        for name, program in programs.items():
            processes[name] = _TimeSlicedProcess(program, stack.enter_context(tempfile.TemporaryFile("w+")))
            stack.callback(processes[name].terminate)
        unfinished = list(processes.values())
        while unfinished:
            unfinished = [process for process in unfinished if not process.run_time_slice()]
    return processes


class _TimeSlicedProcess:
    def __init__(self, program: Program, log_file: IO[str]) -> None:
        self.seconds, self.peak_bytes, self.output = 0.0, 0, ""
        self._program, self._log_file = program, log_file
        self._process: psutil.Popen | None = None
        self._suspended: list[psutil.Process] = []

    def run_time_slice(self) -> bool:
        """Start or resume the program for one time slice, and return whether it has finished."""
        start = time.perf_counter()
        if self._process is None:
            self._process = psutil.Popen(
                self._program.command, stdout=self._log_file, stderr=subprocess.STDOUT
            )
        self._resume_tree()
        try:
            status = self._process.wait(_TIME_SLICE_SECONDS * self._program.relative_duration)
        except psutil.TimeoutExpired:
            self._suspend_tree(self._process)
            self.seconds += time.perf_counter() - start
            self.peak_bytes = max(self.peak_bytes, sum(map(_get_memory_bytes, self._suspended)))
            return False
        self.seconds += time.perf_counter() - start
        self._log_file.seek(0)
        self.output = self._log_file.read()
        if status:
            raise RuntimeError(f"{self._program.module} exited with status {status}:\n{self.output}")
        return True

    def terminate(self) -> None:
        """Terminate the program if it is still running."""
        self._resume_tree()
        if self._process and self._process.poll() is None:
            self._process.terminate()
            self._process.wait()

    def _suspend_tree(self, root: psutil.Process) -> None:
        running = [root]
        while running:  # a process can start a child just before it is suspended
            for process in running:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            self._suspended += running
            running = [child for child in root.children(recursive=True) if child not in self._suspended]

    def _resume_tree(self) -> None:
        while self._suspended:
            with suppress(psutil.NoSuchProcess):
                self._suspended.pop().resume()


def _get_memory_bytes(process: psutil.Process) -> int:
    with suppress(psutil.NoSuchProcess):
        memory = process.memory_full_info()
        return getattr(memory, "pss", memory.rss)
    return 0
