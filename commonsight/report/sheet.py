"""A contact sheet: the best images of the largest categories, for a notebook or Prefect's UI."""

import io
from base64 import b64encode
from html import escape

import pandas as pd
from PIL import Image, ImageDraw, ImageOps

from commonsight.base.formatting import format_count
from commonsight.base.terminal import escape_controls
from commonsight.catalog.lookup import read_image_thumbnails
from commonsight.catalog.snapshot import Snapshot

MAX_CATEGORIES = 8
IMAGES_PER_CATEGORY = 8
# In pixels.
CELL_SIZE = 104
CELL_GAP = 4
TITLE_HEIGHT = 24


def render_contact_sheet(snapshot: Snapshot) -> str:
    """Return the data URL of an image with a row of thumbnails for each category, and their main boxes.

    The image is an SVG, so that the names are drawn by the browser, which has fonts for every script.
    """
    categories = snapshot.categories.nlargest(MAX_CATEGORIES, "images")

    def is_displayed(images: pd.DataFrame) -> pd.Series[bool]:
        return images["category"].isin(categories["category"]) & (images["rank"] <= IMAGES_PER_CATEGORY)

    top_images = snapshot.select_images(is_displayed)
    column_width = CELL_SIZE + CELL_GAP
    row_height = column_width + TITLE_HEIGHT
    sheet_size = IMAGES_PER_CATEGORY * column_width + CELL_GAP, max(len(categories), 1) * row_height
    sheet = Image.new("RGB", sheet_size, "white")
    titles = []
    category_rows = categories[["category", "name", "images"]].to_numpy()
    for row, (category, name, image_count) in enumerate(category_rows):
        top = row * row_height + TITLE_HEIGHT
        title = f"{category}: {name or 'unnamed'}, {format_count(image_count, 'image')}"
        titles.append(f'<text x="{CELL_GAP}" y="{top - 7}">{escape(escape_controls(title))}</text>')
        images = top_images[top_images.category == category].sort_values("rank").head(IMAGES_PER_CATEGORY)
        longer_sides = images[["width", "height"]].max(axis=1)
        boxes = images[["x0", "y0", "x1", "y1"]].div(longer_sides, axis=0) * CELL_SIZE
        cells = zip(read_image_thumbnails(snapshot, images), boxes.to_numpy(), strict=True)
        for column, (thumbnail, box) in enumerate(cells):
            sheet.paste(_draw_cell(thumbnail, list(box)), (CELL_GAP + column * column_width, top))
    jpeg = io.BytesIO()
    sheet.save(jpeg, "JPEG", quality=85)
    size = f'width="{sheet.width}" height="{sheet.height}"'
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {sheet.width} {sheet.height}" '
        'font-family="sans-serif" font-size="14">'
        f'<image {size} href="{_encode_data_url("jpeg", jpeg.getvalue())}"/>{"".join(titles)}</svg>'
    )
    return _encode_data_url("svg+xml", svg.encode())


def _draw_cell(thumbnail: bytes, box: list[float]) -> Image.Image:
    """Return the encoded `thumbnail` as a square cell, with `box` outlined."""
    image = ImageOps.contain(Image.open(io.BytesIO(thumbnail)).convert("RGB"), (CELL_SIZE, CELL_SIZE))
    ImageDraw.Draw(image).rectangle(box, outline="gold", width=2)
    return ImageOps.pad(image, (CELL_SIZE, CELL_SIZE), color="whitesmoke")


def _encode_data_url(image_subtype: str, data: bytes) -> str:
    return f"data:image/{image_subtype};base64,{b64encode(data).decode()}"
