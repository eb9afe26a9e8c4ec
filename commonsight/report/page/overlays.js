// Plots of an image's patch predictions: the object mask, the reward map, and the matches to an exemplar.

/** @import { ImageRow, PatchPredictions } from "#page/types.js" */
import { getCategoryColor } from "#page/categories.js";
import { decodeRecords } from "#page/data.js";
import { createElement, createSvgElement, getCanvasContext } from "#page/dom.js";
import {
  getImageSize,
  getLikelyObjects,
  getObjectCategory,
  renderBitmap,
  renderLazySvg,
} from "#page/thumbnails.js";

/**
 * `objectIndex` is -1 for the background. `x` and `y` are fractions of the longer side, for keypoints only.
 * @typedef {{ posterior: number, reward: number, objectIndex: number, x: number, y: number }} Patch
 */

// RGB colours for rewards from 0 to 1.
const COLOR_MAP = [
  [20, 14, 60],
  [120, 28, 109],
  [226, 84, 58],
  [252, 230, 110],
];

/** @param {PatchPredictions} predictions */
function isGrid(predictions) {
  return predictions.grid[0] > 0;
}

/**
 * @param {PatchPredictions} predictions
 * @returns {Patch[]}
 */
function decodePatches(predictions) {
  const records = decodeRecords(predictions.patches, isGrid(predictions) ? 3 : 5);
  return records.map(([posterior, reward, instance, x = 0, y = 0]) => ({
    posterior,
    reward,
    objectIndex: Math.round(instance * 255) - 1,
    x,
    y,
  }));
}

/**
 * Return the colour for `value`, from 0 to 1, by linear interpolation in `COLOR_MAP`.
 * @param {number} value
 */
function interpolateColor(value) {
  const position = Math.min(value, 0.999) * (COLOR_MAP.length - 1);
  const lowerColor = COLOR_MAP[Math.floor(position)];
  const upperColor = COLOR_MAP[Math.floor(position) + 1];
  return `rgb(${lowerColor.map((intensity, channel) => intensity + (upperColor[channel] - intensity) * (position % 1))})`;
}

/**
 * Render a grid of patches as an interpolated bitmap, or keypoint regions as dots.
 * @param {ImageRow} image
 * @param {PatchPredictions} predictions
 * @param {(patch: Patch) => string} getColor
 * @param {(patch: Patch) => number} getOpacity
 */
function renderPatchLayer(image, predictions, getColor, getOpacity) {
  const { width, height } = getImageSize(image);
  const patches = decodePatches(predictions);
  if (!isGrid(predictions)) {
    const longerSide = Math.max(width, height);
    // The strongest patches are stored first, and are drawn last.
    const dots = patches.toReversed().map((patch) =>
      createSvgElement("circle", {
        cx: patch.x * longerSide,
        cy: patch.y * longerSide,
        r: longerSide / 80,
        fill: getColor(patch),
        opacity: getOpacity(patch),
      }),
    );
    return [createSvgElement("rect", { width, height, fill: "#0b0c1299" }), dots];
  }
  const [rowCount, columnCount] = predictions.grid;
  const canvas = createElement("canvas", { width: columnCount, height: rowCount });
  const context = getCanvasContext(canvas);
  patches.forEach((patch, index) => {
    context.fillStyle = getColor(patch);
    context.globalAlpha = getOpacity(patch);
    context.fillRect(index % columnCount, Math.floor(index / columnCount), 1, 1);
  });
  return createSvgElement("image", { href: canvas.toDataURL(), width, height, preserveAspectRatio: "none" });
}

/**
 * @param {ImageRow} image
 * @param {PatchPredictions} predictions
 */
export function renderMaskOverlay(image, predictions) {
  /** @param {Patch} patch */
  function getObjectColor(patch) {
    const object = image.objects[patch.objectIndex];
    return object ? getCategoryColor(getObjectCategory(object)) : "white";
  }

  if (!isGrid(predictions))
    return renderPatchLayer(image, predictions, getObjectColor, (patch) => patch.posterior);
  const likelyObjects = getLikelyObjects(image);
  return [
    renderPatchLayer(
      image,
      predictions,
      () => "#0b0c12",
      (patch) => 0.85 * (1 - patch.posterior),
    ),
    renderPatchLayer(image, predictions, getObjectColor, (patch) =>
      likelyObjects.includes(image.objects[patch.objectIndex]) ? 0.3 : 0,
    ),
  ];
}

/**
 * @param {ImageRow} image
 * @param {PatchPredictions} predictions
 */
export function renderRewardOverlay(image, predictions) {
  return renderPatchLayer(
    image,
    predictions,
    (patch) => interpolateColor(patch.reward),
    () => 0.78,
  );
}

/**
 * Return the bounds of `image` when it is centred in the unit square whose left edge is `left`.
 * @param {ImageRow} image
 * @param {number} left
 */
function fitInUnitSquare(image, left) {
  const size = getImageSize(image);
  const longerSide = Math.max(size.width, size.height);
  const width = size.width / longerSide;
  const height = size.height / longerSide;
  return { x: left + (1 - width) / 2, y: (1 - height) / 2, width, height };
}

/**
 * Render `image` beside `exemplar`, with a line for each of the encoded `pointPairs`.
 * @param {ImageRow} image
 * @param {ImageRow} exemplar
 * @param {string} pointPairs
 */
export function renderMatchPair(image, exemplar, pointPairs) {
  const left = fitInUnitSquare(image, 0);
  const right = fitInUnitSquare(exemplar, 1.02);

  /**
   * @param {number[]} pointPair
   * @param {number} index
   */
  function renderLine([imageX, imageY, exemplarX, exemplarY], index) {
    const line = {
      x1: left.x + imageX,
      y1: left.y + imageY,
      x2: right.x + exemplarX,
      y2: right.y + exemplarY,
    };
    const color = `oklch(0.85 0.19 ${index * 47})`;
    const marker = { r: 0.016, stroke: "#000a", "stroke-width": 0.005 };
    return createSvgElement(
      "g",
      { fill: color },
      createSvgElement("line", { ...line, stroke: color }),
      createSvgElement("circle", { cx: line.x1, cy: line.y1, ...marker }),
      createSvgElement("circle", { cx: line.x2, cy: line.y2, ...marker }),
    );
  }

  return renderLazySvg(
    [0, 0, 2.02, 1],
    () => [
      renderBitmap(image, left),
      renderBitmap(exemplar, right),
      decodeRecords(pointPairs, 4).map(renderLine),
    ],
    "thumbnail pair",
  );
}
