"""Time `discover` on each kind of input, with each model, and on an existing store."""

import logging
import os
import tarfile
from pathlib import Path
from unittest.mock import patch

from PIL import Image
lazy import s3fs
lazy from moto.server import ThreadedMotoServer

from benchmarks.speed.bench import Benchmark
from benchmarks.speed.composing import IMAGES_PER_DIRECTORY
from benchmarks.speed.measuring import measure_cli, print_measurement
from commonsight.orchestration.server import start_server
from commonsight.settings import OPTIONS


def time_input_kinds(benchmark: Benchmark) -> None:
    for name, size, count in (("thumbnails", (96, 72), 500), ("12-megapixel photos", (4000, 3000), 100)):
        directory = benchmark.work_directory / name
        directory.mkdir(exist_ok=True)
        for file in benchmark.files[len(list(directory.iterdir())) : count]:
            image = Image.open(file).convert("RGB").resize(size, Image.Resampling.BILINEAR)
            noise = Image.effect_noise(size, 40).convert("RGB")  # gives the file a photo's size
            Image.blend(image, noise, 0.1).save(directory / file.name, quality=90)
        benchmark.discover(name, "other", count, directory)
    [directory] = benchmark.ensure_composed_images(IMAGES_PER_DIRECTORY)
    benchmark.discover("a folder", "other", IMAGES_PER_DIRECTORY, directory)
    with tarfile.open(benchmark.work_directory / "images.tar", "w") as tar:
        tar.add(directory, "images")
    benchmark.discover("a tar", "other", IMAGES_PER_DIRECTORY, benchmark.work_directory / "images.tar")
    _time_s3(benchmark, directory)


def _time_s3(benchmark: Benchmark, directory: Path) -> None:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = "http://{}:{}".format(*server.get_host_and_port())
    s3 = s3fs.S3FileSystem(key="none", secret="none", endpoint_url=address)
    s3.mkdir("crawl")
    s3.put(str(directory), "crawl/images", recursive=True)
    aws_variables = {
        "AWS_ENDPOINT_URL": address,
        "AWS_ACCESS_KEY_ID": "none",
        "AWS_SECRET_ACCESS_KEY": "none",
    }
    run = measure_cli(
        "discover", "s3://crawl/images", "--store", "s3://crawl/store", env=os.environ | aws_variables
    )
    print_measurement("source and store on S3 (moto, on the same cores)", run, IMAGES_PER_DIRECTORY)
    server.stop()


def time_models(benchmark: Benchmark) -> None:
    files = benchmark.files[:150]
    benchmark.discover("--quality high", "other", len(files), *files, "--quality", "high")
    for features in OPTIONS["features"].choices:
        for model in OPTIONS["model"].choices:
            options = "--features", features, "--model", model
            measure_cli(
                "discover",
                *files[:20],
                "--store",
                benchmark.work_directory / "warm" / f"{features}-{model}",
                *options,
            )
            benchmark.discover(f"{features}, {model}", "other", len(files), *files, *options)


def time_reruns(benchmark: Benchmark) -> None:
    *old_directories, new_directory = benchmark.ensure_composed_images(5_500)
    first = benchmark.discover("the first 5,000", "other", 5_000, *old_directories)
    rerun_arguments = (
        "discover",
        *old_directories,
        new_directory,
        "--store",
        benchmark.work_directory / "other",
    )
    second = print_measurement("500 more", measure_cli(*rerun_arguments), IMAGES_PER_DIRECTORY)
    print(f"  {second.seconds / first.seconds:.1%} of the first run")
    print_measurement("nothing new", measure_cli(*rerun_arguments))


def time_recorded_runs(benchmark: Benchmark) -> None:
    with (
        patch.dict(os.environ, PREFECT_HOME=str(benchmark.work_directory / "prefect")),
        start_server(0) as server,
    ):
        server.wait_until_ready()
        arguments = *benchmark.files[:50], "--store", benchmark.work_directory / "other"
        benchmark.discover("recorded on Prefect: 50 images", "other", 50, *benchmark.files[:50])
        print_measurement("recorded on Prefect: nothing new", measure_cli("discover", *arguments))
