// The overview page: the categories, the last run's changes, the map, and the images in no category.

/** @import { Status } from "#page/types.js" */
import { isNew, renderDot, STATUS_STYLES, STATUSES } from "#page/categories.js";
import { filterImages, iterateImages } from "#page/data.js";
import { createElement } from "#page/dom.js";
import { formatCount, formatNumber } from "#page/formatting.js";
import { countImages, renderCategoryCard, renderPaginatedGrid, renderPreviewGrid } from "#page/grids.js";
import { renderMapSection } from "#page/map.js";
import { state } from "#page/state.js";

const MAX_CATEGORIES_FOR_LARGE_CARDS = 6;
// With more categories than this, the previews of the other statuses go beside the cards, not below them.
const MAX_CATEGORIES_FOR_PREVIEWS_BELOW = 4;
const NEW_IMAGE_PREVIEW_COUNT = 7;
const STATUS_PREVIEW_COUNT = 3;

export function renderOverviewPage() {
  const { categories, groups, count, map } = state.summary;
  const statuses = STATUSES.filter((status) => groups[status].count > 0);
  const statusPreviews = statuses.filter((status) => status !== "ok").map(renderStatusPreview);
  const categoriesBySize = categories.toSorted((a, b) => b.count - a.count);
  const categoriesByName = Map.groupBy(
    categoriesBySize,
    ({ category }) => state.categoryNames[category] || category,
  );
  const classes = [...categoriesByName.values()].sort((a, b) => countImages(b) - countImages(a));
  const hasLargeCards = categories.length <= MAX_CATEGORIES_FOR_LARGE_CARDS;
  const hasPreviewsBelow = categories.length <= MAX_CATEGORIES_FOR_PREVIEWS_BELOW;
  const cards = renderPaginatedGrid(
    classes.values(),
    (members) => renderCategoryCard(members, hasLargeCards ? 8 : 6),
    {
      className: hasLargeCards ? "cards large" : "cards",
      emptyText: "No category was found.",
      loadsOnScroll: false,
    },
  );
  return [
    createElement(
      "h1",
      {},
      `${formatCount(categories.length, "category", "categories")} in ${formatCount(count, "image")}`,
    ),
    createElement("div", { class: "status-bar", "aria-hidden": true }, statuses.map(renderStatusSegment)),
    createElement("div", { class: "legend" }, statuses.map(renderLegendEntry)),
    renderChangesSection(),
    createElement(
      "div",
      { class: "overview" },
      createElement("section", {}, createElement("h2", {}, "Categories"), cards),
      createElement(
        "div",
        {},
        map.length > 0 && renderMapSection(categoriesBySize),
        !hasPreviewsBelow && statusPreviews,
      ),
    ),
    hasPreviewsBelow && createElement("div", { class: "status-previews" }, statusPreviews),
  ];
}

/** @param {Status} status */
function renderStatusSegment(status) {
  return createElement("span", {
    style: `--category-color: ${STATUS_STYLES[status].color}; flex: ${state.summary.groups[status].count}`,
  });
}

/** @param {Status} status */
function renderLegendEntry(status) {
  const { singular, title, color } = STATUS_STYLES[status];
  const { count } = state.summary.groups[status];
  return createElement(
    "a",
    { href: status !== "ok" && `#/${status}` },
    renderDot(color),
    createElement("b", {}, formatNumber(count)),
    ` ${count === 1 ? singular : title.toLowerCase()}`,
  );
}

/** Return the section on what the last run changed, or null if it was the first run or changed nothing. */
function renderChangesSection() {
  const changes = state.summary.news;
  const hasNewImages = changes.count > 0;
  if (changes.run == null || (!hasNewImages && changes.text === "nothing new")) return null;
  return createElement(
    "section",
    {},
    createElement(
      "h2",
      {},
      "Since the last run",
      createElement("small", {}, changes.text),
      hasNewImages && createElement("a", { href: "#/new" }, "See the new"),
      changes.moved > 0 && createElement("a", { href: "#/moved" }, "See those that moved"),
    ),
    hasNewImages && renderPreviewGrid(filterImages(isNew), Math.min(changes.count, NEW_IMAGE_PREVIEW_COUNT)),
  );
}

/** @param {Status} status */
function renderStatusPreview(status) {
  const range = state.summary.groups[status];
  const linkText = `See ${range.count > STATUS_PREVIEW_COUNT ? "all " : ""}${formatNumber(range.count)}`;
  return createElement(
    "section",
    { class: "status-preview" },
    createElement(
      "h2",
      {},
      STATUS_STYLES[status].title,
      createElement("a", { href: `#/${status}` }, linkText),
    ),
    renderPreviewGrid(iterateImages(range), STATUS_PREVIEW_COUNT),
  );
}
