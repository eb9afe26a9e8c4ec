// Selection of images with the pointer and the keyboard, and the toolbar that edits the selected images.

import { getCategoryName } from "#page/categories.js";
import { dialog, openImage } from "#page/dialog.js";
import { createElement, findEventTarget, queryElements } from "#page/dom.js";
import { formatNumber } from "#page/formatting.js";
import { getTileImage } from "#page/grids.js";
import { saveEdit, showPendingEdit, undoLastEdit } from "#page/review/sync.js";
import { state } from "#page/state.js";

/** The label that marks an image or a box as off topic. */
export const BACKGROUND_LABEL = "background";
const MAX_SIMILARITY_QUERIES = 20;
const TILE_SELECTOR = "main .grid a.tile";

const labelInput = createElement("input", {
  type: "text",
  list: "labels",
  placeholder: "A category, or a new name",
  "aria-label": "Move to",
  maxlength: 100,
});
const labelSuggestions = createElement("datalist", { id: "labels" });
const countLabel = createElement("b");
const toolbar = createElement(
  "form",
  { class: "selection", hidden: true, onsubmit: handleSubmit },
  countLabel,
  labelInput,
  labelSuggestions,
  createElement("button", { class: "primary" }, "Move"),
  createElement(
    "button",
    {
      type: "button",
      onclick: () => moveSelection(null),
      title: "Confirm each in its category, or rescue it into the nearest (k)",
    },
    "Keep",
  ),
  createElement(
    "button",
    { type: "button", onclick: () => moveSelection(BACKGROUND_LABEL), title: "Make them off-topic (Delete)" },
    "Drop",
  ),
  createElement("button", { type: "button", onclick: findSimilarImages }, "Find similar"),
  createElement(
    "button",
    { type: "button", onclick: () => setSelection([]), "aria-label": "Clear the selection" },
    "✕",
  ),
);

/** Add the toolbar and the event listeners. They must precede those of `startApp`, which they override. */
export function installSelection() {
  document.body.append(toolbar);
  addEventListener("click", handleClick);
  addEventListener("dblclick", handleDoubleClick);
  addEventListener("keydown", handleKeyDown);
}

/**
 * Add the selection state, the Open button and any pending edit to a new `tile`.
 * @param {HTMLElement} tile
 */
export function decorateTile(tile) {
  if (!isSelectable(tile)) return;
  const { key } = getTileImage(tile);
  tile.setAttribute("aria-selected", String(state.review.selectedKeys.has(key)));
  tile.append(createElement("span", { class: "open-button", title: "Open (Enter)" }, "⤢"));
  if (key in state.pendingImages) showPendingEdit(tile);
}

/** Fill the `labels` datalist, which the toolbar and the box editor share, with the categories' names. */
export function updateLabelSuggestions() {
  const names = new Set(state.summary.categories.map(({ category }) => getCategoryName(category)));
  labelSuggestions.replaceChildren(...[...names].map((value) => createElement("option", { value })));
}

/**
 * Return whether `tile` shows a readable image.
 * @param {Element} tile
 */
function isSelectable(tile) {
  return getTileImage(tile).thumbnails != null;
}

function listSelectableTiles() {
  return queryElements(TILE_SELECTOR).filter(isSelectable);
}

function listSelectableKeys() {
  return listSelectableTiles().map((tile) => getTileImage(tile).key);
}

/** @param {string[]} keys */
function setSelection(keys) {
  const selectedKeys = new Set(keys);
  state.review.selectedKeys = selectedKeys;
  for (const tile of listSelectableTiles())
    tile.setAttribute("aria-selected", String(selectedKeys.has(getTileImage(tile).key)));
  toolbar.hidden = selectedKeys.size === 0;
  countLabel.textContent = `${formatNumber(selectedKeys.size)} selected`;
  updateLabelSuggestions();
}

/**
 * Toggle `tile`, or with `isRange` select all tiles from the previously clicked one to `tile`.
 * @param {Element} tile
 * @param {boolean} isRange
 */
function selectTile(tile, isRange) {
  const { selectedKeys, selectionAnchor } = state.review;
  const { key } = getTileImage(tile);
  const listedKeys = listSelectableKeys();
  const anchorIndex = selectionAnchor == null ? -1 : listedKeys.indexOf(selectionAnchor);
  if (isRange && anchorIndex >= 0) {
    const tileIndex = listedKeys.indexOf(key);
    const rangeKeys = listedKeys.slice(
      Math.min(anchorIndex, tileIndex),
      Math.max(anchorIndex, tileIndex) + 1,
    );
    setSelection([...selectedKeys, ...rangeKeys]);
  } else if (selectedKeys.has(key)) {
    setSelection([...selectedKeys].filter((selectedKey) => selectedKey !== key));
  } else {
    setSelection([...selectedKeys, key]);
  }
  state.review.selectionAnchor = key;
}

/**
 * Give the selected images a `label`, or confirm them if it is null. The selection is restored on failure.
 * @param {string | null} label
 */
async function moveSelection(label) {
  const keys = [...state.review.selectedKeys];
  setSelection([]);
  labelInput.value = "";
  labelInput.blur();
  try {
    await saveEdit("move", { keys, label });
  } catch (error) {
    setSelection(keys);
    throw error;
  }
}

function findSimilarImages() {
  const keys = [...state.review.selectedKeys].slice(0, MAX_SIMILARITY_QUERIES);
  location.hash = `#/similar/${keys.join("/")}`;
  setSelection([]);
}

/** @param {Event} event */
function handleSubmit(event) {
  event.preventDefault();
  if (labelInput.value.trim()) moveSelection(labelInput.value);
}

/** @param {MouseEvent} event */
function handleClick(event) {
  const tile = findEventTarget(event, TILE_SELECTOR);
  const isFromEnterKey = event.detail === 0;
  if (!tile || !isSelectable(tile) || isFromEnterKey || findEventTarget(event, ".open-button")) return;
  event.preventDefault();
  selectTile(tile, event.shiftKey);
}

/** @param {MouseEvent} event */
function handleDoubleClick(event) {
  const tile = findEventTarget(event, TILE_SELECTOR);
  if (tile) openImage(getTileImage(tile).key);
}

/** @param {KeyboardEvent} event */
function handleKeyDown(event) {
  if (dialog.open || findEventTarget(event, "input, select")) return;
  const { key } = event;
  const hasModifier = event.ctrlKey || event.metaKey;
  const focusedTile = findEventTarget(event, TILE_SELECTOR);
  if (hasModifier && key === "z") undoLastEdit();
  else if (hasModifier && key === "a" && listSelectableTiles().length) setSelection(listSelectableKeys());
  else if (hasModifier) return;
  else if (key === " " && focusedTile && isSelectable(focusedTile)) selectTile(focusedTile, event.shiftKey);
  else if (!state.review.selectedKeys.size) return;
  else if (key === "m") labelInput.focus();
  else if (key === "k") moveSelection(null);
  else if (key === "Delete" || key === "Backspace") moveSelection(BACKGROUND_LABEL);
  else if (key === "Escape") setSelection([]);
  else return;
  event.preventDefault();
}
