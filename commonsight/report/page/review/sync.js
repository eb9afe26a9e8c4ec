// Saves edits, and keeps the page in step with the server by polling.

/** @import { EditRequests, Requests, StateResponse } from "#page/types.js" */
import { getCategoryName } from "#page/categories.js";
import { appendChildren, createElement, queryElements, showToast } from "#page/dom.js";
import { formatCount } from "#page/formatting.js";
import { getTileImage } from "#page/grids.js";
import { postAction, ServerStoppedError } from "#page/review/api.js";
import { refreshList } from "#page/router.js";
import { state } from "#page/state.js";
import { renderThumbnail } from "#page/thumbnails.js";

const POLL_INTERVAL_MS = 700;
const POLL_INTERVAL_AFTER_ERROR_MS = 3000;

export const jobIndicator = createElement("output", { id: "job-status" });

/**
 * Post an edit, and report it as saved only after the server has stored it. Throw if it is not saved.
 * @template {keyof EditRequests} Action
 * @param {Action} action
 * @param {Requests[Action]} request
 */
export async function saveEdit(action, request) {
  jobIndicator.textContent = "Saving…";
  const { id, summary } = await postAction(action, request).catch((error) => {
    jobIndicator.textContent = "";
    throw new Error(`Not saved: ${error.message}`);
  });
  state.review.lastEditId = action === "undo" ? null : (id ?? null);
  state.review.lastEditMessage = `${summary}. Saved. `;
  showToast(state.review.lastEditMessage, renderUndoButton());
  // The edit is saved even if this fails. The next poll repeats the request, and reports the error.
  await syncState().catch(() => {});
}

/** Undo this tab's last edit, if it has one. */
export async function undoLastEdit() {
  if (state.review.lastEditId) await saveEdit("undo", { edit_id: state.review.lastEditId });
}

function renderUndoButton() {
  return state.review.lastEditId && createElement("button", { onclick: undoLastEdit }, "Undo");
}

/** Fetch the server's state and apply it. Calls run one at a time, so responses are applied in order. */
export function syncState() {
  const { review } = state;
  review.lastSync = review.lastSync.then(fetchAndApplyState, fetchAndApplyState);
  return review.lastSync;
}

/** Call `syncState` now and at intervals, until the server stops. */
export async function pollServer() {
  try {
    await syncState();
    setTimeout(pollServer, POLL_INTERVAL_MS);
  } catch (error) {
    showToast(error instanceof Error ? error.message : String(error));
    if (!(error instanceof ServerStoppedError)) setTimeout(pollServer, POLL_INTERVAL_AFTER_ERROR_MS);
  }
}

/**
 * @param {unknown} left
 * @param {unknown} right
 */
function isEqualJson(left, right) {
  return JSON.stringify(left) === JSON.stringify(right);
}

async function fetchAndApplyState() {
  const { review } = state;
  const response = await postAction("state", {
    version: review.reportVersion,
    corrections: review.correctionsVersion,
  });
  const hasNewNames = !isEqualJson(
    [response.names, response.suggested],
    [state.categoryNames, state.suggestedCategories],
  );
  const newSummary =
    response.summary && !isEqualJson(response.summary, state.summary) ? response.summary : null;
  state.summary = newSummary ?? state.summary;
  state.categoryNames = response.names;
  state.suggestedCategories = response.suggested;
  state.pendingImages = response.pending ?? state.pendingImages;
  review.reportVersion = response.version;
  review.correctionsVersion = response.corrections;

  if (newSummary || hasNewNames) refreshList();
  else if (response.pending) queryElements("main a.tile").forEach(showPendingEdit);
  if (newSummary?.news.moved) {
    showToast(
      `${review.lastEditMessage}${formatCount(newSummary.news.moved, "other image")} followed.`,
      createElement("a", { href: "#/moved" }, "See them"),
      renderUndoButton(),
    );
  }
  showJobStatuses(response);
}

/**
 * Show the active job or the learning error in the header, and a toast for each newly finished job.
 * @param {StateResponse} response
 */
function showJobStatuses({
  active_job: activeJob,
  finished_jobs: finishedJobs,
  learning_error: learningError,
}) {
  jobIndicator.replaceChildren();
  if (activeJob) {
    const { title, completed, total } = activeJob;
    const progressBar = createElement("progress", completed < total ? { value: completed, max: total } : {});
    appendChildren(jobIndicator, [progressBar, ` ${title}…`]);
  } else if (learningError) {
    jobIndicator.append(createElement("span", { class: "error" }, `${learningError}. Your edits are saved.`));
  }
  const { lastJobId } = state.review;
  for (const { id, message } of finishedJobs) {
    // Jobs that finished before the page's first poll are not announced.
    if (message && lastJobId != null && id > lastJobId) showToast(message);
  }
  state.review.lastJobId = finishedJobs.at(-1)?.id ?? 0;
}

/**
 * Update `tile` to show any edit of its image that the data files do not include yet.
 * @param {Element} tile
 */
export function showPendingEdit(tile) {
  const storedImage = getTileImage(tile);
  const editedImage = { ...storedImage, ...state.pendingImages[storedImage.key] };
  const isMoved = editedImage.category !== storedImage.category;
  tile.classList.toggle("moved", isMoved);
  tile.querySelector(".destination")?.remove();
  if (isMoved) {
    const destination =
      editedImage.category == null ? "Dropped" : `→ ${getCategoryName(editedImage.category)}`;
    tile.append(createElement("span", { class: "badge destination" }, destination));
  }
  if (storedImage.key in state.pendingImages)
    tile.querySelector("svg")?.replaceWith(renderThumbnail(editedImage));
}
