// Tiles, cards, and the grids that load them on demand.

/** @import { Category, Child, ImageRow } from "#page/types.js" */
import {
  getCategoryColor,
  getCategoryName,
  getCategoryStyle,
  isNew,
  renderDot,
  renderSuggestionBadge,
} from "#page/categories.js";
import { loadImageById } from "#page/data.js";
import { callWhenVisible, createElement } from "#page/dom.js";
import { formatCount, getFileName } from "#page/formatting.js";
import { state } from "#page/state.js";
import { renderCrop, renderThumbnail } from "#page/thumbnails.js";

const DEFAULT_BATCH_SIZE = 60;

/** @type {WeakMap<Element, ImageRow>} */
const tileImages = new WeakMap();
/** @type {WeakMap<Element, number>} */
const minItemCounts = new WeakMap();

/**
 * Return a link to `image`, with its thumbnail and a caption.
 * @param {ImageRow} image
 */
export function renderTile(image) {
  const tile = createElement(
    "a",
    {
      class: "tile",
      href: `#/image/${image.key}`,
      title: image.path,
      style: getCategoryStyle(image.category),
    },
    image.thumbnails
      ? renderThumbnail(image)
      : createElement("div", { class: "thumbnail placeholder", "aria-hidden": true }, "✕"),
    createElement(
      "div",
      { class: "caption" },
      createElement("span", { class: "file-name" }, getFileName(image.path)),
      isNew(image) && createElement("span", { class: "badge" }, "new"),
      image.corrected &&
        createElement("span", { class: "badge muted", title: "You corrected or confirmed it" }, "✓"),
      image.flags && createElement("span", { class: "badge flag" }, image.flags),
      createElement("span", { class: "trailing" }, image.score?.toFixed(3)),
    ),
    image.reason && createElement("p", {}, image.reason),
  );
  tileImages.set(tile, image);
  state.extensions.decorateTile?.(tile);
  return tile;
}

/**
 * Return the image that `tile` was rendered from.
 * @param {Element} tile
 */
export function getTileImage(tile) {
  const image = tileImages.get(tile);
  if (!image) throw new Error(`The ${tile.tagName} element is not a tile.`);
  return image;
}

/**
 * Return a grid that loads the first `maxCount` of `images` when it comes near the viewport.
 * @param {AsyncIterable<ImageRow> | Iterable<ImageRow | Promise<ImageRow>>} images
 * @param {number} maxCount
 * @param {(image: ImageRow) => Element} renderImage
 */
export function renderPreviewGrid(images, maxCount, renderImage = renderTile, className = "grid") {
  const grid = createElement("div", { class: className });
  callWhenVisible(grid, async () => {
    for await (const image of images) {
      grid.append(renderImage(image));
      if (grid.children.length === maxCount) break;
    }
  });
  return grid;
}

/**
 * Return a grid that loads `items` in batches, and its "Show more" button.
 *
 * With `loadsOnScroll`, the next batch also loads when the button comes near the viewport.
 * @template T
 * @param {AsyncIterator<T> | Iterator<T>} items
 * @param {(item: T) => Element} renderItem
 * @param {{ className?: string, emptyText?: string, batchSize?: number, loadsOnScroll?: boolean }} options
 * @returns {[grid: HTMLElement, button: HTMLElement]}
 */
export function renderPaginatedGrid(items, renderItem, options = {}) {
  const {
    className = "grid",
    emptyText = "None.",
    batchSize = DEFAULT_BATCH_SIZE,
    loadsOnScroll = true,
  } = options;
  const grid = createElement("div", { class: `${className} paginated` });
  const button = createElement(
    "button",
    { class: "load-more", onclick: loadBatch, hidden: true },
    "Show more",
  );

  async function loadBatch() {
    button.hidden = true;
    for (let count = 0; count < batchSize || grid.children.length < (minItemCounts.get(grid) ?? 0); count++) {
      const result = await items.next();
      if (result.done) {
        if (!grid.children.length) grid.replaceWith(createElement("p", {}, emptyText));
        return;
      }
      grid.append(renderItem(result.value));
    }
    button.hidden = false;
    if (loadsOnScroll) callWhenVisible(button, loadBatch);
  }

  loadBatch();
  return [grid, button];
}

/**
 * Extend the batch that a paginated `grid` is loading until the grid has `itemCount` items.
 * @param {Element} grid
 * @param {number} itemCount
 */
export function setMinItemCount(grid, itemCount) {
  minItemCounts.set(grid, itemCount);
}

/**
 * Return a page with a heading, a `description`, any `controls`, and a paginated grid of `images`.
 * @param {string} title
 * @param {Child} description
 * @param {AsyncIterator<ImageRow>} images
 * @param {{ controls?: Child, emptyText?: string }} options
 */
export function renderImageList(title, description, images, { controls, emptyText } = {}) {
  return [
    renderPageHeader(title, description),
    controls,
    renderPaginatedGrid(images, renderTile, { emptyText }),
  ];
}

/**
 * @param {string} title
 * @param {Child} description
 */
export function renderPageHeader(title, description) {
  return [createElement("h1", {}, title), createElement("p", { class: "description" }, description)];
}

/** @param {Category[]} categories */
export function countImages(categories) {
  return categories.reduce((total, { count }) => total + count, 0);
}

/**
 * Return a card with `cropCount` top-scoring objects of one category, or of `categories` that share a name.
 * @param {Category[]} categories
 * @param {number} cropCount
 */
export function renderCategoryCard(categories, cropCount, title = getCategoryName(categories[0].category)) {
  async function* interleaveImages() {
    for (let offset = 0; offset < cropCount; offset++) {
      for (const { start, count } of categories) {
        if (offset < count) yield loadImageById(start + offset);
      }
    }
  }

  const firstCategory = categories[0].category;
  const href = categories.length > 1 ? `#/class/${encodeURIComponent(title)}` : `#/category/${firstCategory}`;
  return createElement(
    "a",
    { class: "card", href, style: getCategoryStyle(firstCategory) },
    renderPreviewGrid(interleaveImages(), cropCount, renderCrop, "crops"),
    createElement(
      "div",
      { class: "caption" },
      categories.map(({ category }) => renderDot(getCategoryColor(category))),
      createElement("b", {}, title),
      renderSuggestionBadge(firstCategory),
      categories.some(isNew) && createElement("span", { class: "badge" }, "new"),
      createElement("span", { class: "trailing" }, formatCount(countImages(categories), "image")),
    ),
  );
}
