// The pages that list images: a category, a class, a status, families, issues, changes and a search.

/** @import { ImageRow, RowRange, Status, Subcategory } from "#page/types.js" */
import {
  getCategoryColor,
  getCategoryName,
  getCategoryStyle,
  isNew,
  renderDot,
  renderSuggestionBadge,
  STATUS_STYLES,
} from "#page/categories.js";
import { filterImages, iterateImages, iterateRelatedImages, loadFile, loadImageById } from "#page/data.js";
import { createElement } from "#page/dom.js";
import { formatCount, formatNumber, getFileName } from "#page/formatting.js";
import {
  renderCategoryCard,
  renderImageList,
  renderPageHeader,
  renderPaginatedGrid,
  renderPreviewGrid,
  renderTile,
} from "#page/grids.js";
import { state } from "#page/state.js";
import { markIfExcluded, renderThresholdPanel } from "#page/thresholds.js";
import { getLikelyObjects, getObjectCategory, renderCrop } from "#page/thumbnails.js";

// The key in `summary.parts` of the groups of off-topic images.
const OFF_TOPIC_CATEGORY = -1;

/** @type {Record<string, string | undefined>} */
const ISSUE_TITLES = {
  wrong_label: "Wrong labels",
  leak: "Leaks",
  duplicate: "Duplicates",
  outlier: "Outliers",
  blurry: "Blurry",
  dark: "Dark",
  bright: "Bright",
  small: "Small",
  flat: "Flat",
};

/**
 * Render `#/category/CATEGORY/VIEW`. `view` is the key of a tab, or the number of a subcategory.
 * @param {string} categorySegment
 */
export function renderCategoryPage(categorySegment, view = "") {
  const entry = state.summary.categories.find(({ category }) => String(category) === categorySegment);
  if (!entry) return createElement("h1", {}, "No such category");
  const { category } = entry;
  const tabs = [
    { key: "", title: "Best first", getImages: () => iterateImages(entry) },
    { key: "doubtful", title: "Least certain first", getImages: () => iterateImages(entry, true) },
  ];
  if (entry.also > 0) {
    tabs.push({
      key: "also",
      title: `Also seen in ${formatCount(entry.also, "other image")}`,
      getImages: () => filterImages((image) => hasSecondaryObject(image, category)),
    });
  }
  const subcategory = findSubcategory(category, view);
  const selectedTab = tabs.find(({ key }) => key === view) ?? tabs[0];
  const images = subcategory ? iterateSubcategory(entry, subcategory) : selectedTab.getImages();
  const [grid, moreButton] = renderPaginatedGrid(images, (image) => {
    const tile = renderTile(image);
    markIfExcluded(tile, category);
    return tile;
  });
  return [
    createElement(
      "div",
      { class: "title" },
      createElement("h1", {}, renderDot(getCategoryColor(category)), getCategoryName(category)),
      renderSuggestionBadge(category),
      renderCategorySubtitle(category, entry.count),
      state.extensions.renderCategoryToolbar?.(category, subcategory),
    ),
    renderThresholdPanel(entry, () => {
      for (const tile of grid.children) markIfExcluded(tile, category);
    }),
    renderSubcategoryCards(category, subcategory),
    createElement(
      "div",
      { class: "tabs" },
      tabs.map(({ key, title }) =>
        createElement("a", { href: `#/category/${category}/${key}`, "aria-current": key === view }, title),
      ),
    ),
    grid,
    moreButton,
  ];
}

/**
 * Return whether `image` belongs to another category, but contains a likely object of `category`.
 * @param {ImageRow} image
 * @param {number} category
 */
function hasSecondaryObject(image, category) {
  return (
    image.status === "ok" &&
    image.category !== category &&
    getLikelyObjects(image).some((object) => getObjectCategory(object) === category)
  );
}

/** @param {string} name */
function findCategoriesByName(name) {
  return state.summary.categories.filter(({ category }) => state.categoryNames[category] === name);
}

/**
 * @param {number} category
 * @param {number} imageCount
 */
function renderCategorySubtitle(category, imageCount) {
  const name = state.categoryNames[category];
  if (!name) return createElement("p", {}, formatCount(imageCount, "image"));
  const otherCount = findCategoriesByName(name).length - 1;
  return createElement(
    "p",
    {},
    `Category ${category} · ${formatCount(imageCount, "image")}`,
    otherCount > 0 && [
      " · ",
      createElement(
        "a",
        { href: `#/class/${encodeURIComponent(name)}` },
        `one class with ${formatCount(otherCount, "other")}`,
      ),
    ],
  );
}

/**
 * Return the subcategory of `category` whose number is the route's `segment`, if there is one.
 * @param {number} category
 * @param {string | undefined} segment
 */
function findSubcategory(category, segment) {
  return state.summary.parts[category]?.find(({ part }) => String(part) === segment);
}

/**
 * @param {RowRange} categoryRange
 * @param {Subcategory} subcategory
 */
async function* iterateSubcategory(categoryRange, subcategory) {
  for await (const image of iterateImages(categoryRange)) {
    if (image.subcategory === subcategory.part) yield image;
  }
}

/**
 * Return a card for each subcategory. A click filters the list by it, and a second click removes the filter.
 * @param {number} category
 * @param {Subcategory | undefined} selectedSubcategory
 */
function renderSubcategoryCards(category, selectedSubcategory) {
  const subcategories = state.summary.parts[category];
  if (!subcategories) return null;
  const isOffTopic = category === OFF_TOPIC_CATEGORY;
  const baseRoute = isOffTopic ? "#/off_topic" : `#/category/${category}`;
  const cards = subcategories.map((subcategory) => {
    const { part: subcategoryNumber, best: previewIds, count } = subcategory;
    const isSelected = subcategory === selectedSubcategory;
    return createElement(
      "a",
      {
        class: "card",
        href: isSelected ? baseRoute : `${baseRoute}/${subcategoryNumber}`,
        "aria-current": isSelected,
        style: getCategoryStyle(isOffTopic ? null : category),
      },
      renderPreviewGrid(previewIds.map(loadImageById), previewIds.length, renderCrop, "crops"),
      createElement(
        "div",
        { class: "caption" },
        createElement("b", {}, `${isOffTopic ? "Group" : "Part"} ${subcategoryNumber}`),
        createElement("span", { class: "trailing" }, formatCount(count, "image")),
      ),
    );
  });
  return createElement(
    "section",
    {},
    createElement("h2", {}, isOffTopic ? "Their groups" : "Subcategories"),
    createElement("div", { class: "cards subcategories" }, cards),
  );
}

/**
 * Render the categories that share a `name`, and so are exported as one class.
 * @param {string} name
 */
export function renderClassPage(name) {
  const categories = findCategoriesByName(name);

  async function* iterateClassImages() {
    for (const entry of categories) yield* iterateImages(entry);
  }

  const cards = createElement(
    "div",
    { class: "cards subcategories" },
    categories.map((entry) => renderCategoryCard([entry], 4, `Category ${entry.category}`)),
  );
  const description = `${formatCount(categories.length, "category", "categories")} of this name, which export as one class`;
  return renderImageList(name, description, iterateClassImages(), { controls: cards });
}

/**
 * Render the images with this `status`. For off-topic images, `groupSegment` may select one group.
 * @param {Status} status
 * @param {string} [groupSegment]
 */
export function renderStatusPage(status, groupSegment) {
  const { title } = STATUS_STYLES[status];
  const range = state.summary.groups[status];
  const description = `${formatCount(range.count, "file")}. ${STATUS_STYLES[status].description}`;
  if (status === "duplicate") {
    return [
      renderPageHeader(title, description),
      renderPaginatedGrid(iterateImages(range), renderDuplicatePair, {
        className: "families",
        batchSize: 30,
      }),
    ];
  }
  if (status !== "off_topic") return renderImageList(title, description, iterateImages(range));
  const group = findSubcategory(OFF_TOPIC_CATEGORY, groupSegment);
  const images = group ? iterateSubcategory(range, group) : iterateImages(range);
  return renderImageList(title, description, images, {
    controls: renderSubcategoryCards(OFF_TOPIC_CATEGORY, group),
  });
}

/** @param {ImageRow} duplicate */
function renderDuplicatePair(duplicate) {
  async function* iteratePair() {
    yield duplicate;
    if (duplicate.original == null) return;
    yield { ...(await loadImageById(duplicate.original)), reason: "the copy that was kept" };
  }

  return createElement("div", { class: "panel family" }, renderPreviewGrid(iteratePair(), 2));
}

export function renderFamiliesPage() {
  const familyCount = state.summary.kin.families;
  return [
    renderPageHeader(
      "Families",
      `${formatCount(familyCount, "group")} of images that come from one picture or one scene. They are all kept, and no split divides one.`,
    ),
    renderPaginatedGrid(Array(familyCount).keys(), renderFamily, { className: "families", batchSize: 12 }),
  ];
}

/** @param {number} groupIndex */
function renderFamily(groupIndex) {
  return createElement(
    "div",
    { class: "panel family" },
    renderPaginatedGrid(iterateRelatedImages(groupIndex), renderTile, {
      batchSize: 12,
      loadsOnScroll: false,
    }),
  );
}

/**
 * Render the audit's issues of the kind `issueSegment`, or by default of the first kind.
 * @param {string} [issueSegment]
 */
export function renderIssuesPage(issueSegment) {
  const { issues } = state.summary;
  if (!issues?.length) {
    return [
      createElement("h1", {}, "Audit"),
      createElement("p", {}, issues ? "No issue was found." : "These images have not been audited."),
    ];
  }
  const selectedIssue = issues.find(({ issue }) => issue === issueSegment) ?? issues[0];

  async function* iterateIssueImages() {
    /** @type {[id: number, detail: string | null][]} */
    const rows = await loadFile(selectedIssue.file);
    for (const [id, detail] of rows) yield { ...(await loadImageById(id)), reason: detail };
  }

  const tabs = createElement(
    "div",
    { class: "tabs" },
    issues.map(({ issue, count }) =>
      createElement(
        "a",
        { href: `#/issues/${issue}`, "aria-current": issue === selectedIssue.issue },
        `${ISSUE_TITLES[issue] ?? issue} · ${formatNumber(count)}`,
      ),
    ),
  );
  return renderImageList(
    "Audit",
    "What the last audit found, worst first. The same is in issues.csv.",
    iterateIssueImages(),
    { controls: tabs },
  );
}

export function renderNewImagesPage() {
  return renderImageList(
    "New since the last run",
    formatCount(state.summary.news.count, "image"),
    filterImages(isNew),
  );
}

export function renderMovedImagesPage() {
  const changes = state.summary.news;

  async function* iterateMovedImages() {
    for await (const image of filterImages(
      ({ recategorised }) => changes.run != null && recategorised === changes.run,
    )) {
      yield {
        ...image,
        reason: `Now ${image.category == null ? "off-topic" : `in ${getCategoryName(image.category)}`}`,
      };
    }
  }

  return renderImageList(
    "Moved by the last run",
    `${formatCount(changes.moved, "older image")} changed category.`,
    iterateMovedImages(),
  );
}

/**
 * Return `text` in lower case, without accents, and with forward slashes.
 * @param {string} text
 */
function normalizeForSearch(text) {
  return text.normalize("NFKD").replace(/\p{M}/gu, "").replaceAll("\\", "/").toLowerCase();
}

/**
 * Render the images whose path contains every word of `query`.
 * @param {string} query
 */
export function renderSearchPage(query) {
  const words = normalizeForSearch(query).split(/\s+/);
  // Only a query with a slash searches absolute paths, or the home directory's name would match every image.
  const searchesAbsolutePaths = /[\\/]/.test(query);
  const countLabel = createElement("span", { id: "match-count" }, "Paths");

  /** @param {ImageRow} image */
  function isMatch({ path, folder: directory }) {
    const paths = [normalizeForSearch(path)];
    if (searchesAbsolutePaths && directory != null)
      paths.push(normalizeForSearch(`${directory}/${getFileName(path)}`));
    return words.every((word) => paths.some((candidate) => candidate.includes(word)));
  }

  async function* iterateMatches() {
    const matches = [];
    for await (const image of filterImages(isMatch)) matches.push(image);
    countLabel.textContent = formatCount(matches.length, "path");
    yield* matches;
  }

  return renderImageList("Search", [countLabel, ` with “${query}”`], iterateMatches(), {
    emptyText: "No file has such a name.",
    controls: state.extensions.renderSearchToolbar?.(query),
  });
}
