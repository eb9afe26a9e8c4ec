"""Measure a command's time, memory and I/O, on Linux."""

import operator
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Measurement:
    seconds: float
    gigabytes: float  # the peak of the proportional set sizes of all its processes
    driver_gigabytes: float  # the peak resident size of the first process alone
    driver_cpu_seconds: float  # the seconds of processor time of that process, and of a local Dask scheduler
    output: str
    cpu_seconds: float  # the seconds of processor time of all its processes
    bytes_read: int  # from files
    bytes_written: int
    bytes_sent: int  # between processes, over loopback


def measure_python(*arguments: object, **options: object) -> Measurement:
    """Run Python with `arguments`, and measure it and its descendants. `options` go to `Popen`."""
    with tempfile.TemporaryFile("w+") as output:
        initial_counters = _read_counters()
        start = time.perf_counter()
        peak = driver_peak = poll_count = 0
        driver_cpu_seconds = 0.0
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdout=output, stderr=output, **options
        )
        while True:
            try:
                exit_status = process.wait(timeout=0.5)
                break
            except subprocess.TimeoutExpired:
                with suppress(psutil.Error, OSError, TypeError):
                    parent = psutil.Process(process.pid)
                    processes = [parent, *parent.children(recursive=True)]
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    driver_peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1_024
                    # The supervisor's first child is the scheduler.
                    scheduler = [child for child in processes[1:] if child.ppid() != process.pid][:1]
                    driver_cpu_seconds = max(
                        driver_cpu_seconds,
                        sum(sum(member.cpu_times()[:2]) for member in (parent, *scheduler)),
                    )
                    poll_count += 1
                    if poll_count < 40 or poll_count % 4 == 0:  # Reading the PSS slows the processes.
                        peak = max(peak, sum(member.memory_full_info().pss for member in processes))
        seconds = time.perf_counter() - start
        output.seek(0)
        text = output.read()
    if exit_status:
        raise SystemExit(f"{arguments} failed:\n{text}")
    return Measurement(
        seconds,
        peak / 1e9,
        driver_peak / 1e9,
        driver_cpu_seconds,
        text,
        *map(operator.sub, _read_counters(), initial_counters, strict=False),
    )


def _read_counters() -> tuple[float, int, int, int]:
    """Return CPU seconds and bytes read, written and sent. Linux includes descendants that have exited."""
    times, files = os.times(), psutil.Process().io_counters()
    bytes_sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    return times.children_user + times.children_system, files.read_chars, files.write_chars, bytes_sent


def print_measurement(label: str, run: Measurement, images: int = 0) -> Measurement:
    memory = f"{run.gigabytes:6.2f} GB" if run.gigabytes else ""
    per_image = f"{1000 * run.seconds / images:8.2f} ms an image" if images else ""
    print(f"{label:50}{run.seconds:8.2f} s {memory}{per_image}", flush=True)
    return run


def time_interleaved(*runs: Callable[[], Measurement], repeat_count: int = 3) -> list[float]:
    """Return the median seconds of each of `runs`. They are interleaved, so that load affects all equally."""
    seconds = [[run().seconds for run in runs] for _ in range(repeat_count)]
    return [statistics.median(timings) for timings in zip(*seconds, strict=True)]


def measure_cli(*arguments: object, **options: object) -> Measurement:
    return measure_python("-m", "commonsight", *arguments, **options)


def measure_kilobytes(directory: Path) -> float:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1e3
