"""Interleaved timing of several implementations, and peak memory."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch

from reward.models.backends.vllm_model import VLLM_PYTHON_ENV_VAR

# On a shared machine, only the CPU time of a single thread is meaningful. It excludes other processes' work.
CPU_TIME_ENV_VAR = "BENCHMARK_CPU_TIME"
VLLM_COOLDOWN_SECONDS = 1.2  # vLLM's processes busy-wait for a second after a request, slowing the next run
# A child process inherits its parent's peak memory, so a small intermediate process measures the command.
MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
peak_kilobytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(f"{time.perf_counter() - start_time:6.1f} s, peak {peak_kilobytes / 1e6:.2f} GB", end="")
"""


@dataclass(frozen=True)
class Timing[Output]:
    """An implementation's median duration, and its output for each input."""

    median_seconds: float
    outputs: list[Output]


def time_call[Output](function: Callable[[], Output]) -> tuple[float, Output]:
    """Return the duration of `function()` in seconds, including pending GPU kernels, and its output."""
    read_clock = time.process_time if os.environ.get(CPU_TIME_ENV_VAR) else time.perf_counter
    start_time = read_clock()
    output = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return read_clock() - start_time, output


def time_implementations[Input, Output](
    implementations: Mapping[str, Callable[[Input], Output]], inputs: Iterable[Input]
) -> dict[str, Timing[Output]]:
    """Time every implementation on one input before moving to the next, so that drift affects all equally.

    Args:
        implementations: The functions to compare, by name.
        inputs: One input per repetition.

    Returns:
        The timing of each implementation.
    """
    durations: dict[str, list[float]] = {name: [] for name in implementations}
    outputs: dict[str, list[Output]] = {name: [] for name in implementations}
    for benchmark_input in inputs:
        for name, implementation in implementations.items():
            if VLLM_PYTHON_ENV_VAR in os.environ:
                time.sleep(VLLM_COOLDOWN_SECONDS)
            duration, output = time_call(partial(implementation, benchmark_input))
            durations[name].append(duration)
            outputs[name].append(output)
    return {name: Timing(median(durations[name]), outputs[name]) for name in implementations}


def print_timings[Output](
    timings: Mapping[str, Timing[Output]], notes: Mapping[str, str] | None = None
) -> None:
    """Print each median duration, and its ratio to the first.

    Args:
        timings: By implementation name, with this project's implementation first.
        notes: Text to append to an implementation's line.
    """
    notes = notes or {}
    reference_seconds = next(iter(timings.values())).median_seconds
    for name, timing in timings.items():
        ratio = timing.median_seconds / reference_seconds
        print(f"  {name:32} {timing.median_seconds:7.3f} s {ratio:6.2f}x  {notes.get(name, '')}", flush=True)


def measure_command(*arguments: str) -> str:
    """Run `personal-align` with `arguments`, and return its duration and peak memory as text."""
    command = [sys.executable, "-m", "alignment", *arguments]
    return subprocess.check_output([sys.executable, "-c", MEASUREMENT_SCRIPT, *command], text=True)


def get_peak_memory_gigabytes() -> float:
    """Return this process's peak allocated GPU memory, or its peak resident memory if there is no GPU."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
