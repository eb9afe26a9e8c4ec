// The names, colours and badges of categories and statuses.

/** @import { Status } from "#page/types.js" */
import { createElement } from "#page/dom.js";
import { state } from "#page/state.js";

const OFF_TOPIC_COLOR = "#a6a8b8";
// Hues this many degrees apart stay distinct for any number of categories.
const GOLDEN_ANGLE = 137.5;

/** @type {Status[]} */
export const STATUSES = ["ok", "off_topic", "duplicate", "unreadable"];

/** @type {Record<Status, { singular: string, title: string, color: string, description?: string }>} */
export const STATUS_STYLES = {
  ok: { singular: "in a category", title: "In a category", color: "var(--accent)" },
  off_topic: {
    singular: "off-topic",
    title: "Off-topic",
    color: OFF_TOPIC_COLOR,
    description:
      "These belong to no category. The nearest misses come first. To keep them, export with --off-topic.",
  },
  duplicate: {
    singular: "duplicate",
    title: "Duplicates",
    color: "#e8a33d",
    description: "Exact and near copies, each set aside for the copy that was kept.",
  },
  unreadable: {
    singular: "unreadable",
    title: "Unreadable",
    color: "#e0526a",
    description: "Files that could not be read as images.",
  },
};

/** @param {number} category */
export function getCategoryName(category) {
  return state.categoryNames[category] || `Category ${category}`;
}

/** @param {number | null} category */
export function getCategoryColor(category) {
  return category == null ? OFF_TOPIC_COLOR : `oklch(0.72 0.17 ${(category * GOLDEN_ANGLE + 255) % 360})`;
}

/**
 * Return a `style` attribute that sets `--category-color`.
 * @param {number | null} category
 */
export function getCategoryStyle(category) {
  return `--category-color: ${getCategoryColor(category)}`;
}

/** @param {string} color */
export function renderDot(color) {
  return createElement("span", { class: "dot", style: `--category-color: ${color}` });
}

/**
 * Return a badge if a network suggested the name of `category`, and otherwise false.
 * @param {number} category
 */
export function renderSuggestionBadge(category) {
  return (
    state.suggestedCategories.includes(category) &&
    createElement("span", { class: "badge muted", title: "A network suggested this name" }, "suggested")
  );
}

/**
 * Return whether an image or category is as recent as the last run that added images, other than the first
 * run.
 * @param {{ added: number | null }} imageOrCategory
 */
export function isNew({ added }) {
  const lastAddingRun = state.summary.news.newest;
  return lastAddingRun != null && added != null && added >= lastAddingRun;
}
