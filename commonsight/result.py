"""A store's results in Python."""

import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any, Unpack, cast

import numpy as np
import pandas as pd
from PIL import Image
lazy from distributed import Client

from commonsight.arguments import (
    ClusterOptions,
    ExportOptions,
    Format,
    Images,
    Location,
    Options,
    RunOptions,
    Sources,
    normalize_images,
    normalize_location,
    normalize_sources,
)
from commonsight.base.arrays import Bools, Floats
from commonsight.base.formatting import format_count
from commonsight.catalog.lookup import read_image_thumbnails, read_images_or_thumbnails, read_vectors
from commonsight.catalog.snapshot import Snapshot, is_likely
from commonsight.catalog.views import add_name_column, build_results_table, rewrite_results_with_names
from commonsight.errors import UsageError
from commonsight.report import PAGE_PATH, render_contact_sheet, write_names_script
from commonsight.settings import WebAccess
from commonsight.sources.files import create_local_item
from commonsight.storage import names
from commonsight.storage.manifest import Changes
from commonsight.storage.records import PatchPredictions
from commonsight.storage.schema import BOX_COLUMNS
lazy from commonsight import edits
lazy from commonsight.datasets.categories import find_categories, resolve_categories
lazy from commonsight.datasets.class_names import MAX_WORDS, read_classes
lazy from commonsight.datasets.exports import ExportSummary
lazy from commonsight.datasets.fiftyone_dataset import to_fiftyone
lazy from commonsight.edits import build_history
lazy from commonsight.edits.reading import read_edit
lazy from commonsight.evaluation.scoring import Evaluation, evaluate_snapshot
lazy from commonsight.flows.correct import apply_edit
lazy from commonsight.flows.discover import classify_flow
lazy from commonsight.flows.export import export_flow
lazy from commonsight.flows.forget import forget_flow
lazy from commonsight.flows.name import name_flow
lazy from commonsight.flows.refine import refine_flow
lazy from commonsight.flows.update import update_flow
lazy from commonsight.queries.inspection import find_correspondences, plot_image
lazy from commonsight.queries.queue import build_review_queue
lazy from commonsight.queries.search import search_by_images, search_by_text
lazy from commonsight.queries.tree import build_tree_table
lazy from commonsight.report.plots import PlotKind
lazy from commonsight.storage import masks


class Result:
    """What `discover` and `open` return. Arrays are read on demand, so open it again after a later run.

    A method's `image` argument is a `path` from the table, or any path to the same local file.
    """

    def __init__(self, store: str, changes: Changes | None = None) -> None:
        self.snapshot = Snapshot.open(store)
        self.store = self.snapshot.store.url
        self.report = f"{self.store}/{PAGE_PATH}"
        self.settings = self.snapshot.settings
        self.changes = changes or self.snapshot.changes

    @property
    def images(self) -> pd.DataFrame:
        """A row for each input: the columns of results.csv, then its size and its position in the tree."""
        images = self.snapshot.images
        results = build_results_table(images, self.snapshot.names)
        return results.join(images[["width", "height", "subcategory", "leaf", "corrected"]])

    @property
    def tree(self) -> pd.DataFrame:
        """The tree of categories: a row for each node, with the range of `leaf` that it holds."""
        return build_tree_table(self.snapshot)

    @property
    def objects(self) -> pd.DataFrame:
        """A row for each object: the columns of objects.csv, then `name`."""
        return add_name_column(self.snapshot.objects, self.snapshot.names)

    @property
    def categories(self) -> pd.DataFrame:
        """A row for each category: its number, name, count of `ok` images, first run and `suggested`."""
        return self.snapshot.categories

    @property
    def counts(self) -> dict[str, int]:
        """The number of images in total and of each status."""
        return self.snapshot.counts

    @property
    def summary(self) -> str:
        """The counts, as a sentence."""
        return self.snapshot.summary

    @property
    def embeddings(self) -> Floats:
        """A unit vector for each row of `images`, read on each access. Unreadable rows are NaN."""
        return read_vectors(self.snapshot, self.snapshot.images)

    def thumbnail(self, image: Location) -> Image.Image:
        """Return the stored thumbnail of `image`."""
        thumbnails = read_image_thumbnails(self.snapshot, self._find_row(image))
        return Image.open(io.BytesIO(thumbnails[0]))

    def findings(self, image: Location) -> PatchPredictions:
        """Return the patches of `image`, with their frames, posteriors, rewards, objects and matches."""
        row = self._find_row(image).iloc[0]
        return self.snapshot.read_predictions(row.shard)[int(row.row)]

    def correspondences(self, image: Location, other: Location) -> pd.DataFrame:
        """Return the one-to-one patch matches of `image` and `other`, in pixels, most confident first."""
        return find_correspondences(self.snapshot, self._find_row(image), self._find_row(other))

    def picture(
        self, image: Location, kind: PlotKind = "ellipses", other: Location | None = None
    ) -> Image.Image:
        """Return one of the papers' plots of `image`. "matches" uses `other`, or else the best exemplar."""
        row = self._find_row(image)
        other_row = None if other is None else self._find_row(other)
        return plot_image(self.snapshot, row, kind, other_row)

    def mask(self, image: Location, object: int | None = None) -> Bools:
        """Return the full-size mask of the likely objects in `image`, or of the one numbered `object`."""
        rows = self._find_row(image)
        snapshot = self.snapshot
        row = next(rows.itertuples())
        objects = snapshot.objects[snapshot.objects["path"] == row.path]
        if object is not None and not 0 <= object < len(objects):
            raise UsageError(f"{row.path!s} has {format_count(len(objects), 'object')}, numbered from 0")
        is_selected = is_likely(objects) if object is None else objects["object"] == object
        boxes = objects[is_selected][BOX_COLUMNS].to_numpy()

        def read_image() -> Image.Image:
            return next(read_images_or_thumbnails(snapshot.store, rows, masks.MASK_SIDE, WebAccess()))

        reader = masks.MaskReader(snapshot.store, snapshot.manifest.shards, snapshot.manifest.instances)
        object_masks = reader.compute_masks(row, boxes, read_image)
        shape = rows[["height", "width"]].iloc[0].tolist()
        empty_mask = np.zeros(shape, bool)
        return np.asarray(np.any([empty_mask, *object_masks], axis=0))

    def refine(
        self,
        categories: int | str | Iterable[int | str] | None = None,
        *,
        stop: bool = False,
        client: Client | None = None,
        **settings: Unpack[RunOptions],
    ) -> Result:
        """Separate instances and draw their masks with SAM. See `commonsight.refine`."""
        if stop and categories:
            raise UsageError("--stop is for every category, so it takes no --category")
        numbers = sorted(resolve_categories(self.categories, categories))
        return self._reopen(refine_flow(self.store, numbers, stop, settings, client))

    def classify(
        self,
        sources: Images,
        *,
        each_object: bool = False,
        client: Client | None = None,
        **settings: Unpack[RunOptions],
    ) -> pd.DataFrame:
        """Label and box other images with this model. See `commonsight.classify`."""
        images, objects = classify_flow(normalize_images(sources), self.store, settings, client)
        return objects if each_object else images

    def similar(self, image: Images, *, top: int = 10, weights: Location | None = None) -> pd.DataFrame:
        """Return the stored images most like `image`. See `commonsight.similar`."""
        query_images = normalize_images(image)
        weights_location = None if weights is None else normalize_location(weights)
        matches = search_by_images(self.snapshot, query_images, top, weights_location)
        return matches.reset_index(drop=True)

    def search(
        self, text: str, *, top: int = 10, client: Client | None = None, **settings: Unpack[RunOptions]
    ) -> pd.DataFrame:
        """Return the stored images that best match `text`. See `commonsight.search`."""
        if not text.strip():
            raise UsageError("the text to search for is empty")
        if self.snapshot.manifest.embeddings is None:
            overrides = cast(Options, {**settings, "index": True})
            self._reopen(update_flow(self.store, overrides, client))
        weights = settings.get("text_weights")
        weights_location = normalize_location(weights) if weights else None
        matches = search_by_text(self.snapshot, text, top, weights_location)
        return matches.reset_index(drop=True)

    def evaluate(self, truth: Location) -> Evaluation:
        """Score the results against the labels and boxes in `truth`. See `commonsight.evaluate`."""
        return evaluate_snapshot(self.snapshot, normalize_location(truth))

    def export(
        self, format: Format, out: Location, *, client: Client | None = None, **options: Unpack[ExportOptions]
    ) -> ExportSummary:
        """Write a data set in `format` to `out`. See `commonsight.export`."""
        return export_flow(self.snapshot, format, normalize_location(out), dict(options), client)

    def name(self, category: int | str, name: str) -> Result:
        """Give `category`, a number or a current name, the lasting `name`. An empty name removes it."""
        numbers = find_categories(self.categories, category)
        new_names = dict.fromkeys(numbers, names.validate_name(name))
        names.write_names(self.snapshot.store, names.USER_NAMES_FILE, new_names)
        if not name.strip() and self.categories["suggested"].any():
            names.write_names(self.snapshot.store, names.SUGGESTIONS_FILE, dict.fromkeys(numbers, ""))
        write_names_script(self.snapshot)
        rewrite_results_with_names(self.snapshot.store)
        return self

    def suggest_names(
        self,
        vocabulary: Location | Iterable[str] | None = None,
        *,
        client: Client | None = None,
        **settings: Unpack[RunOptions],
    ) -> Result:
        """Suggest a name for each unnamed category, from `vocabulary` or the shipped words."""
        words = None if vocabulary is None else read_classes(vocabulary, MAX_WORDS)
        name_flow(self.store, words, settings, client)
        write_names_script(self.snapshot)
        return self

    @property
    def corrections(self) -> pd.DataFrame:
        """The history: each edit's `id`, `time` and `summary`, and whether it was `undone`."""
        return build_history(self.snapshot)

    def queue(self, top: int = 50) -> pd.DataFrame:
        """Return the `top` rows of `images` whose review would help most, best first."""
        return self.images.loc[build_review_queue(self.snapshot, top).index]

    def correct(
        self,
        labels: Location | pd.DataFrame | None = None,
        *,
        merge: Sequence[int | str] | None = None,
        split: int | str | None = None,
        drop: int | str | None = None,
        undo: bool | str = False,
        client: Client | None = None,
        **settings: Unpack[RunOptions],
    ) -> Result:
        """Record one correction, and learn from it. See `commonsight.correct`."""
        is_set = [labels is not None, bool(merge), split is not None, drop is not None, bool(undo)]
        if is_set.count(True) != 1:
            raise UsageError("give one correction: a file of labels, --merge, --split, --drop or --undo")
        latest = Snapshot.open(self.store)
        if labels is not None:
            source = labels if isinstance(labels, pd.DataFrame) else normalize_location(labels)
            edit = read_edit(latest, source)
        elif merge:
            edit = edits.merge_categories(latest, merge)
        elif undo:
            edit = edits.undo_edit(latest, undo if isinstance(undo, str) else None)
        elif drop is not None:
            edit = edits.drop_category(latest, drop)
        else:
            edit = edits.split_category(latest, str(split))
        return self._reopen(apply_edit(latest.store, edit, settings, client))

    def forget(
        self, sources: Sources, *, client: Client | None = None, **settings: Unpack[ClusterOptions]
    ) -> Result:
        """Remove images from the store and from this result. See `commonsight.forget`."""
        return self._reopen(forget_flow(self.store, normalize_sources(sources), settings, client))

    def to_fiftyone(
        self, name: str | None = None, folder: Location | None = None, images: str = "copy"
    ) -> Any:
        """Return a FiftyOne data set of the readable images. This needs the `fiftyone` extra.

        Images that FiftyOne cannot display in place, such as those in a tar, are written to `folder`.
        """
        directory = None if folder is None else normalize_location(folder)
        return to_fiftyone(self.snapshot, name, directory, images)

    def __repr__(self) -> str:
        return f"<commonsight.Result of {self.store}. {self.summary}>"

    def _repr_html_(self) -> str:
        return (
            f"<p><b>{self.summary}</b><br>Report: <code>{escape(self.report)}</code></p>"
            f'<img src="{render_contact_sheet(self.snapshot)}" '
            'alt="The best images of the largest categories">'
        )

    def _reopen(self, changes: Changes) -> Result:
        self.snapshot = Snapshot.open(self.store)
        self.changes = changes
        self.settings = self.snapshot.settings
        return self

    def _find_row(self, image: Location) -> pd.DataFrame:
        images = self.snapshot.images
        path = normalize_location(image)
        row = images[images.path == path]
        if row.empty:
            row = images[images.locator == create_local_item(path, path).locator].head(1)
        if row.empty:
            raise UsageError(f"{path} is not in the store")
        if row.shard.isna().any():
            raise UsageError(f"{path} could not be read: {row.reason.iloc[0]}")
        return row
