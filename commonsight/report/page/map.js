// The overview's map: a scatter plot of sampled images. Coordinates are fractions of the map's side.

/** @import { Category } from "#page/types.js" */
import { getCategoryColor, getCategoryName } from "#page/categories.js";
import { loadImageById } from "#page/data.js";
import { openImage } from "#page/dialog.js";
import { createElement, getCanvasContext } from "#page/dom.js";
import { formatNumber } from "#page/formatting.js";
import { renderTile } from "#page/grids.js";
import { state } from "#page/state.js";

/** @typedef {{ x: number, y: number, id: number, category: number | null }} MapPoint */
/** @typedef {{ x: number, y: number, text: string, halfWidth: number }} MapLabel */

const CANVAS_SIZE = 1000;
const MAX_LABELS = 200;
// With more categories than this, an unnamed one is labelled with its number alone.
const MAX_CATEGORIES_FOR_FULL_LABELS = 10;
const HOVER_RADIUS_PX = 16;

/** @param {Category[]} categoriesBySize */
export function renderMapSection(categoriesBySize) {
  const { map, groups } = state.summary;
  // The margins leave room for the labels.
  const points = map.map(([x, y, id, category]) => ({
    x: 0.08 + 0.84 * x,
    y: 0.09 + 0.85 * y,
    id,
    category,
  }));
  const canvas = drawPoints(points);
  const labels = layOutLabels(points, categoriesBySize).map(({ x, y, text }) =>
    createElement("span", { class: "map-label", style: `left: ${100 * x}%; top: ${100 * y}%` }, text),
  );
  const isSample = map.length < groups.ok.count + groups.off_topic.count;
  const subtitle = isSample
    ? `A sample of ${formatNumber(map.length)}; alike images lie together`
    : "Alike images lie together";
  return createElement(
    "section",
    {},
    createElement("h2", {}, "Map", createElement("small", {}, subtitle)),
    createElement("div", { class: "panel map" }, canvas, labels, renderTooltip(canvas, points)),
  );
}

/**
 * Return a canvas with a dot for each of `points`.
 * @param {MapPoint[]} points
 */
function drawPoints(points) {
  const canvas = createElement("canvas", {
    width: CANVAS_SIZE,
    height: CANVAS_SIZE,
    role: "img",
    "aria-label": "A map of the images, coloured by category",
  });
  const context = getCanvasContext(canvas);
  const radius = Math.min(10, 3 + 70 / Math.sqrt(points.length));
  context.globalAlpha = 0.85;
  for (const { x, y, category } of points) {
    context.fillStyle = getCategoryColor(category);
    context.beginPath();
    context.arc(x * CANVAS_SIZE, y * CANVAS_SIZE, radius, 0, 2 * Math.PI);
    context.fill();
  }
  return canvas;
}

/**
 * @param {MapPoint[]} points
 * @param {"x" | "y"} axis
 * @param {number} fraction
 */
function computeQuantile(points, axis, fraction) {
  const values = points.map((point) => point[axis]).sort((a, b) => a - b);
  return values[Math.floor(values.length * fraction)];
}

/**
 * Position a label above each category's points: at the nearest free position, or else where it overlaps
 * least.
 * @param {MapPoint[]} points
 * @param {Category[]} categoriesBySize
 */
function layOutLabels(points, categoriesBySize) {
  /** @type {MapLabel[]} */
  const labels = [];

  /** @param {MapLabel} candidate */
  function countOverlaps({ x, y, halfWidth }) {
    return labels.filter(
      (label) => Math.abs(label.x - x) < halfWidth + label.halfWidth && Math.abs(label.y - y) < 0.035,
    ).length;
  }

  for (const { category } of categoriesBySize.slice(0, MAX_LABELS)) {
    const categoryPoints = points.filter((point) => point.category === category);
    if (!categoryPoints.length) continue;
    const x = Math.max(0.1, Math.min(computeQuantile(categoryPoints, "x", 0.5), 0.9));
    const y = computeQuantile(categoryPoints, "y", 0.08);
    const isAbbreviated =
      categoriesBySize.length > MAX_CATEGORIES_FOR_FULL_LABELS && !state.categoryNames[category];
    const text = isAbbreviated ? String(category) : getCategoryName(category);
    const halfWidth = 0.01 + 0.009 * Math.min(text.length, 16);
    const candidates = [0, 1, -1, 2, -2, 3, 4].flatMap((rowOffset) =>
      [0, 1, -1].map((columnOffset) => ({
        x: x + columnOffset * halfWidth,
        y: Math.max(0.05, Math.min(y + 0.036 * rowOffset, 0.99)),
        text,
        halfWidth,
      })),
    );
    labels.push(
      candidates.reduce((best, candidate) =>
        countOverlaps(candidate) < countOverlaps(best) ? candidate : best,
      ),
    );
  }
  return labels;
}

/**
 * Return a tooltip that shows the image of the point under the pointer. A click on `canvas` opens that image.
 * @param {HTMLCanvasElement} canvas
 * @param {MapPoint[]} points
 */
function renderTooltip(canvas, points) {
  const tooltip = createElement("div");
  /** @type {MapPoint | null} */
  let hoveredPoint = null;

  /** @param {PointerEvent} event */
  async function updateTooltip({ offsetX, offsetY }) {
    /** @param {MapPoint} point */
    function measureDistance({ x, y }) {
      return Math.hypot(x * canvas.clientWidth - offsetX, y * canvas.clientHeight - offsetY);
    }

    const nearestPoint = points.reduce((a, b) => (measureDistance(a) <= measureDistance(b) ? a : b));
    const isInRange = measureDistance(nearestPoint) < HOVER_RADIUS_PX;
    if (isInRange && nearestPoint === hoveredPoint) return;
    hoveredPoint = isInRange ? nearestPoint : null;
    canvas.style.cursor = isInRange ? "pointer" : "";
    tooltip.replaceChildren();
    if (!isInRange) return;
    const image = await loadImageById(nearestPoint.id);
    if (hoveredPoint !== nearestPoint) return;
    const tile = renderTile(image);
    tile.style.left = `${offsetX + (nearestPoint.x < 0.5 ? 14 : -164)}px`;
    tile.style.top = `${offsetY + (nearestPoint.y < 0.5 ? 14 : -160)}px`;
    tooltip.replaceChildren(tile);
  }

  canvas.onpointermove = updateTooltip;
  canvas.onpointerdown = updateTooltip;
  canvas.onpointerleave = () => tooltip.replaceChildren();
  canvas.onclick = async () => {
    if (!hoveredPoint) return;
    const image = await loadImageById(hoveredPoint.id);
    openImage(image.key);
  };
  return tooltip;
}
