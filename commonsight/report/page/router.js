// Hash routing. A route is `#/PAGE/SEGMENT...`, followed by `?KEY` if an image is open over that list.
// `#/image/KEY` opens an image over the overview.

/** @import { PageRenderer } from "#page/types.js" */
import { STATUS_STYLES, STATUSES } from "#page/categories.js";
import { hideImage, showImage } from "#page/dialog.js";
import { cancelVisibilityCallbacks, createElement, queryElement } from "#page/dom.js";
import { setMinItemCount } from "#page/grids.js";
import {
  renderCategoryPage,
  renderClassPage,
  renderFamiliesPage,
  renderIssuesPage,
  renderMovedImagesPage,
  renderNewImagesPage,
  renderSearchPage,
  renderStatusPage,
} from "#page/lists.js";
import { renderOverviewPage } from "#page/overview.js";
import { state } from "#page/state.js";

export const searchInput = queryElement("#search", HTMLInputElement);
const main = queryElement("main", HTMLElement);

/** @type {Record<string, PageRenderer>} */
const PAGES = {
  category: renderCategoryPage,
  class: (name) => renderClassPage(decodeURIComponent(name)),
  search: (...segments) => renderSearchPage(decodeQuery(segments)),
  new: renderNewImagesPage,
  moved: renderMovedImagesPage,
  families: renderFamiliesPage,
  issues: renderIssuesPage,
  off_topic: (group) => renderStatusPage("off_topic", group),
  duplicate: () => renderStatusPage("duplicate"),
  unreadable: () => renderStatusPage("unreadable"),
};

/**
 * Return the text that a route's `segments` encode. It may contain slashes.
 * @param {string[]} segments
 */
export function decodeQuery(segments) {
  return decodeURIComponent(segments.join("/"));
}

/** Display the list and the image that the URL names. */
export function applyRoute() {
  const [hashPath, imageKey] = location.hash.replace(/^#\/image\//, "#/?").split("?");
  const listRoute = hashPath || "#/";
  if (listRoute !== state.listRoute) showList(listRoute);
  if (imageKey) showImage(imageKey);
  else hideImage();
}

/** Render the current list again, at the same scroll position. */
export function refreshList() {
  showList(state.listRoute);
}

/**
 * Render the list at `route`, and restore its length and scroll position if the user has been there before.
 * @param {string} route
 */
function showList(route) {
  const previousItemCount = main.querySelector(".paginated")?.children.length ?? 0;
  state.listPositions.set(state.listRoute, { scrollTop: scrollY, itemCount: previousItemCount });
  state.listRoute = route;

  const [, page = "", ...segments] = route.split("/");
  if (document.activeElement !== searchInput)
    searchInput.value = page === "search" ? decodeQuery(segments) : "";
  updateNavigation(page);
  // An image that is open or loading may still have figures to render.
  if (!state.imageRequest) cancelVisibilityCallbacks();

  const { scrollTop, itemCount } = state.listPositions.get(route) ?? { scrollTop: 0, itemCount: 0 };
  const pages = { ...PAGES, ...state.extensions.pages };
  const content = Object.hasOwn(pages, page) ? pages[page](...segments) : renderOverviewPage();
  // The items load later, so reserve the height that the scroll position needs.
  main.style.minHeight = scrollTop ? `${scrollTop + innerHeight}px` : "";
  main.replaceChildren(createElement("div", {}, content));
  const grid = main.querySelector(".paginated");
  if (grid) setMinItemCount(grid, itemCount);
  document.title = `${queryElement("main h1", HTMLElement).textContent} · commonsight`;
  scrollTo(0, scrollTop);
}

/**
 * Fill the navigation bar with links to the pages that have content.
 * @param {string} currentPage
 */
function updateNavigation(currentPage) {
  const { news: changes, groups, kin: relatedGroups, issues } = state.summary;
  const links = [["", "Overview"], ...(state.extensions.navigationLinks ?? [])];
  if (changes.count > 0) links.push(["new", "New"]);
  if (changes.moved > 0) links.push(["moved", "Moved"]);
  for (const status of STATUSES) {
    if (status !== "ok" && groups[status].count > 0) links.push([status, STATUS_STYLES[status].title]);
  }
  if (relatedGroups.families > 0) links.push(["families", "Families"]);
  if (issues) links.push(["issues", "Audit"]);
  queryElement("nav", HTMLElement).replaceChildren(
    ...links.map(([page, title]) =>
      createElement("a", { href: `#/${page}`, "aria-current": page === currentPage && "page" }, title),
    ),
  );
}
