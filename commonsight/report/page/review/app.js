// The review's entry point: the static report, extended with editing.

import { startApp as startReport } from "#page/app.js";
import { MissingFileError } from "#page/data.js";
import { appendChildren, createElement, queryElement, showToast } from "#page/dom.js";
import { renderBoxEditor } from "#page/review/box-editor.js";
import {
  renderCategoryToolbar,
  renderExportForm,
  renderHistoryPage,
  renderQueuePage,
  renderSearchToolbar,
  renderSimilarPage,
  renderTextSearchPage,
} from "#page/review/pages.js";
import { decorateTile, installSelection } from "#page/review/selection.js";
import { jobIndicator, pollServer, saveEdit, syncState } from "#page/review/sync.js";
import { decodeQuery, searchInput } from "#page/router.js";

const SHORTCUTS = [
  ["Space", "select"],
  ["m", "move"],
  ["k", "keep"],
  ["Delete", "drop"],
  ["Ctrl-Z", "undo"],
];

/** Add the review's controls, display the page that the URL names, and start polling the server. */
export function startApp() {
  searchInput.placeholder = "Search";
  queryElement("nav", HTMLElement).after(jobIndicator);
  appendChildren(
    queryElement("footer", HTMLElement),
    SHORTCUTS.map(([key, action]) => [createElement("kbd", {}, key), ` ${action}`]),
  );
  installSelection();
  startReport({
    navigationLinks: [
      ["queue", "Queue"],
      ["history", "History"],
    ],
    pages: {
      queue: renderQueuePage,
      history: renderHistoryPage,
      similar: renderSimilarPage,
      words: (...segments) => renderTextSearchPage(decodeQuery(segments)),
    },
    decorateTile,
    renderSearchToolbar,
    renderCategoryToolbar,
    renderExportForm,
    renderBoxEditor,
    renameCategory: (category, name) => saveEdit("name", { category, name }),
    // A file is missing if a run has replaced the report. The new summary names the new files.
    handleError: (error) => (error instanceof MissingFileError ? syncState() : showToast(error.message)),
  });
  pollServer();
}
