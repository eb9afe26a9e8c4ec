"""Measure speed, memory and storage against baselines. Run it on an idle Linux machine.

    python -m benchmarks.speed DATA [PART]... [--work WORK]

DATA holds caltech101, raccoon, half-junk and search-cat. With no PART, all run, which takes some hours on
two cores.
"""

import tempfile
from pathlib import Path

import click

from benchmarks.speed import commands, gpu, jobs, peers, scale
from benchmarks.speed.bench import Benchmark
from benchmarks.speed.measuring import measure_cli

PARTS = {
    "peers": peers.compare_with_baseline,
    "workers": peers.compare_worker_counts,
    "small": commands.time_small_commands,
    "inputs": jobs.time_input_kinds,
    "models": jobs.time_models,
    "reruns": jobs.time_reruns,
    "recorded": jobs.time_recorded_runs,
    "scale": scale.time_large_collections,
    "exports": scale.time_large_store_commands,
    "million": scale.time_million_records,
    "gpu": gpu.time_gpu,
}


@click.command(help=__doc__)
@click.argument("data_directory", metavar="DATA", type=click.Path(exists=True, path_type=Path))
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--work",
    "work_directory",
    type=click.Path(path_type=Path),
    help="Keep the inputs and stores here. It needs 15 GB.",
)
@click.option(
    "--largest", "max_image_count", default=100_000, help="The images in the large runs of `scale` and `gpu`."
)
@click.option(
    "--turns", "repeat_count", default=3, help="The runs of which `peers` and `workers` take the median."
)
def main(
    data_directory: Path,
    parts: tuple[str, ...],
    work_directory: Path | None,
    max_image_count: int,
    repeat_count: int,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(
            data_directory.resolve(),
            (work_directory or Path(scratch)).resolve(),
            max_image_count,
            repeat_count,
        )
        benchmark.work_directory.mkdir(parents=True, exist_ok=True)
        # Users compile the kernels and fetch the weights once, so that is not timed.
        if parts != ("gpu",):
            measure_cli("discover", *benchmark.files[:40], "--store", Path(scratch, "warm"))
        for part in parts or PARTS:
            print(f"\n# {part}")
            PARTS[part](benchmark)


if __name__ == "__main__":
    main()
