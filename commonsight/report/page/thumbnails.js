// Thumbnails as SVG elements, whose coordinates are the pixels of the full-size image.

/** @import { Attributes, Child, DetectedObject, ImageRow } from "#page/types.js" */
import { getCategoryStyle } from "#page/categories.js";
import { loadThumbnailUrl } from "#page/data.js";
import { appendChildren, callWhenVisible, createSvgElement } from "#page/dom.js";
import { state } from "#page/state.js";

/**
 * Return the size of `image`, which is 0 × 0 if it is unreadable.
 * @param {ImageRow} image
 */
export function getImageSize(image) {
  return { width: image.width ?? 0, height: image.height ?? 0 };
}

/** @param {DetectedObject} object */
export function getObjectCategory(object) {
  const [, , , , category] = object;
  return category;
}

/**
 * Return the objects of `image` that are exported by default: the main one, and others that score highly.
 * @param {ImageRow} image
 */
export function getLikelyObjects(image) {
  return image.objects.filter(
    ([, , , , category, score], index) =>
      index === 0 || (category != null && score >= state.summary.likelyObject),
  );
}

/**
 * Return an SVG `image` element that loads the thumbnail. `bounds` overrides its position and size.
 * @param {ImageRow} image
 * @param {Attributes} bounds
 */
export function renderBitmap(image, bounds = {}) {
  const element = createSvgElement("image", {
    ...getImageSize(image),
    preserveAspectRatio: "none",
    ...bounds,
  });
  loadThumbnailUrl(image).then((url) => element.setAttribute("href", url));
  return element;
}

/**
 * Return an `svg` element that calls `renderContent` when it comes near the viewport.
 * @param {number[]} viewBox
 * @param {() => Child} renderContent
 */
export function renderLazySvg(viewBox, renderContent, className = "thumbnail") {
  const svg = createSvgElement("svg", { class: className, viewBox: viewBox.join(" "), "aria-hidden": true });
  callWhenVisible(svg, () => appendChildren(svg, renderContent()));
  return svg;
}

/** @param {DetectedObject[]} objects */
function renderBoxes(objects) {
  return objects.map(([x0, y0, x1, y1, category], index) => {
    const bounds = { x: x0, y: y0, width: x1 - x0, height: y1 - y0 };
    const secondaryClass =
      category === getObjectCategory(objects[0]) ? "secondary" : "secondary other-category";
    return createSvgElement(
      "g",
      { class: index > 0 && secondaryClass, style: getCategoryStyle(category) },
      createSvgElement("rect", { class: "outline", ...bounds }),
      createSvgElement("rect", { class: "box", ...bounds }),
    );
  });
}

/**
 * Return the whole `image` under an overlay, which by default is the boxes of its likely objects.
 * @param {ImageRow} image
 * @param {() => Child} renderOverlay
 */
export function renderThumbnail(image, renderOverlay = () => renderBoxes(getLikelyObjects(image))) {
  const { width, height } = getImageSize(image);
  return renderLazySvg([0, 0, width, height], () => [renderBitmap(image), renderOverlay()]);
}

/**
 * Return a square crop around the main object. It stays inside `image`, unless that would truncate a long
 * object.
 * @param {ImageRow} image
 */
export function renderCrop(image) {
  const { width, height } = getImageSize(image);
  const [x0, y0, x1, y1] = image.objects[0] ?? [0, 0, width, height];
  const objectLength = Math.max(x1 - x0, y1 - y0);
  const shorterSide = Math.min(width, height);
  const cropSize =
    objectLength > 1.4 * shorterSide ? objectLength : Math.min(1.08 * objectLength, shorterSide);

  /**
   * @param {number} center
   * @param {number} imageLength
   */
  function computeOffset(center, imageLength) {
    if (cropSize > imageLength) return (imageLength - cropSize) / 2;
    return Math.max(0, Math.min(center - cropSize / 2, imageLength - cropSize));
  }

  const viewBox = [
    computeOffset((x0 + x1) / 2, width),
    computeOffset((y0 + y1) / 2, height),
    cropSize,
    cropSize,
  ];
  return renderLazySvg(viewBox, () => renderBitmap(image));
}
