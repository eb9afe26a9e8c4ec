"""The commands. Each calls the function of the same name in `api`, and prints its result."""

from typing import Any, get_args

import click

from commonsight import api
from commonsight.arguments import Format, Method
from commonsight.cli import options, output
from commonsight.cli.options import PATH
from commonsight.datasets.formats import EXPORT_FORMATS


def format_examples(*lines: str) -> str:
    """Return the epilog of a command's help, with one example command for each of `lines`."""
    return "\b\nExamples:\n" + "\n".join(f"  commonsight {line}" for line in lines)


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=format_examples(
        "demo",
        "discover ./photos --store ./out",
        "name ./out 1 raccoon",
        "export ./out --format yolo --out ./dataset",
    ),
)
@click.version_option(package_name="commonsight", message="%(prog)s %(version)s")
def commands() -> None:
    """Find the categories, the objects and the junk in a collection of unlabelled images."""


@commands.command(
    epilog=format_examples(
        "discover ./photos --store ./out",
        "discover 'crawl/*.tar' urls.csv --store ./out --categories 5",
        "discover s3://crawl/images --store s3://crawl/out --scheduler tcp://scheduler:8786",
    )
)
@options.sources
@options.store
@options.prune
@options.all_settings
@options.as_json
def discover(sources: tuple[str, ...], store: str, as_json: bool, **overrides: Any) -> None:
    """Find categories, boxes and junk, and write a report.

    A SOURCE is a directory, a glob, a tar, zip or Parquet file, a list of paths or URLs, or one image. Run
    again, it adds what is new, with the settings that the store was made with.
    """
    output.print_discovery(api.discover(sources, store, **overrides), as_json)


@commands.command(
    epilog=format_examples(
        "audit ./dataset --store ./out",
        "audit ./images --store ./out --labels train.json --labels val.json",
    )
)
@options.sources
@options.store
@click.option(
    "--labels", multiple=True, type=PATH, metavar="FILE", help="A table or COCO JSON. May be repeated."
)
@options.prune
@options.all_settings
@options.as_json
def audit(sources: tuple[str, ...], store: str, as_json: bool, **overrides: Any) -> None:
    """Find wrong labels, leaks and poor images in a labelled set.

    Without --labels, each class is a directory, with or without train, val and test above it. Writes
    STORE/issues.csv and a page of the report.
    """
    output.print_audit(api.audit(sources, store, **overrides), store, as_json)


@commands.command(epilog=format_examples("classify ./new --store ./out --out new.csv"))
@options.sources
@options.store
@click.option("--out", type=PATH, metavar="FILE.csv", help="Where to write the table.  [default: print it]")
@click.option("--each-object", is_flag=True, help="A row for each object, as in objects.csv.")
@options.run_settings
@options.as_json
def classify(sources: tuple[str, ...], store: str, out: str | None, as_json: bool, **overrides: Any) -> None:
    """Label and box other images with a store's model.

    The table has the columns of results.csv. Nothing in the store changes.
    """
    output.print_classification(api.classify(sources, store, out, **overrides), out, as_json)


@commands.command(epilog=format_examples("rerank ./downloads --store ./out", "rerank urls.txt --store ./out"))
@click.argument("source", type=PATH)
@options.store
@click.option(
    "--method",
    type=click.Choice(get_args(Method), case_sensitive=False),
    default="guided",
    show_default=True,
    help="Let the first results say what is meant, or average the ranks as the paper does.",
)
@click.option("--query", metavar="TEXT", help="The words that were searched for.")
@options.all_settings
@options.as_json
def rerank(source: str, store: str, as_json: bool, **overrides: Any) -> None:
    """Put a search engine's results in a better order.

    The engine's order is the number in each file's name, or the row order of a list. Writes
    STORE/ranking.csv.
    """
    output.print_ranking(api.rerank(source, store, **overrides), store, as_json)


@commands.command(epilog=format_examples("evaluate ./out --truth ./photos/truth.csv"))
@options.store_argument
@click.option(
    "--truth", required=True, type=PATH, help="A table of path and label, COCO JSON, or class directories."
)
@options.as_json
def evaluate(store: str, truth: str, as_json: bool) -> None:
    """Score a store against known labels and boxes.

    Paths are relative to the truth file, which may cover only part of the store. The label
    `background` marks an image of no category. `good`, `ok` and `junk` judge a ranking.
    """
    output.print_evaluation(api.evaluate(store, truth), as_json)


@commands.command(
    epilog=format_examples(
        "export ./out --format yolo --out ./dataset",
        "export ./out --format coco --out ./cats --category cat --min-score 0.6 --images link",
        "export ./out --format voc --out ./voc --exclude 4 --min-score 0.4 --min-score cat=0.7",
        "export ./out --format folders --out ./crops --top 100 --images crop",
    )
)
@options.store_argument
@click.option("--format", required=True, type=click.Choice(list(EXPORT_FORMATS), case_sensitive=False))
@click.option(
    "--out", required=True, type=PATH, help="A new or empty directory or URL, or a .json or .parquet file."
)
@options.categories
@click.option("--only", type=PATH, metavar="FILE", help="Only the images in this list or table of paths.")
@click.option(
    "--exclude", multiple=True, metavar="CATEGORY", help="Leave out this category. May be repeated."
)
@click.option(
    "--min-score",
    "min_score_pairs",
    multiple=True,
    type=options.parse_min_score,
    metavar="[CATEGORY=]SCORE",
    help="Only images that score at least this, in every category or in one. May be repeated.",
)
@click.option("--top", type=int, metavar="N", help="Only the best N images of each class.")
@click.option("--main-only", is_flag=True, help="One box an image, the main object's.")
@click.option(
    "--min-object-score", type=float, help="Minimum score of a box other than the main one.  [default: 0.5]"
)
@click.option(
    "--min-confidence",
    default=0.0,
    help="Minimum probability that an image's boxes are correct and complete.",
)
@click.option("--complete-only", is_flag=True, help="Leave out images that seem to have unboxed objects.")
@click.option("--masks", is_flag=True, help="Add each object's mask.")
@click.option("--duplicates", is_flag=True, help="Include duplicates, on their original's side of the split.")
@click.option(
    "--off-topic",
    type=click.Choice(["groups", "nearest"], case_sensitive=False),
    is_flag=False,
    flag_value="groups",
    help="Include off-topic images: a class for each of their groups, or in their nearest categories.",
)
@click.option(
    "--exclude-flag",
    "exclude_flags",
    multiple=True,
    metavar="FLAG",
    help="Leave out images that are blurry, dark, bright, small or flat, or with all any. May be repeated.",
)
@click.option("--validation", default=0.2, show_default=True, help="The fraction of each class held out.")
@click.option(
    "--images",
    type=click.Choice(["link", "copy", "crop"], case_sensitive=False),
    help="Copy the images, link to local ones, or for folders crop each object.  "
    "[default: copy, or for parquet link]",
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier export at --out.")
@options.create_setting_option("workers")
@options.create_setting_option("scheduler")
@options.web_settings
@options.as_json
def export(
    store: str, format: Format, out: str, min_score_pairs: Any, as_json: bool, **overrides: Any
) -> None:
    """Write a data set to train on.

    By default it holds every `ok` image. Categories of the same name are one class.
    """
    min_scores = dict(min_score_pairs)
    min_score = min_scores.pop("", 0.0)
    summary = api.export(store, format, out, min_score=min_score, min_scores=min_scores, **overrides)
    output.print_export(summary, as_json)


@commands.command(epilog=format_examples("similar ./photos/cat.jpg --store ./out --top 20"))
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True, type=PATH)
@options.store
@options.top
@options.create_setting_option("weights")
@options.as_json
def similar(images: tuple[str, ...], store: str, top: int, weights: str | None, as_json: bool) -> None:
    """List the stored images most like one, or like several.

    An IMAGE is any image file or URL, or a path as results.csv gives it.
    """
    output.print_matches(api.similar(images, store, top=top, weights=weights), as_json)


@commands.command(epilog=format_examples("search 'a dog on a beach' --store ./out --top 20"))
@click.argument("text")
@options.store
@options.top
@options.run_settings
@options.as_json
def search(text: str, store: str, as_json: bool, **overrides: Any) -> None:
    """List the stored images that best fit some words.

    The first search runs a second network on every image, and later runs keep that index up to date.
    """
    output.print_matches(api.search(text, store, **overrides), as_json)


@commands.command(
    epilog=format_examples("name ./out 1 raccoon", "name ./out raccoon 'trash panda'", "name ./out --auto")
)
@options.store_argument
@click.argument("category", required=False)
@click.argument("name", required=False)
@click.option("--auto", is_flag=True, help="Suggest a name for each category that you have not named.")
@click.option(
    "--vocabulary", type=PATH, metavar="NAMES", help="Suggest only these: a list with commas, or a file."
)
@options.run_settings
@options.as_json
def name(store: str, category: str | None, name: str | None, as_json: bool, **overrides: Any) -> None:
    """Give a category a name that later runs keep.

    CATEGORY is its number or its current name. Categories of the same name export as one class. An
    empty NAME removes the name.
    """
    output.print_naming(api.name(store, category, name, **overrides), name, as_json)


@commands.command(
    epilog=format_examples("correct ./out fixes.csv", "correct ./out --merge 3 5", "correct ./out --undo")
)
@options.store_argument
@click.argument("labels", metavar="[FILE]", required=False, type=PATH)
@click.option("--merge", nargs=2, metavar="CATEGORY OTHER", help="Merge the other category into the first.")
@click.option("--split", metavar="CATEGORY", help="Make a category of each of its subcategories.")
@click.option("--drop", metavar="CATEGORY", help="Make its images off topic.")
@click.option("--undo", is_flag=True, help="Undo the last correction.")
@click.option("--history", is_flag=True, help="List the corrections, and change nothing.")
@options.run_settings
@options.as_json
def correct(store: str, history: bool, as_json: bool, **overrides: Any) -> None:
    """Record a correction, and update the model with it.

    FILE is a table of path, label and perhaps boxes, COCO JSON, or an edited copy of results.csv. The
    label `background` drops an image.
    """
    previous_edits = api.open(store).corrections
    if history:
        return output.print_history(previous_edits, as_json)
    output.print_correction(api.correct(store, **overrides), len(previous_edits), as_json)


@commands.command(epilog=format_examples("refine ./out", "refine ./out --category dog --device cuda"))
@options.store_argument
@options.categories
@click.option("--stop", is_flag=True, help="Stop refining new images. Refined boxes are kept.")
@options.run_settings
@options.as_json
def refine(store: str, as_json: bool, **overrides: Any) -> None:
    """Separate instances and draw their masks.

    It uses SAM 2.1, a network that was trained with labels, and rewrites every box that you have not
    drawn. Later runs refine the images that they add.
    """
    output.print_refinement(api.refine(store, **overrides), as_json)


@commands.command(epilog=format_examples("review ./out", "review ./out --port 8000 --no-browser"))
@options.store_argument
@click.option("--port", type=click.IntRange(0, 65_535), default=0, help="[default: any that is free]")
@click.option("--browser/--no-browser", default=True, help="Whether to open the link.")
@options.run_settings
def review(store: str, **overrides: Any) -> None:
    """Open the report with editing.

    It serves on this machine only, until interrupted. Each edit is saved in the store at once.
    """
    api.review(store, **overrides)


@commands.command(
    epilog=format_examples("forget ./out ./photos/private", "forget ./out old.tar ./photos/1.jpg")
)
@options.store_argument
@options.sources
@options.create_setting_option("workers")
@options.create_setting_option("scheduler")
@options.as_json
def forget(store: str, sources: tuple[str, ...], as_json: bool, **overrides: Any) -> None:
    """Remove images from a store, with all that it holds of them.

    A SOURCE is a source of the store, a directory within one, or one image. It need not exist any more.
    No source is changed, and the other images keep their results and corrections.
    """
    output.print_forgotten(api.forget(store, sources, **overrides), as_json)


@commands.command(epilog=format_examples("demo", "demo ./try-it"))
@click.argument("directory", metavar="[DIRECTORY]", default="commonsight-demo", type=PATH)
@options.all_settings
@options.as_json
def demo(directory: str, as_json: bool, **overrides: Any) -> None:
    """Draw a small collection and discover it.

    The images and the store go in DIRECTORY, which is commonsight-demo unless given.
    """
    output.print_discovery(api.demo(directory, **overrides), as_json)


@commands.command(epilog=format_examples("schedule ./crawl --store ./out --cron '0 3 * * *'"))
@options.sources
@options.store
@click.option("--cron", required=True, help="When to run, as in a crontab.")
@options.all_settings
def schedule(sources: tuple[str, ...], store: str, cron: str, **overrides: Any) -> None:
    """Run discover on a schedule, through Prefect.

    It keeps running until interrupted. Runs never overlap.
    """
    api.schedule(sources, store, cron, **overrides)


@commands.command(epilog=format_examples("ui", "ui --port 4300"))
@click.option("--port", type=click.IntRange(1, 65_535), default=4200, show_default=True)
def ui(port: int) -> None:
    """Start a local Prefect server, on which later runs show."""
    api.ui(port)
