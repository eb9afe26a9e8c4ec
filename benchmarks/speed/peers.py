"""Compare `discover` with the baseline script, and one worker with two."""

import re
from functools import partial
from pathlib import Path

from benchmarks.speed.bench import Benchmark
from benchmarks.speed.measuring import measure_kilobytes, measure_python, print_measurement, time_interleaved

QUALITIES = ("normal", "fast")


def compare_with_baseline(benchmark: Benchmark) -> None:
    """Time the baseline and `discover`. bfloat16 is timed only on a CPU that supports it natively."""
    directory = benchmark.ensure_photographs()
    count = len(benchmark.files)
    script = "-m", "benchmarks.usual_script", directory, benchmark.work_directory / "usual.csv"
    scripts = {"the usual script": script}
    if re.search(r"avx512_bf16|amx_bf16|\bbf16", Path("/proc/cpuinfo").read_text()):
        scripts["the script in bfloat16"] = (*script, "--bfloat16")
    runs = [
        lambda label=label: print_measurement(label, measure_python(*scripts[label]), count)
        for label in scripts
    ]
    runs += [
        partial(benchmark.discover, f"discover, {quality}", quality, count, directory, "--quality", quality)
        for quality in QUALITIES
    ]
    seconds = time_interleaved(*runs, repeat_count=benchmark.repeat_count)
    for quality, discover_seconds in zip(QUALITIES, seconds[len(scripts) :], strict=True):
        gains = (
            f"{baseline_seconds / discover_seconds:.2f} times as fast as {label}"
            for label, baseline_seconds in zip(scripts, seconds, strict=False)
        )
        kilobytes_per_image = measure_kilobytes(benchmark.work_directory / quality) / count
        print(f"{quality}: {', '.join(gains)}; {kilobytes_per_image:.1f} KB stored an image")


def compare_worker_counts(benchmark: Benchmark) -> None:
    for count, repeat_count in ((1_500, benchmark.repeat_count), (5_000, 1)):
        arguments = "other", count, *benchmark.ensure_composed_images(count), "--workers"
        runs = (
            partial(benchmark.discover, f"{count:,} images, --workers {n}", *arguments, n) for n in (1, 2)
        )
        one_worker, two_workers = time_interleaved(*runs, repeat_count=repeat_count)
        speedup = one_worker / two_workers
        print(
            f"  {speedup:.2f} times as fast, so by Amdahl's law the serial fraction is {2 / speedup - 1:.1%}"
        )
