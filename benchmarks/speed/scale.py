"""Large collections: the whole flow on composed images, and all but extraction on synthetic records."""

import shutil

import commonsight
from benchmarks.speed.bench import Benchmark
from benchmarks.speed.commands import time_store_commands
from benchmarks.speed.composing import RARE_LABEL, read_truth
from benchmarks.speed.measuring import (
    Measurement,
    measure_cli,
    measure_kilobytes,
    measure_python,
    print_measurement,
)
from benchmarks.speed.records import synthesize_records
lazy from benchmarks.speed.browsing import time_report

RECORD_COUNTS = (100_000, 1_000_000)
ADDED_COUNT = 1_000


def time_large_collections(benchmark: Benchmark) -> None:
    store = benchmark.work_directory / "large"
    table = benchmark.work_directory / "truth.csv"
    times = []
    for count in (10_000, benchmark.max_image_count):
        directories = benchmark.ensure_composed_images(count)
        run = benchmark.discover(f"{count:,} composed images", "large", count, *directories)
        times.append(run.seconds / count)
        truth = read_truth(directories)
        truth.to_csv(table, index=False)
        images = commonsight.open(store).images.merge(truth, on="path")
        print(
            f"  {images['category'].nunique()} categories for {truth['label'].nunique()} kinds, "
            f"with an accuracy of {commonsight.evaluate(store, table)['accuracy']:.1f}"
        )
        rare = images["label"] == RARE_LABEL
        in_category = images["category"] == images["category"][rare].mode()[0]
        hit_count = (in_category & rare).sum()
        print(f"  one has {hit_count} of {rare.sum()} rare images, of {in_category.sum()} in all")
        file_kilobytes = sum(map(measure_kilobytes, directories)) / count
        stored_kilobytes = measure_kilobytes(store) / count
        print(f"  for each image: a file of {file_kilobytes:.1f} KB, and {stored_kilobytes:.1f} stored")
        _print_costs(run, count)
    print(f"  the time for each image changes by {times[1] / times[0] - 1:+.1%}")
    print_measurement("nothing new", measure_cli("discover", *directories, "--store", store))
    time_store_commands(benchmark, store, table)
    time_report(store)


def time_million_records(benchmark: Benchmark) -> None:
    """Measure the driver at two collection sizes, to show which costs grow with the image count."""
    runs = []
    for count in RECORD_COUNTS:
        root = benchmark.work_directory / f"records-{count}"
        if not (root / "images.txt").exists() or (root / "store/results.csv").exists():
            shutil.rmtree(root, ignore_errors=True)
            synthesize_records(benchmark.ensure_store(), root, range(count))
        store = "--store", root / "store"
        run = measure_python("-m", "benchmarks.speed.serial", "discover", root / "images.txt", *store)
        runs.append(run)
        _print_costs(print_measurement(f"{count:,} records, after extraction", run, count), count)
        print(f"  the driver: {run.driver_gigabytes:.2f} GB")
        print(f"  the driver and the scheduler: {run.driver_cpu_seconds:.1f} s of processor time")
        print(f"  {_parse_serial_seconds(run):.1f} s had no work for a second worker")
    small, large = runs
    added_count = RECORD_COUNTS[1] - RECORD_COUNTS[0]
    print(f"The driver's memory changes by {large.driver_gigabytes / small.driver_gigabytes - 1:+.0%}.")
    serial_ms = 1000 * (_parse_serial_seconds(large) - _parse_serial_seconds(small)) / added_count
    driver_ms = 1000 * (large.driver_cpu_seconds - small.driver_cpu_seconds) / added_count
    print(
        f"For each further image: {serial_ms:.4f} ms serial, "
        f"and {driver_ms:.4f} ms of the driver and the scheduler"
    )
    for label, listing in (("all listed again", "images.txt"), ("listed alone", "new.txt")):
        synthesize_records(benchmark.ensure_store(), root, range(count, count + ADDED_COUNT))
        count += ADDED_COUNT
        if listing == "new.txt":
            listing = (root / listing).rename(root / "more.txt")
        run = print_measurement(
            f"{ADDED_COUNT:,} more, {label}", measure_cli("discover", root / listing, *store)
        )
        print(f"  the driver: {run.driver_gigabytes:.2f} GB")


def time_large_store_commands(benchmark: Benchmark) -> None:
    """Time the commands on a large store of synthetic records that have image files."""
    root = benchmark.work_directory / "records-with-files"
    if not (root / "store/results.csv").exists():
        listing, store = synthesize_records(
            benchmark.ensure_store(), root, range(benchmark.max_image_count), benchmark.files[0]
        )
        measure_cli("discover", listing, "--store", store)
    images = commonsight.open(root / "store").images
    images[["path"]].assign(label=images["category"]).dropna().to_csv(root / "truth.csv", index=False)
    print_measurement("nothing new", measure_cli("discover", root / "images.txt", "--store", root / "store"))
    time_store_commands(benchmark, root / "store", root / "truth.csv")


def _parse_serial_seconds(run: Measurement) -> float:
    return float(run.output.rpartition("Serial seconds:")[2])


def _print_costs(run: Measurement, images: int) -> None:
    print(f"  for each image: {1000 * run.cpu_seconds / images:.2f} ms of processor time")
    read, written, sent = (
        byte_count / images / 1e3 for byte_count in (run.bytes_read, run.bytes_written, run.bytes_sent)
    )
    print(f"  for each image: {read:.1f} KB read, {written:.1f} written, {sent:.1f} sent through Dask")
