"""Printing each command's result: a few lines of text, or with `--json` one JSON value.

Every JSON key is written out in this module or is a column name, so renaming a field cannot change the
output. tests/cli/test_json_output.py pins the keys and their types.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import click
lazy import pandas as pd

from commonsight.base.formatting import format_count, format_skipped_files
from commonsight.base.paths import quote_argument
from commonsight.base.terminal import escape_controls
lazy from commonsight.base.csv_writer import encode_csv
lazy from commonsight.catalog.snapshot import is_likely
lazy from commonsight.datasets.exports import ExportSummary
lazy from commonsight.evaluation.scoring import Evaluation
lazy from commonsight.result import Result
lazy from commonsight.storage.manifest import Changes

# The maximum number of rows of a long list that are printed as text. JSON has them all.
MAX_PRINTED_ROWS = 10

METRIC_TITLES = {
    "accuracy": "Accuracy",
    "corloc": "CorLoc",
    "ap50": "AP50, all objects",
    "ap50_by_category": "AP50, by category",
    "all_right": "All boxes right",
    "all_right_top": "The same, in the top tenths",
    "patch_accuracy": "Patch accuracy, surest 20%",
    "eer": "Equal error rate",
    "roc_area": "Area under ROC",
    "ap": "Average precision",
    "engine_ap": "The engine's average precision",
}


def print_discovery(result: Result, as_json: bool) -> None:
    """Print the image counts, the largest categories, the result files and the suggested next commands."""
    results_file = f"{result.store}/results.csv"
    categories = result.categories
    if as_json:
        locations = {"store": result.store, "results": results_file, "report": result.report}
        details = {"changes": _serialize_changes(result.changes), "categories": _serialize_rows(categories)}
        return _print_json(locations | result.counts | details)

    _print_line(result.summary, bold=True)
    _print_line(f"This run: {result.changes.format_summary()}.")
    if result.changes.passed_over:
        _print_line(f"Passed over: {format_skipped_files(result.changes.passed_over)}.")
    _print_categories(categories, MAX_PRINTED_ROWS)
    _print_line()

    store_argument = quote_argument(result.store)
    rows = [("Report", result.report), ("Table", results_file)]
    if (categories["name"] == "").any():
        rows.append(("Name", f"commonsight name {store_argument} --auto"))
    if len(categories):
        rows.append(("Correct", f"commonsight review {store_argument}"))
        rows.append(("Next", f"commonsight export {store_argument} --format yolo --out dataset"))
    _print_table(rows, "<<")


def print_correction(result: Result, previous_edit_count: int, as_json: bool) -> None:
    """Print the edits after the first `previous_edit_count`, and the other images that changed category."""
    summaries = result.corrections["summary"][previous_edit_count:].tolist()
    has_moved = result.snapshot.images["recategorised"].eq(result.snapshot.run).fillna(False)
    moved = result.images.loc[has_moved, ["path", "category", "name"]].head(result.changes.recategorised)
    if as_json:
        content = {"store": result.store, "recorded": summaries, "moved": _serialize_rows(moved)}
        return _print_json(content | result.counts)

    _print_line(f"{summaries[0]}." if summaries else "Nothing differs from the store.", bold=True)
    _print_line(f"{format_count(len(moved), 'other image')} moved. {result.summary}")
    numbered_names = "category " + moved["category"].astype("str")
    destinations = moved["name"].replace("", None).fillna(numbered_names).fillna("off topic")
    rows = list(zip(moved["path"], "to " + destinations, strict=True))
    _print_table(rows[:MAX_PRINTED_ROWS], "<<")


def print_history(edits: pd.DataFrame, as_json: bool) -> None:
    """Print the time and summary of each of `edits`, oldest first."""
    if as_json:
        return _print_json(_serialize_rows(edits))
    rows = [
        (edit.time, f"{edit.summary} (undone)" if edit.undone else edit.summary)
        for edit in edits.itertuples()
    ]
    _print_table(rows, "<<")


def print_audit(issues: pd.DataFrame, store: str, as_json: bool) -> None:
    """Print the number of `issues` of each kind, the most severe ones, and the result files in `store`."""
    if as_json:
        return _print_json(_serialize_rows(issues))
    if issues.empty:
        _print_line("0 issues.", bold=True)
    else:
        issue_counts_text = _format_value_counts(issues["issue"])
        _print_line(f"{format_count(len(issues), 'issue')}: {issue_counts_text}.", bold=True)
        _print_line()
        _print_table(issues.head(MAX_PRINTED_ROWS)[["issue", "path", "detail"]].to_numpy(), "<<<")
    _print_line()
    store_root = store.rstrip("/")
    _print_table([("Report", f"{store_root}/report/index.html"), ("Table", f"{store_root}/issues.csv")], "<<")


def print_refinement(result: Result, as_json: bool) -> None:
    """Print the number of likely objects, and which images later runs will refine."""
    objects = result.objects
    refined_categories = result.snapshot.manifest.refined_categories
    likely_count = int(is_likely(objects).sum())
    if as_json:
        content = {"store": result.store, "objects": likely_count, "refining": refined_categories}
        return _print_json(content | result.counts)

    image_count = objects["path"].nunique()
    objects_text = format_count(likely_count, "likely object")
    _print_line(f"{objects_text} in {format_count(image_count, 'image')}.", bold=True)
    action = "do not refine" if refined_categories is None else "refine"
    scope = f" in category {', '.join(map(str, refined_categories))}" if refined_categories else ""
    _print_line(f"Later runs {action} the images that they add{scope}.")


def print_forgotten(result: Result, as_json: bool) -> None:
    """Print how many images `forget` removed, and the counts of those that remain."""
    if as_json:
        return _print_json({"store": result.store, "forgotten": result.changes.removed} | result.counts)
    _print_line(f"Forgot {format_count(result.changes.removed, 'image')}.", bold=True)
    _print_line(result.summary)


def print_classification(table: pd.DataFrame, output_file: str | None, as_json: bool) -> None:
    """Print `table` as CSV, or a summary of it if it was written to `output_file`."""
    if as_json:
        _print_json(_serialize_rows(table))
    elif output_file is None:
        text_columns = table.select_dtypes(["str", "object"])
        escaped = {
            str(column): table[column].map(escape_controls, na_action="ignore") for column in text_columns
        }
        click.echo(encode_csv(table.assign(**escaped).astype(table.dtypes)), nl=False)
    elif "status" in table:
        status_counts = _format_value_counts(table["status"])
        _print_line(f"Wrote {format_count(len(table), 'image')} to {output_file}: {status_counts}.")
    else:
        _print_line(f"Wrote {format_count(len(table), 'object')} to {output_file}.")


def print_ranking(ranking: pd.DataFrame, store: str, as_json: bool) -> None:
    """Print the first rows of `ranking`, after a note on any images without a search engine rank."""
    unranked_count = int(ranking["engine_rank"].isna().sum())
    if unranked_count == len(ranking):
        _print_note("the file names give no order, so the images alone decided; number them, or give a list")
    elif unranked_count:
        unranked_text = format_count(unranked_count, "image")
        _print_note(f"the engine's order is unknown for {unranked_text} with no number in the name")
    if as_json:
        return _print_json(_serialize_rows(ranking))
    ranking_file = f"{store.rstrip('/')}/ranking.csv"
    _print_line(f"Ranked {format_count(len(ranking), 'image')} in {ranking_file}.", bold=True)
    top_rows = ranking.head(MAX_PRINTED_ROWS)[["rank", "engine_rank", "path"]].astype(object).fillna("")
    _print_table([("rank", "engine", "path"), *top_rows.to_numpy()], ">><")


def print_evaluation(metrics: Evaluation, as_json: bool) -> None:
    """Print each of `metrics` that the truth file allowed to be computed."""
    if metrics["missing"]:
        missing_text = format_count(metrics["missing"], "image")
        _print_note(f"left out {missing_text} of the truth file that the store lacks")
    if as_json:
        return _print_json(metrics)
    _print_line(f"{format_count(metrics['images'], 'image')}, in percent:", bold=True)
    rows = [(title, metrics.get(key)) for key, title in METRIC_TITLES.items()]
    for recall, precision in metrics.get("precision_at", {}).items():
        rows.append((f"Precision at {recall}% recall", precision))
    _print_table([(title, f"{value:.1f}") for title, value in rows if value is not None], "<>")


def print_export(export: ExportSummary, as_json: bool) -> None:
    """Print what `export` contains, after notes on the images that were skipped."""
    for path, reason in list(export.skipped.items())[:MAX_PRINTED_ROWS]:
        _print_note(f"left out {path}: {reason}")
    for note in export.notes[:MAX_PRINTED_ROWS]:
        _print_note(note)
    if as_json:
        return _print_json(_serialize_export(export))
    skipped_text = f"; left out {len(export.skipped):,}" if export.skipped else ""
    _print_line(
        f"Wrote {format_count(export.images, 'image')} with {format_count(export.objects, 'box')} in "
        f"{format_count(len(export.classes), 'class')} to {export.out}{skipped_text}."
    )


def print_matches(matches: pd.DataFrame, as_json: bool) -> None:
    """Print the images that `similar` or `search` found."""
    if as_json:
        return _print_json(_serialize_rows(matches))
    similarities = matches["similarity"].map("{:.3f}".format)
    categories = matches["category"].astype(object).fillna("")
    rows = zip(similarities, categories, matches["path"], strict=True)
    _print_table([("similarity", "category", "path"), *rows], ">><")


def print_naming(result: Result, name: str | None, as_json: bool) -> None:
    """Print the categories that now have `name`, or all categories if `name` is None."""
    categories = result.categories
    if as_json:
        return _print_json(_serialize_rows(categories))
    if name is None:
        return _print_categories(categories, len(categories))
    name = name.strip()
    numbers = [str(number) for number in categories["category"][categories["name"] == name]]
    if not name:
        _print_line("Removed the name.")
    elif len(numbers) == 1:
        _print_line(f"Category {numbers[0]} is now {name}.")
    else:
        _print_line(f"Categories {', '.join(numbers)} are now {name}, and export as one class.")


def _serialize_changes(changes: Changes) -> dict[str, Any]:
    return {
        "added": changes.added,
        "changed": changes.changed,
        "removed": changes.removed,
        "described": changes.described,
        "retry": changes.retry,
        "rebuilt": changes.rebuilt,
        "learned": changes.learned,
        "new_categories": changes.new_categories,
        "moved": changes.moved,
        "recategorised": changes.recategorised,
        "passed_over": changes.passed_over,
    }


def _serialize_export(export: ExportSummary) -> dict[str, Any]:
    return {
        "out": export.out,
        "images": export.images,
        "objects": export.objects,
        "classes": export.classes,
        "skipped": export.skipped,
        "notes": export.notes,
    }


def _serialize_rows(table: pd.DataFrame) -> Any:
    """Return a list with one JSON object for each row of `table`. A missing value becomes null."""
    return json.loads(table.to_json(orient="records"))


def _format_value_counts(column: pd.Series[str]) -> str:
    """Return the frequencies in `column`, as in "12 ok, 1 unreadable"."""
    return ", ".join(f"{frequency:,} {value}" for value, frequency in column.value_counts().items())


def _print_categories(categories: pd.DataFrame, max_rows: int) -> None:
    largest = categories.nlargest(max_rows, "images")
    largest["name"] += largest["suggested"].map({True: " (suggested)", False: ""}).astype("str")
    if len(largest):
        columns = ["category", "images", "name"]
        _print_line()
        _print_table([columns, *largest[columns].to_numpy()], ">><")
    if len(categories) > max_rows:
        _print_line(f"  and {len(categories) - max_rows:,} more")


def _print_table(rows: Iterable[Sequence[object]], alignments: str) -> None:
    """Print `rows` in aligned columns. `alignments` has "<" (left) or ">" (right) for each column."""
    text_rows = [[escape_controls(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    for row in text_rows:
        cells = zip(row, alignments, widths, strict=True)
        line = "  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in cells)
        _print_line(f"  {line}".rstrip())


def _print_line(line: str = "", **style: Any) -> None:
    click.secho(escape_controls(line), **style)


def _print_note(line: str) -> None:
    _print_line(f"commonsight: note: {line}", err=True)


def _print_json(value: object) -> None:
    click.echo(json.dumps(value))
