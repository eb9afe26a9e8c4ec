"""Compare `--device cuda` with transformers on the same GPU."""

import os
import shutil

from benchmarks.speed.bench import Benchmark
from benchmarks.speed.composing import IMAGES_PER_DIRECTORY
from benchmarks.speed.measuring import measure_python, print_measurement

IMAGE_COUNT = 10_000
CUDA_OPTIONS = "--device", "cuda"


def time_gpu(benchmark: Benchmark) -> None:
    if not shutil.which("nvidia-smi"):
        print("Skipped: nvidia-smi is not on the PATH.")
        return
    directories = benchmark.ensure_composed_images(IMAGE_COUNT)
    benchmark.discover("GPU: the first run", "other", IMAGES_PER_DIRECTORY, directories[0], *CUDA_OPTIONS)
    script = "-m", "benchmarks.usual_script", *CUDA_OPTIONS, "--bfloat16", "--describe-only"
    measure_python(*script, directories[0], benchmark.work_directory / "usual.csv")
    for loaders in (0, os.cpu_count()):
        run = measure_python(
            *script, "--loaders", loaders, *directories, benchmark.work_directory / "usual.csv"
        )
        print_measurement(f"GPU: transformers features, with {loaders} loaders", run, IMAGE_COUNT)
    for count in (IMAGE_COUNT, benchmark.max_image_count):
        benchmark.discover(
            f"GPU: discover, {count:,} images",
            "other",
            count,
            *benchmark.ensure_composed_images(count),
            *CUDA_OPTIONS,
        )
