"""The commands as functions. Heavy imports are lazy, so that start-up is quick."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Unpack

lazy import pandas as pd
lazy from distributed import Client

from commonsight.arguments import (
    ClusterOptions,
    ExportOptions,
    Format,
    Images,
    Location,
    Method,
    Options,
    RunOptions,
    Sources,
    normalize_images,
    normalize_location,
    normalize_sources,
)
from commonsight.base.terminal import escape_controls
from commonsight.errors import UsageError
from commonsight.settings import parse_runtime_settings
lazy from commonsight.base.csv_writer import encode_csv
lazy from commonsight.catalog.edited_files import write_output_file
lazy from commonsight.datasets.exports import ExportSummary
lazy from commonsight.datasets.labels import read_labels
lazy from commonsight.datasets.output.protection import check_outside_stores
lazy from commonsight.evaluation.scoring import Evaluation
lazy from commonsight.flows.audit import audit_flow
lazy from commonsight.flows.discover import discover_flow
lazy from commonsight.flows.schedule import schedule_discover
lazy from commonsight.orchestration.server import run_server as serve_ui
lazy from commonsight.queries.ranking import write_ranking
lazy from commonsight.queries.search import compute_text_scores
lazy from commonsight.result import Result
lazy from commonsight.reviewing import serve_review
lazy from commonsight.storage.store import Store
lazy from commonsight.synthetic import KINDS, draw_collection
lazy from commonsight.tasks.classify import POSE_COLUMNS


def open(store: Location) -> Result:
    """Return the results of the last finished run in `store`."""
    return Result(normalize_location(store))


def discover(
    sources: Sources,
    store: Location,
    *,
    prune: bool = False,
    client: Client | None = None,
    **settings: Unpack[Options],
) -> Result:
    """Find the categories, objects and junk in `sources`, and write them to `store`.

    A source is a directory, a glob, an archive, a list of paths or URLs, or one image. A later call processes
    only what is new. With `client`, the work runs on that Dask cluster. If most of the stored images are
    missing, the run stops unless `prune` is set.
    """
    changes = discover_flow(normalize_sources(sources), normalize_location(store), settings, client, prune)
    return Result(normalize_location(store), changes)


def audit(
    sources: Sources,
    store: Location,
    labels: Sources | None = None,
    *,
    prune: bool = False,
    client: Client | None = None,
    **settings: Unpack[Options],
) -> pd.DataFrame:
    """Run `discover` on a labelled set, then write and return the store's issues.csv, worst first.

    Classes and splits come from the images' directories, unless `labels` names tables or COCO JSON files.
    """
    locations = normalize_sources(sources)
    label_files = normalize_sources(labels) if labels else []
    for label_file in label_files:
        read_labels(label_file)  # A fault in one is reported before the long work.
    discover(locations, store, prune=prune, client=client, **settings)
    return audit_flow(locations, normalize_location(store), label_files, settings, client)


def forget(
    store: Location, sources: Sources, *, client: Client | None = None, **settings: Unpack[ClusterOptions]
) -> Result:
    """Remove `sources` (sources, directories within them or images) from `store`, with all their data.

    They need not exist any more. No source is changed, and the other images keep their results.
    """
    return open(store).forget(sources, client=client, **settings)


def classify(
    sources: Images,
    store: Location,
    out: Location | None = None,
    *,
    each_object: bool = False,
    client: Client | None = None,
    **settings: Unpack[RunOptions],
) -> pd.DataFrame:
    """Return the categories and boxes that the model in `store` gives `sources`. The store is unchanged.

    Sources may also be Pillow images, arrays or bytes, whose `path` is like `<image 0>`.
    The table has the columns of results.csv, or with `each_object` those of objects.csv. With `out`
    it is also written there as CSV, and a file of that name that `classify` did not write, or that was
    edited since, is first copied to `NAME-edited-….csv`. With TSI and RTSI, the table in Python also has
    the pose's `centre_x`, `centre_y` and `radius`.
    """
    images = normalize_images(sources)
    paths = [source for source in images if isinstance(source, str)]
    target = None
    if out is not None:
        target = _resolve_output_file(normalize_location(out), [*paths, normalize_location(store)])
    table = open(store).classify(images, each_object=each_object, client=client, **settings)
    if target:
        content = encode_csv(table.drop(columns=POSE_COLUMNS, errors="ignore"))
        write_output_file(Store(str(target.parent), "--out"), target.name, content)
    return table


def _resolve_output_file(out: str, inputs: list[str]) -> Path:
    """Return `out` as an absolute path. Raise UsageError, before any work, if it cannot be written."""
    target = Path(out).resolve()
    if "://" in out or target.is_dir() or target.suffix.lower() != ".csv":
        raise UsageError(f"--out must be a local file whose name ends in .csv, not {out}")
    if target in [Path(source).resolve() for source in inputs]:
        raise UsageError(f"--out {out} is one of the sources; name another file")
    check_outside_stores(Path(out))
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def rerank(
    source: Location,
    store: Location,
    *,
    method: Method = "guided",
    query: str | None = None,
    client: Client | None = None,
    **settings: Unpack[Options],
) -> pd.DataFrame:
    """Run `discover` on a search engine's results, then write and return the store's ranking.csv.

    The engine's order is the number in each file name, or the row order of a list. If there is none,
    `engine_rank` is empty and only the images count. The `method` "average" is the paper's. `query` is the
    text that was searched for.
    """
    if method not in ("guided", "average"):
        raise UsageError(f"--method must be guided or average, not {method!r}")
    settings["index"] = settings.get("index") or bool(query)
    location = normalize_location(source)
    snapshot = discover(location, store, client=client, **settings).snapshot
    query_scores = None
    if query:
        weights = settings.get("text_weights")
        weights_location = normalize_location(weights) if weights else None
        query_scores = compute_text_scores(snapshot, query, weights_location)
    web_access = parse_runtime_settings(settings).web
    return write_ranking(snapshot, location, method, web_access, query_scores)


def evaluate(store: Location, truth: Location) -> Evaluation:
    """Score `store` against `truth` (a table, COCO JSON or class directories) by each applicable metric."""
    return open(store).evaluate(truth)


def export(
    store: Location,
    format: Format,
    out: Location,
    *,
    client: Client | None = None,
    **options: Unpack[ExportOptions],
) -> ExportSummary:
    """Write a data set in `format` from `store` to `out`. By default it has every `ok` image."""
    return open(store).export(format, out, client=client, **options)


def similar(
    image: Images, store: Location, *, top: int = 10, weights: Location | None = None
) -> pd.DataFrame:
    """Return the `top` stored images most like `image`: one or several, in the store or outside it."""
    return open(store).similar(image, top=top, weights=weights)


def search(
    text: str, store: Location, *, top: int = 10, client: Client | None = None, **settings: Unpack[RunOptions]
) -> pd.DataFrame:
    """Return the `top` stored images that best match `text`. The first search builds the store's index."""
    return open(store).search(text, top=top, client=client, **settings)


def name(
    store: Location,
    category: int | str | None = None,
    name: str | None = None,
    *,
    auto: bool = False,
    vocabulary: Location | Iterable[str] | None = None,
    client: Client | None = None,
    **settings: Unpack[RunOptions],
) -> Result:
    """Give `category`, a number or a current name, the lasting `name`. An empty name removes it.

    With `auto`, suggest a name for each unnamed category, from `vocabulary` or the shipped words.
    """
    if (auto or vocabulary is not None) and category is None:
        return open(store).suggest_names(vocabulary, client=client, **settings)
    if auto or category is None or name is None:
        raise UsageError("give a category and its name, or else --auto")
    return open(store).name(category, name)


def correct(
    store: Location,
    labels: Location | pd.DataFrame | None = None,
    *,
    merge: Sequence[int | str] | None = None,
    split: int | str | None = None,
    drop: int | str | None = None,
    undo: bool | str = False,
    client: Client | None = None,
    **settings: Unpack[RunOptions],
) -> Result:
    """Record one correction in `store` and learn from it, so that similar images follow.

    `labels` is a table of `path`, `label` and optional boxes, COCO JSON, or an edited copy of results.csv.
    The label `background` drops an image. `merge`, `split` and `drop` take categories. `undo` reverts the
    last correction, or the one with that id.
    """
    return open(store).correct(
        labels, merge=merge, split=split, drop=drop, undo=undo, client=client, **settings
    )


def refine(
    store: Location,
    categories: int | str | Iterable[int | str] | None = None,
    *,
    stop: bool = False,
    client: Client | None = None,
    **settings: Unpack[RunOptions],
) -> Result:
    """Separate instances and draw their masks with SAM 2.1, a network that was trained with labels.

    This rewrites the boxes of `categories`, or of every image, except boxes that you drew. Later runs refine
    the images that they add, until a call with `stop`.
    """
    return open(store).refine(categories, stop=stop, client=client, **settings)


def review(
    store: Location,
    *,
    port: int = 0,
    browser: bool = True,
    client: Client | None = None,
    **settings: Unpack[RunOptions],
) -> None:
    """Serve the report on loopback, with editing, until interrupted. A `port` of 0 picks a free one."""

    def print_link(link: str) -> None:
        _print_line(f"Review at {link} (Ctrl-C stops it)")

    serve_review(normalize_location(store), port, browser, dict(settings), client, print_link)


def demo(
    folder: Location = "commonsight-demo", *, client: Client | None = None, **settings: Unpack[Options]
) -> Result:
    """Draw a small collection in `folder/images`, and run `discover` on it with the store `folder/store`."""
    root = Path(normalize_location(folder))
    marker = root / ".commonsight-demo"
    if "://" in normalize_location(folder) or (root.exists() and any(root.iterdir()) and not marker.exists()):
        raise UsageError(f"the demo needs a new or empty local directory, and {folder} is not one")
    root.mkdir(parents=True, exist_ok=True)
    marker.touch()
    if not (root / "truth.csv").exists():
        draw_collection(root, per_category=20, kinds=KINDS[:4], junk=6)
    return discover(root / "images", root / "store", client=client, **settings)


def schedule(sources: Sources, store: Location, cron: str, **settings: Unpack[Options]) -> None:
    """Run `discover` on the `cron` schedule through Prefect, until interrupted. Runs never overlap."""
    schedule_discover(normalize_sources(sources), normalize_location(store), cron, settings, _print_line)


def ui(port: int = 4200) -> None:
    """Serve Prefect's UI on loopback, until interrupted. Runs that start meanwhile are recorded there."""

    def print_url(url: str) -> None:
        _print_line(f"Prefect's UI is at {url}. Runs now show there. Ctrl-C stops it.")

    serve_ui(port, print_url)


def _print_line(line: str) -> None:
    print(escape_controls(line), flush=True)
