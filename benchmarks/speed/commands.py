"""Time each command, and the Python function of the same name."""

import shutil
from pathlib import Path

from benchmarks.speed.bench import Benchmark
from benchmarks.speed.measuring import measure_cli, measure_python, print_measurement
from commonsight.datasets.formats import EXPORT_FORMATS


def time_cli_and_api(
    label: str,
    command: str,
    *arguments: object,
    output: Path | None = None,
    initial_state: Path | None = None,
    **options: object,
) -> None:
    """Time `command` from the command line and from Python.

    Before each run, `output` is removed, and then copied from `initial_state` if that is given.
    """
    flags = [part for name, value in options.items() for part in (f"--{name}", value)]
    python_arguments = [repr(str(argument)) for argument in arguments]
    python_arguments += [f"{name}={str(value)!r}" for name, value in options.items()]
    seconds = []
    for call in (
        ("-m", "commonsight", command, *arguments, *flags),
        ("-c", f"import commonsight; commonsight.{command}({', '.join(python_arguments)})"),
    ):
        if output:
            shutil.rmtree(output, ignore_errors=True)
        if initial_state:
            shutil.copytree(initial_state, output)
        seconds.append(measure_python(*call).seconds)
    print(f"{label:50}{seconds[0]:8.2f} s, and from Python {seconds[1]:.2f}", flush=True)


def time_small_commands(benchmark: Benchmark) -> None:
    small_directory = benchmark.work_directory / "fifty"
    small_directory.mkdir(exist_ok=True)
    for file in benchmark.files[:50]:
        shutil.copy(file, small_directory)
    store = benchmark.work_directory / "other"
    time_cli_and_api("discover, 50 images", "discover", small_directory, store=store, output=store)
    time_cli_and_api(
        "rerank, search-cat",
        "rerank",
        benchmark.data_directory / "search-cat" / "images",
        store=store,
        output=store,
    )
    labels = benchmark.data_directory / "horses" / "truth.csv"
    time_cli_and_api(
        "audit, horses", "audit", labels.with_name("images"), store=store, labels=labels, output=store
    )
    time_cli_and_api("demo", "demo", store, output=store)
    print_measurement("--help", measure_cli("--help"))
    time_mutating_commands(benchmark, small_directory)
    time_store_commands(benchmark, benchmark.ensure_store(), benchmark.images.parent / "truth.csv")


def time_mutating_commands(benchmark: Benchmark, images: Path) -> None:
    """Time the commands that change a store or need another network, each on a new copy of the store."""
    initial_store, store = benchmark.work_directory / "first", benchmark.work_directory / "other"
    shutil.rmtree(initial_store, ignore_errors=True)
    measure_cli("discover", images, "--store", initial_store)
    labels = benchmark.work_directory / "labels.csv"
    labels.write_text(f"path,label\n{min(images.iterdir())},background\n")
    copy = {"output": store, "initial_state": initial_store}
    time_cli_and_api("correct, one label of 50", "correct", store, labels, **copy)
    time_cli_and_api("forget, one image of 50", "forget", store, min(images.iterdir()), **copy)
    time_cli_and_api("the first search of 50", "search", "a dog", store=store, **copy)
    time_cli_and_api("a later search", "search", "a cat", store=store)
    time_cli_and_api("refine, 50 images", "refine", store, **copy)


def time_store_commands(benchmark: Benchmark, store: Path, truth: Path) -> None:
    new_image = min((benchmark.data_directory / "raccoon" / "images").iterdir())
    out = benchmark.work_directory / "out"
    time_cli_and_api("classify, one image", "classify", new_image, store=store, out=out / "one.csv")
    time_cli_and_api("classify, 200 images", "classify", new_image.parent, store=store, out=out / "many.csv")
    time_cli_and_api("similar, to an image outside", "similar", new_image, store=store)
    time_cli_and_api("name", "name", store, 0, "first")
    time_cli_and_api("evaluate", "evaluate", store, truth=truth)
    for kind in EXPORT_FORMATS:
        time_cli_and_api(f"export as {kind}", "export", store, format=kind, out=out, output=out)
