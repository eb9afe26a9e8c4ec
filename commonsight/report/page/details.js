// The body of the image dialog: an image's properties, and the evidence for its category.

/** @import { Child, ImageRow } from "#page/types.js" */
import { getCategoryColor, getCategoryName, renderDot } from "#page/categories.js";
import { iterateRelatedImages, loadImageById, loadImageByKey, loadPredictions } from "#page/data.js";
import { createElement } from "#page/dom.js";
import { formatCount, formatNumber, getFileName } from "#page/formatting.js";
import { renderPaginatedGrid, renderTile } from "#page/grids.js";
import { renderMaskOverlay, renderMatchPair, renderRewardOverlay } from "#page/overlays.js";
import { state } from "#page/state.js";
import { getLikelyObjects, renderThumbnail } from "#page/thumbnails.js";

/**
 * @param {Child} content
 * @param {Child[]} caption
 */
function renderFigure(content, ...caption) {
  return createElement("figure", {}, content, createElement("figcaption", {}, caption));
}

/** @param {ImageRow} image */
function renderImageLink(image) {
  return createElement("a", { href: `#/image/${image.key}` }, getFileName(image.path));
}

/** @param {number} category */
function renderCategoryLink(category) {
  return createElement(
    "a",
    { href: `#/category/${category}` },
    renderDot(getCategoryColor(category)),
    getCategoryName(category),
  );
}

/** @param {ImageRow} image */
export async function renderProperties(image) {
  const list = createElement("dl");

  /**
   * @param {string} name
   * @param {Child} value
   */
  function addProperty(name, value) {
    list.append(createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value)));
  }

  const [mainObject, ...secondaryObjects] = image.objects;
  if (image.status !== "ok") addProperty("Status", image.status.replace("_", "-"));
  if (image.reason) addProperty("Reason", image.reason);
  if (image.original != null)
    addProperty("The copy that was kept", renderImageLink(await loadImageById(image.original)));
  if (image.flags) addProperty("Flags", image.flags);
  if (image.category != null) addProperty("Category", renderCategoryLink(image.category));
  else if (image.nearest != null) addProperty("Nearest category", renderCategoryLink(image.nearest));
  if (image.rank != null) addProperty("Rank", formatNumber(image.rank));
  if (image.score != null) addProperty("Score", image.score.toFixed(3));
  if (image.width) addProperty("Size", `${image.width} × ${image.height}`);
  if (mainObject) addProperty("Box", mainObject.slice(0, 4).join(", "));
  if (image.angle != null) addProperty("Angle", `${Math.round(image.angle)}°`);
  for (const [, , , , category, score] of secondaryObjects) {
    addProperty("Other object", [
      category == null ? "No category" : renderCategoryLink(category),
      ` · ${score.toFixed(2)}`,
    ]);
  }
  return list;
}

/**
 * Render the objects, mask, reward map, related images and exemplar matches of a readable `image`.
 * @param {ImageRow} image
 */
export async function renderEvidence(image) {
  const predictions = await loadPredictions(image);
  const exemplars = await Promise.all(predictions.matches.map(([key]) => loadImageByKey(key)));
  const matchFigures = predictions.matches.flatMap(([, pointPairs], index) => {
    const exemplar = exemplars[index];
    return exemplar
      ? [renderFigure(renderMatchPair(image, exemplar, pointPairs), "With ", renderImageLink(exemplar))]
      : [];
  });
  const objectCount = getLikelyObjects(image).length;
  return [
    createElement(
      "div",
      { class: "figures" },
      renderFigure(
        renderThumbnail(image),
        createElement("b", {}, formatCount(objectCount, "object")),
        objectCount > 1 && ". The main one has the solid box.",
      ),
      renderFigure(
        renderThumbnail(image, () => renderMaskOverlay(image, predictions)),
        createElement("b", {}, "Object mask"),
        ". What the model takes for the object.",
      ),
      predictions.rewarded &&
        renderFigure(
          renderThumbnail(image, () => renderRewardOverlay(image, predictions)),
          createElement("b", {}, "Reward"),
          ". Bright where patches match the exemplars.",
        ),
    ),
    image.kin != null && [
      createElement("h2", {}, image.kin < state.summary.kin.families ? "Its family" : "Its copies"),
      renderPaginatedGrid(iterateRelatedImages(image.kin), renderTile, {
        batchSize: 10,
        loadsOnScroll: false,
      }),
    ],
    image.original == null &&
      matchFigures.length > 0 && [
        createElement("h2", {}, "Matches to its exemplars"),
        createElement("div", { class: "figures" }, matchFigures),
      ],
  ];
}
