// The static report's entry point, and its handlers for the keyboard, the search field and links.

/** @import { Extensions } from "#page/types.js" */
import { dialog, installDialogListeners, openAdjacentImage, openImage } from "#page/dialog.js";
import { findEventTarget, queryElement, queryElements, showToast } from "#page/dom.js";
import { applyRoute, searchInput } from "#page/router.js";
import { state } from "#page/state.js";
import { watchThresholds } from "#page/thresholds.js";

/** @type {Record<string, [dx: number, dy: number]>} */
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/**
 * Install the event listeners, and display the page that the URL names.
 * @param {Extensions} extensions
 */
export function startApp(extensions = {}) {
  state.extensions = extensions;
  installDialogListeners();
  watchThresholds();
  searchInput.addEventListener("input", handleSearchInput);
  queryElement("#theme", HTMLElement).addEventListener("click", toggleTheme);
  addEventListener("click", handleImageLinkClick);
  addEventListener("keydown", handleKeyDown);
  addEventListener("hashchange", applyRoute);
  addEventListener("unhandledrejection", ({ reason }) => (extensions.handleError ?? showLoadError)(reason));
  applyRoute();
}

/** @param {Error} error */
function showLoadError(error) {
  showToast(`${error.message} A later run may have replaced this report: reload the page.`);
}

/**
 * Move the focus to the nearest card or tile in a direction.
 * @param {[dx: number, dy: number]} direction
 */
function moveFocus([dx, dy]) {
  const links = queryElements("main a.card, main .grid a.tile");
  const focusedIndex = links.findIndex((link) => link === document.activeElement);
  if (focusedIndex < 0) {
    links.find((link) => link.getBoundingClientRect().top > 0)?.focus();
  } else if (dx) {
    links[focusedIndex + dx]?.focus();
  } else {
    const focusedBounds = links[focusedIndex].getBoundingClientRect();
    const candidates = links.flatMap((link) => {
      const bounds = link.getBoundingClientRect();
      const verticalDistance = (bounds.y - focusedBounds.y) * dy;
      return verticalDistance > 10
        ? [{ link, cost: verticalDistance + 2 * Math.abs(bounds.x - focusedBounds.x) }]
        : [];
    });
    candidates.sort((a, b) => a.cost - b.cost)[0]?.link.focus();
  }
}

function toggleTheme() {
  const { style } = document.documentElement;
  const isDark = style.colorScheme
    ? style.colorScheme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
}

function handleSearchInput() {
  const query = searchInput.value.trim();
  const route = query ? `#/search/${encodeURIComponent(query)}` : "#/";
  // One search makes one history entry, not one for each keystroke.
  if (location.hash.startsWith("#/search")) location.replace(route);
  else location.hash = route;
}

/**
 * Open a clicked image over the current list, and not over the overview as its link says.
 * @param {MouseEvent} event
 */
function handleImageLinkClick(event) {
  const link = findEventTarget(event, "a[href^='#/image/']");
  if (!(link instanceof HTMLAnchorElement) || event.defaultPrevented || event.ctrlKey || event.metaKey)
    return;
  event.preventDefault();
  openImage(link.hash.split("/")[2]);
}

/** @param {KeyboardEvent} event */
function handleKeyDown(event) {
  const { key } = event;
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey) return;
  const field = findEventTarget(event, "input, select");
  if (dialog.open) {
    if (!field && (key === "ArrowLeft" || key === "ArrowRight")) openAdjacentImage(key === "ArrowRight");
    return;
  }
  const isLeavingSearch = field === searchInput && (key === "Enter" || key === "ArrowDown");
  if (field && !isLeavingSearch) {
    if (key === "Escape") field.blur();
    return;
  }
  if (isLeavingSearch) moveFocus(ARROW_DIRECTIONS.ArrowDown);
  else if (key in ARROW_DIRECTIONS) moveFocus(ARROW_DIRECTIONS[key]);
  else if (key === "/") searchInput.select();
  else if (key === "Escape") location.hash = "#/";
  else if (key === "b") document.body.classList.toggle("no-boxes");
  else if (key === "t") toggleTheme();
  else return;
  event.preventDefault();
}
