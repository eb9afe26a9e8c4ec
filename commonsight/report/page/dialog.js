// The modal dialog that shows one image over a list, and its entry in the browser's history.
//
// Loading an image is asynchronous, and so is the dialog's `close` event. The user can navigate during
// either, so each checks `state` to learn whether it is stale.

import { loadImageByKey } from "#page/data.js";
import { renderEvidence, renderProperties } from "#page/details.js";
import { createElement, queryElement, queryElements, showToast } from "#page/dom.js";
import { getFileName } from "#page/formatting.js";
import { getTileImage } from "#page/grids.js";
import { state } from "#page/state.js";

export const dialog = queryElement("dialog", HTMLDialogElement);

/**
 * Return the tile of the image with this `key` in the list behind the dialog, if it has one.
 * @param {string | undefined} key
 */
function findTile(key) {
  return queryElements("main .grid .tile").find((tile) => getTileImage(tile).key === key);
}

/**
 * Navigate to the image with this `key`. Consecutive images share a history entry, so Back returns to the
 * list.
 * @param {string} key
 */
export function openImage(key) {
  const url = `${state.listRoute}?${key}`;
  if (state.imageRequest) history.replaceState(history.state, "", url);
  else history.pushState({ isOpenedFromList: true }, "", url);
  showImage(key);
}

/**
 * Open the image after or before the current one in the list behind the dialog.
 * @param {boolean} isForward
 */
export function openAdjacentImage(isForward) {
  const currentTile = findTile(state.imageRequest?.key);
  const tile = isForward ? currentTile?.nextElementSibling : currentTile?.previousElementSibling;
  if (!tile) return;
  tile.scrollIntoView({ block: "nearest" });
  openImage(getTileImage(tile).key);
}

/**
 * Load the image with this `key` and show it, unless the user navigates or closes the dialog meanwhile.
 * @param {string} key
 */
export async function showImage(key) {
  const request = { key };
  state.imageRequest = request;

  function isStale() {
    const isCloseEventPending = state.isDialogActive && !dialog.open;
    return state.imageRequest !== request || isCloseEventPending;
  }

  const storedImage = await loadImageByKey(key);
  if (isStale()) return;
  if (!storedImage) {
    showToast("That image is not in the store any more.");
    return;
  }
  const image = { ...storedImage, ...state.pendingImages[key] };
  const properties = await renderProperties(image);
  const evidence = image.findings && (await renderEvidence(image));
  if (isStale()) return;

  const tile = findTile(key);
  const heading = createElement(
    "h1",
    { tabindex: -1, autofocus: true, style: "outline: none" },
    getFileName(image.path),
  );
  dialog.replaceChildren(
    createElement(
      "div",
      {},
      createElement(
        "div",
        { class: "title-bar" },
        heading,
        createElement(
          "button",
          {
            "aria-label": "Previous",
            disabled: !tile?.previousElementSibling,
            onclick: () => openAdjacentImage(false),
          },
          "←",
        ),
        createElement(
          "button",
          {
            "aria-label": "Next",
            disabled: !tile?.nextElementSibling,
            onclick: () => openAdjacentImage(true),
          },
          "→",
        ),
        createElement("button", { "aria-label": "Close", onclick: () => dialog.close() }, "✕"),
      ),
      createElement("p", {}, image.path),
      image.findings && state.extensions.renderBoxEditor?.(image),
      properties,
      evidence,
    ),
  );
  state.isDialogActive = true;
  if (!dialog.open) dialog.showModal();
  heading.focus();
}

/** Close the dialog, and abandon any image that is loading. The history is not changed. */
export function hideImage() {
  const tile = state.isDialogActive ? findTile(state.imageRequest?.key) : undefined;
  state.imageRequest = null;
  state.isDialogActive = false;
  dialog.close();
  tile?.focus();
}

/** If the user closed the dialog, remove the image from the URL. Ignore the event that `hideImage` causes. */
function handleClose() {
  if (dialog.open || !state.isDialogActive) return;
  hideImage();
  const isImageRoute = /\?|^#\/image\//.test(location.hash);
  if (!isImageRoute) return;
  if (history.state?.isOpenedFromList) history.back();
  else history.replaceState(null, "", state.listRoute);
}

export function installDialogListeners() {
  dialog.addEventListener("close", handleClose);
  dialog.addEventListener("click", (event) => {
    const isBackdropClick = event.target === dialog;
    if (isBackdropClick) dialog.close();
  });
}
