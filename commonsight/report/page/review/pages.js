// The pages and controls that only the review has.

/** @import { ExportOptions, Responses, Subcategory } from "#page/types.js" */
import { getCategoryName } from "#page/categories.js";
import { loadImageByKey } from "#page/data.js";
import { appendChildren, createElement } from "#page/dom.js";
import { renderImageList, renderPageHeader } from "#page/grids.js";
import { postAction } from "#page/review/api.js";
import { saveEdit, syncState } from "#page/review/sync.js";
import { refreshList } from "#page/router.js";
import { state } from "#page/state.js";

/**
 * Yield the images whose keys the server returns, each captioned with its category.
 * @param {Promise<string[] | null>} keysResponse
 */
async function* iterateResponseImages(keysResponse) {
  for (const key of (await keysResponse) ?? []) {
    const image = await loadImageByKey(key);
    if (image)
      yield { ...image, reason: image.category == null ? "Off-topic" : getCategoryName(image.category) };
  }
}

export function renderQueuePage() {
  function loadNextQueue() {
    state.review.queueKeys = null;
    refreshList();
  }

  state.review.queueKeys ??= postAction("queue", {});
  return [
    renderImageList(
      "Worth a look",
      "Each stands for many doubtful images. Keep those that are right, and move or drop the others: the rest follow.",
      iterateResponseImages(state.review.queueKeys),
    ),
    createElement("p", {}, createElement("button", { onclick: loadNextQueue }, "Next images")),
  ];
}

/** @param {string[]} keys */
export function renderSimilarPage(...keys) {
  const description = `The images most like the ${keys.length > 1 ? keys.length : "one"} that you chose`;
  return renderImageList("Similar", description, iterateResponseImages(postAction("similar", { keys })));
}

/**
 * Render the images that best match `text`, or a button that builds the search index if there is none.
 * @param {string} text
 */
export function renderTextSearchPage(text) {
  const keysResponse = postAction("search", { text });
  const indexPrompt = createElement(
    "p",
    { hidden: true },
    "A search by words needs an index, which a second network makes once from every image. It is a download of 1.5 GB. ",
    createElement(
      "button",
      { class: "primary", onclick: () => postAction("index", {}).then(syncState) },
      "Make the index",
    ),
  );
  keysResponse.then((keys) => {
    indexPrompt.hidden = keys != null;
  });
  return renderImageList(
    "Search",
    `Images that show “${text}”, the best first`,
    iterateResponseImages(keysResponse),
    { emptyText: "", controls: indexPrompt },
  );
}

/** @param {string} query */
export function renderSearchToolbar(query) {
  return createElement(
    "p",
    { class: "description" },
    createElement(
      "a",
      { href: `#/words/${encodeURIComponent(query)}` },
      `Find images that show “${query}” instead`,
    ),
  );
}

export function renderHistoryPage() {
  const list = createElement("div", { class: "panel history" });
  postAction("history", {}).then((edits) => {
    appendChildren(
      list,
      edits.length
        ? edits.map(renderHistoryEntry)
        : createElement("p", {}, "Nothing has been corrected yet."),
    );
  });
  return [renderPageHeader("History", "Every correction is kept in the store, and can be undone."), list];
}

/** @param {Responses["history"][number]} edit */
function renderHistoryEntry({ id, time, summary, undone }) {
  return createElement(
    "div",
    { class: undone && "undone" },
    createElement("span", {}, summary),
    createElement("small", {}, new Date(time).toLocaleString()),
    createElement(
      "button",
      { disabled: undone, onclick: () => saveEdit("undo", { edit_id: id }).then(refreshList) },
      undone ? "Undone" : "Undo",
    ),
  );
}

/**
 * Render the controls that merge, split and drop `category`. With a `subcategory`, only that is split off.
 * @param {number} category
 * @param {Subcategory | undefined} subcategory
 */
export function renderCategoryToolbar(category, subcategory) {
  const otherCategories = state.summary.categories
    .map((entry) => entry.category)
    .filter((candidate) => candidate !== category);
  const subcategories = state.summary.parts[category];
  const mergeSelect = createElement(
    "select",
    { "aria-label": "Merge into", onchange: mergeCategory },
    createElement("option", { value: "" }, "Merge into…"),
    otherCategories.map((value) => createElement("option", { value }, getCategoryName(value))),
  );

  async function mergeCategory() {
    const targetCategory = Number(mergeSelect.value);
    await saveEdit("merge", { categories: [targetCategory, category] });
    location.hash = `#/category/${targetCategory}`;
  }

  async function splitCategory() {
    await saveEdit("split", { category, subcategories: subcategory ? [subcategory.part] : null });
    location.hash = "#/";
  }

  async function dropCategory() {
    await saveEdit("drop", { category });
    location.hash = "#/";
  }

  return createElement(
    "div",
    { class: "toolbar" },
    otherCategories.length > 0 && mergeSelect,
    subcategories &&
      createElement(
        "button",
        { onclick: splitCategory },
        subcategory ? `Split off part ${subcategory.part}` : `Split into ${subcategories.length}`,
      ),
    createElement("button", { onclick: dropCategory }, "Drop the category"),
  );
}

/** @param {() => ExportOptions} getOptions */
export function renderExportForm(getOptions) {
  const directoryInput = createElement("input", { type: "text", value: "dataset", required: true });

  /** @param {Event} event */
  async function startExport(event) {
    event.preventDefault();
    await postAction("export", { ...getOptions(), output_directory: directoryInput.value });
    await syncState();
  }

  return createElement(
    "form",
    { class: "fields", onsubmit: startExport },
    createElement("label", {}, "Folder", directoryInput),
    createElement("button", { class: "primary" }, "Export"),
  );
}
