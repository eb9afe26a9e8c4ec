"""The body of each request that the page can post.

Field names are the JSON keys. The page declares the same requests in `report/page/types.d.ts`.
"""

from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from commonsight.arguments import Format
from commonsight.errors import UsageError

type Corners = tuple[float, float, float, float]  # x0, y0, x1, y1, in the pixels of the full-size image


class ActionRequest(BaseModel):
    """The base class of requests. An unknown field or a value of another type is an error."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def from_body(cls, body: bytes) -> Self:
        """Parse the JSON in `body`. Raise `UsageError`, naming the first invalid field, if it is invalid."""
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first_error = error.errors()[0]
            field = ".".join(map(str, first_error["loc"])) or "body"
            raise UsageError(f"the request is malformed: `{field}`: {first_error['msg']}") from None


class StateRequest(ActionRequest):
    """Poll for changes. The fields repeat the previous response, so that unchanged data is not sent again."""

    version: str = ""
    corrections: str = ""


class MoveRequest(ActionRequest):
    """Give the images with these `keys` a `label`. None confirms each in its own or its nearest category."""

    keys: list[str]
    label: str | None


class LabelledBox(ActionRequest):
    """A box in a `DrawRequest`. `label` is a category's number or name, or a new name."""

    corners: Corners
    label: str


class DrawRequest(ActionRequest):
    """Replace the boxes of the image with this `key`, if its boxes still have the `expected_corners`."""

    key: str
    boxes: list[LabelledBox]
    expected_corners: list[Corners]


class NameRequest(ActionRequest):
    """Set the `name` of a `category`. An empty name removes it."""

    category: int
    name: str


class MergeRequest(ActionRequest):
    """Merge `categories` into the first of them."""

    categories: list[int]


class SplitRequest(ActionRequest):
    """Move `subcategories` of a `category` to a new category. None separates all of its subcategories."""

    category: int
    subcategories: list[int] | None = None


class DropRequest(ActionRequest):
    """Mark all images of a `category` as off topic."""

    category: int


class UndoRequest(ActionRequest):
    """Undo the edit with this `edit_id`, or by default the latest edit."""

    edit_id: str | None = None


class HistoryRequest(ActionRequest):
    """List the latest edits."""


class QueueRequest(ActionRequest):
    """List the images that are most worth reviewing."""


class SimilarRequest(ActionRequest):
    """List the images that are most similar to those with these `keys`."""

    keys: list[str]


class SearchRequest(ActionRequest):
    """List the images that best match a `text`."""

    text: str


class IndexRequest(ActionRequest):
    """Start building the index that a text search needs."""


class ExportRequest(ActionRequest):
    """Start an export of one `category`, or of all if it is None. `min_scores` is keyed by category."""

    format: Format
    output_directory: str
    min_scores: dict[str, float]
    category: int | None
