// Drawing, resizing, relabelling and deleting boxes. Coordinates are the pixels of the full-size image.

/** @import { ImageRow } from "#page/types.js" */
import { getCategoryName, getCategoryStyle } from "#page/categories.js";
import { createElement, createSvgElement, showToast } from "#page/dom.js";
import { BACKGROUND_LABEL, updateLabelSuggestions } from "#page/review/selection.js";
import { saveEdit } from "#page/review/sync.js";
import { state } from "#page/state.js";
import { getImageSize, getLikelyObjects, renderBitmap } from "#page/thumbnails.js";

/**
 * `corners` is x0, y0, x1, y1. `label` is sent to the server: a category's number, or a name.
 * @typedef {{ corners: number[], category: number | null, label: string }} Box
 */

// For each resize handle, the indices in `corners` of its x and y.
const HANDLES = [
  [0, 1],
  [2, 1],
  [0, 3],
  [2, 3],
];
const BOTTOM_RIGHT_HANDLE = HANDLES[3];
const MIN_BOX_SIDE = 2;
const MAX_ZOOM = 40;
const MIDDLE_BUTTON = 1;

/** @param {number | null} category */
function getCategoryLabel(category) {
  return category == null ? BACKGROUND_LABEL : String(category);
}

/** @param {Box} box */
function getDisplayName({ label, category }) {
  return category != null && label === String(category) ? getCategoryName(category) : label;
}

/**
 * Return `corners` ordered so that x0 ≤ x1 and y0 ≤ y1.
 * @param {number[]} corners
 */
function normalizeCorners([x0, y0, x1, y1]) {
  return [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
}

/**
 * Return an editor for the boxes of `image`. Each change is saved at once.
 * @param {ImageRow} image
 */
export function renderBoxEditor(image) {
  const { width, height } = getImageSize(image);
  /** @type {Box[]} */
  const boxes = getLikelyObjects(image).map(([x0, y0, x1, y1, category]) => ({
    corners: [x0, y0, x1, y1],
    category,
    label: getCategoryLabel(category),
  }));
  /** @type {Box | undefined} */
  let selectedBox = boxes[0];
  // The server rejects an edit unless these are still the image's boxes, including the unlikely ones.
  let savedCorners = image.objects.map(([x0, y0, x1, y1]) => [x0, y0, x1, y1]);
  let lastSave = Promise.resolve();
  let viewport = { x: 0, y: 0, width, height };

  const boxLayer = createSvgElement("g");
  const canvas = createSvgElement(
    "svg",
    { class: "canvas", tabindex: 0, role: "application", "aria-label": "The image and its boxes" },
    renderBitmap(image),
    createSvgElement("image", { href: `image/${image.key}`, width, height, preserveAspectRatio: "none" }),
    boxLayer,
  );
  const labelInput = createElement("input", {
    type: "text",
    list: "labels",
    "aria-label": "The box's category",
    maxlength: 100,
    onchange: relabelSelectedBox,
  });
  const deleteButton = createElement("button", { onclick: deleteSelectedBox }, "Delete the box");

  /** @param {MouseEvent} event */
  function toImagePoint(event) {
    return new DOMPoint(event.clientX, event.clientY).matrixTransform(canvas.getScreenCTM()?.inverse());
  }

  /**
   * Round `value` and clamp it to the image. An even `cornerIndex` is an x coordinate, and an odd one is y.
   * @param {number} value
   * @param {number} cornerIndex
   */
  function clampCoordinate(value, cornerIndex) {
    return Math.round(Math.max(0, Math.min(value, cornerIndex % 2 ? height : width)));
  }

  /**
   * @param {Box} box
   * @param {number} boxIndex
   */
  function renderBox(box, boxIndex) {
    // The size of a screen pixel in image coordinates, so that text and handles do not scale with the zoom.
    const pixelSize = Math.max(
      viewport.width / (canvas.clientWidth || 1000),
      viewport.height / (canvas.clientHeight || 560),
    );
    const [x0, y0, x1, y1] = normalizeCorners(box.corners);
    const bounds = { x: x0, y: y0, width: x1 - x0, height: y1 - y0 };
    const isSelected = box === selectedBox;
    return createSvgElement(
      "g",
      { class: isSelected && "selected", style: getCategoryStyle(box.category), "data-box": boxIndex },
      ["outline", "box", "drag-target"].map((className) =>
        createSvgElement("rect", { class: className, ...bounds }),
      ),
      createSvgElement(
        "text",
        {
          x: x0 + 6 * pixelSize,
          y: y0 + 17 * pixelSize,
          "font-size": 13 * pixelSize,
          "stroke-width": 3 * pixelSize,
        },
        getDisplayName(box),
      ),
      isSelected &&
        HANDLES.map(([xIndex, yIndex], handleIndex) =>
          createSvgElement("circle", {
            cx: box.corners[xIndex],
            cy: box.corners[yIndex],
            r: 6 * pixelSize,
            "data-handle": handleIndex,
          }),
        ),
    );
  }

  function updateView() {
    canvas.setAttribute("viewBox", `${viewport.x} ${viewport.y} ${viewport.width} ${viewport.height}`);
    boxLayer.replaceChildren(...boxes.map(renderBox));
    labelInput.value = selectedBox ? getDisplayName(selectedBox) : "";
    labelInput.disabled = !selectedBox;
    deleteButton.disabled = !selectedBox;
  }

  /** Queue a save of the current boxes. Saves run in order, because each expects the result of the last. */
  function saveBoxes() {
    const labelledBoxes = boxes.map(({ corners, label }) => ({ corners: [...corners], label }));
    updateView();
    lastSave = lastSave
      .then(async () => {
        await saveEdit("draw", { key: image.key, boxes: labelledBoxes, expected_corners: savedCorners });
        savedCorners = labelledBoxes.map(({ corners }) => corners);
      })
      .catch((error) => showToast(error.message));
  }

  function relabelSelectedBox() {
    const name = labelInput.value.trim();
    if (!selectedBox || !name) {
      updateView();
      return;
    }
    const entry = state.summary.categories.find(({ category }) => getCategoryName(category) === name);
    selectedBox.category = entry?.category ?? null;
    selectedBox.label = entry ? String(entry.category) : name;
    saveBoxes();
  }

  function deleteSelectedBox() {
    if (!selectedBox) return;
    boxes.splice(boxes.indexOf(selectedBox), 1);
    selectedBox = boxes[0];
    saveBoxes();
  }

  /**
   * Magnify the view by `factor`, keeping the point `center` fixed.
   * @param {number} factor
   */
  function zoomView(
    factor,
    center = { x: viewport.x + viewport.width / 2, y: viewport.y + viewport.height / 2 },
  ) {
    const visibleFraction = Math.max(1 / MAX_ZOOM, Math.min(viewport.width / factor / width, 1));
    const scale = (visibleFraction * width) / viewport.width;
    if (viewport.width * scale > width - 1) {
      viewport = { x: 0, y: 0, width, height };
    } else {
      viewport = {
        x: center.x - (center.x - viewport.x) * scale,
        y: center.y - (center.y - viewport.y) * scale,
        width: viewport.width * scale,
        height: viewport.height * scale,
      };
    }
    updateView();
  }

  /**
   * Call `onMove` with each position of the pointer that `downEvent` pressed, and `onRelease` at the end.
   * @param {PointerEvent} downEvent
   * @param {(point: DOMPoint) => void} onMove
   * @param {() => void} [onRelease]
   */
  function trackDrag(downEvent, onMove, onRelease) {
    canvas.setPointerCapture(downEvent.pointerId);
    canvas.onpointermove = (event) => {
      onMove(toImagePoint(event));
      updateView();
    };
    canvas.onpointerup = () => {
      canvas.onpointermove = null;
      canvas.onpointerup = null;
      onRelease?.();
    };
    updateView();
  }

  /**
   * Append an empty box at `point`, with the label of the selected box or else of the image.
   * @param {DOMPoint} point
   */
  function addBox({ x, y }) {
    const category = selectedBox?.category ?? image.category ?? image.nearest;
    const label = selectedBox?.category != null ? selectedBox.label : getCategoryLabel(category);
    const box = { corners: [x, y, x, y].map(clampCoordinate), category, label };
    boxes.push(box);
    return box;
  }

  /**
   * Resize `box` by its `handle`, or move it if there is none, until the pointer is released.
   * @param {PointerEvent} downEvent
   * @param {Box} box
   * @param {number[] | undefined} handle
   */
  function dragBox(downEvent, box, handle) {
    const start = toImagePoint(downEvent);
    const initialCorners = [...box.corners];
    const previousSelection = selectedBox;
    selectedBox = box;

    /** @param {DOMPoint} point */
    function updateCorners({ x, y }) {
      if (handle) {
        const [xIndex, yIndex] = handle;
        box.corners[xIndex] = clampCoordinate(x, xIndex);
        box.corners[yIndex] = clampCoordinate(y, yIndex);
      } else {
        box.corners = initialCorners.map((value, index) =>
          clampCoordinate(value + (index % 2 ? y - start.y : x - start.x), index),
        );
      }
    }

    function finishDrag() {
      box.corners = normalizeCorners(box.corners);
      const [x0, y0, x1, y1] = box.corners;
      if (Math.min(x1 - x0, y1 - y0) < MIN_BOX_SIDE) {
        // A click creates no box, and a box that is resized to nothing reverts.
        const isNewBox = initialCorners[0] === initialCorners[2];
        if (isNewBox) boxes.pop();
        box.corners = initialCorners;
        selectedBox = previousSelection;
        updateView();
      } else if (String(box.corners) === String(initialCorners)) {
        updateView();
      } else {
        saveBoxes();
      }
    }

    trackDrag(downEvent, updateCorners, finishDrag);
  }

  canvas.onpointerdown = (event) => {
    const target = /** @type {SVGElement} */ (event.target);
    const boxIndex = target.parentElement?.dataset.box;
    const handleIndex = target.dataset.handle;
    const box = boxIndex == null ? undefined : boxes[Number(boxIndex)];
    const start = toImagePoint(event);
    if (event.shiftKey || event.button === MIDDLE_BUTTON) {
      selectedBox = box ?? selectedBox;
      trackDrag(event, ({ x, y }) => {
        viewport = { ...viewport, x: viewport.x + start.x - x, y: viewport.y + start.y - y };
      });
    } else if (box) {
      dragBox(event, box, handleIndex == null ? undefined : HANDLES[Number(handleIndex)]);
    } else {
      dragBox(event, addBox(start), BOTTOM_RIGHT_HANDLE);
    }
  };
  canvas.onwheel = (event) => {
    event.preventDefault();
    zoomView(event.deltaY < 0 ? 1.25 : 0.8, toImagePoint(event));
  };
  canvas.onkeydown = ({ key }) => {
    if (key === "Delete" || key === "Backspace") deleteSelectedBox();
  };

  updateLabelSuggestions();
  new ResizeObserver(updateView).observe(canvas);
  return createElement(
    "div",
    { class: "editor" },
    createElement(
      "div",
      { class: "toolbar" },
      labelInput,
      deleteButton,
      createElement("button", { onclick: () => zoomView(1.5), "aria-label": "Zoom in" }, "+"),
      createElement("button", { onclick: () => zoomView(1 / 1.5), "aria-label": "Zoom out" }, "−"),
      createElement(
        "small",
        {},
        "Drag to draw a box, or drag its edge or corners. Scroll to zoom, and Shift-drag to pan.",
      ),
    ),
    canvas,
  );
}
