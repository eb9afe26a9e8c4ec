// The user's score thresholds, and the `export` command that applies them. The interface calls a threshold
// a "cut". The images and boxes that are not faded are exactly those that the command exports.

/** @import { Category } from "#page/types.js" */
import { getCategoryStyle } from "#page/categories.js";
import { countImagesWithMinScore } from "#page/data.js";
import { createElement } from "#page/dom.js";
import { formatCount, formatNumber, quoteShellArgument } from "#page/formatting.js";
import { getTileImage } from "#page/grids.js";
import { state } from "#page/state.js";

const EXPORT_FORMATS = ["yolo", "coco", "voc", "folders", "parquet"];
const SLIDER_STEPS_PER_UNIT = 1000;
const COPIED_LABEL_DURATION_MS = 1500;
// Prefect's server shows the page in a sandbox, where `localStorage` throws.
const IS_SANDBOXED = origin === "null" && location.protocol !== "file:";

function getStorageKey() {
  return `commonsight cuts ${state.summary.url}`;
}

/** Return the thresholds by category, without those of categories that no longer exist. */
function readThresholds() {
  const json = IS_SANDBOXED ? state.sandboxedThresholds : localStorage.getItem(getStorageKey());
  /** @type {[category: number, minScore: number][]} */
  const entries = JSON.parse(json ?? "[]");
  return new Map(
    entries.filter(([category]) => state.summary.categories.some((entry) => entry.category === category)),
  );
}

/** @param {Map<number, number>} thresholds */
function writeThresholds(thresholds) {
  const json = JSON.stringify([...thresholds]);
  if (IS_SANDBOXED) state.sandboxedThresholds = json;
  else localStorage.setItem(getStorageKey(), json);
}

/** Update the displayed threshold panel whenever another tab changes the thresholds. */
export function watchThresholds() {
  addEventListener("storage", () =>
    document.querySelector(".threshold-panel")?.dispatchEvent(new Event("refresh")),
  );
}

/**
 * On the page of `category`, fade `tile` or hide its boxes if the selected export excludes them.
 * @param {Element} tile
 * @param {number} category
 */
export function markIfExcluded(tile, category) {
  const image = getTileImage(tile);
  const minScore = readThresholds().get(image.category ?? -1) ?? 0;
  const isOutOfScope = !state.exportAllCategories && image.category !== category;
  tile.classList.toggle("excluded", (image.score ?? 0) < minScore || isOutOfScope);
  tile.classList.toggle("single-category", !state.exportAllCategories);
}

/**
 * Return the options of the export that is selected on the page of `category`.
 * @param {number} category
 */
function getExportOptions(category) {
  return {
    format: state.exportFormat,
    min_scores: Object.fromEntries(listExportedThresholds(category)),
    category: state.exportAllCategories ? null : category,
  };
}

/** @param {number} pageCategory */
function listExportedThresholds(pageCategory) {
  return [...readThresholds()].filter(([category]) => state.exportAllCategories || category === pageCategory);
}

/** @param {number} pageCategory */
function formatExportCommand(pageCategory) {
  const words = [
    `commonsight export ${quoteShellArgument(state.summary.url)} --format ${state.exportFormat} --out dataset`,
  ];
  if (!state.exportAllCategories) words.push(`--category ${pageCategory}`);
  for (const [category, minScore] of listExportedThresholds(pageCategory))
    words.push(`--min-score ${category}=${minScore}`);
  return words.join(" ");
}

/**
 * @param {number} category
 * @param {string} name
 */
function formatNameCommand(category, name) {
  const separator = name.startsWith("-") ? "-- " : "";
  return `commonsight name ${quoteShellArgument(state.summary.url)} ${category} ${separator}${quoteShellArgument(name)}`;
}

/**
 * Return a `row` with a `label` and a Copy button, and the `code` element in it that holds the command.
 * @param {string} id
 * @param {string} label
 */
function renderCommandRow(id, label) {
  const code = createElement("code", { id });
  const button = createElement("button", { onclick: copyCommand }, "Copy");

  async function copyCommand() {
    getSelection()?.selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(code.textContent);
    } catch {
      return; // The clipboard is unavailable. The command stays selected, for the user to copy.
    }
    button.textContent = "Copied";
    setTimeout(() => {
      button.textContent = "Copy";
    }, COPIED_LABEL_DURATION_MS);
  }

  return {
    code,
    row: createElement("div", { class: "command" }, createElement("small", {}, label), code, button),
  };
}

/**
 * @param {string} label
 * @param {boolean} exportAllCategories
 * @param {() => unknown} onChange
 */
function renderScopeOption(label, exportAllCategories, onChange) {
  const radio = createElement("input", {
    type: "radio",
    name: "scope",
    checked: state.exportAllCategories === exportAllCategories,
  });
  radio.onchange = () => {
    state.exportAllCategories = exportAllCategories;
    onChange();
  };
  return createElement("label", {}, radio, label);
}

/**
 * Return the score slider of a category, with the commands that name and export it.
 * @param {Category} entry
 * @param {() => void} onChange called whenever the selected export may have changed
 */
export function renderThresholdPanel(entry, onChange) {
  const { category, least: minScore, most: maxScore, histogram } = entry;
  const sliderMin = Math.floor(minScore * SLIDER_STEPS_PER_UNIT) / SLIDER_STEPS_PER_UNIT;
  const sliderMax = Math.floor(maxScore * SLIDER_STEPS_PER_UNIT) / SLIDER_STEPS_PER_UNIT;
  const slider = createElement("input", {
    type: "range",
    min: sliderMin,
    max: sliderMax,
    step: 1 / SLIDER_STEPS_PER_UNIT,
    "aria-label": "Least score",
    oninput: saveThreshold,
  });
  const nameInput = createElement("input", {
    type: "text",
    placeholder: "What is it?",
    value: state.categoryNames[category],
    maxlength: 100,
    oninput: refreshPanel,
  });
  nameInput.onchange = () => state.extensions.renameCategory?.(category, nameInput.value);
  const formatSelect = createElement(
    "select",
    { onchange: selectFormat },
    EXPORT_FORMATS.map((format) =>
      createElement("option", { selected: format === state.exportFormat }, format),
    ),
  );
  const bars = histogram.map((count) => {
    const heightPercent = count === 0 ? 0 : 4 + 96 * Math.sqrt(count / Math.max(...histogram));
    return createElement("span", { style: `height: ${heightPercent}%` });
  });
  const thresholdLabel = createElement("b");
  const countOutput = createElement("output", { id: "included-count" });
  const nameCommand = renderCommandRow("name-command", "To name it");
  const exportCommand = renderCommandRow("export-command", "To export");
  const clearButton = createElement("button", { onclick: clearThresholds });

  function getThreshold() {
    return readThresholds().get(category) ?? sliderMin;
  }

  function saveThreshold() {
    const thresholds = readThresholds();
    if (slider.valueAsNumber > sliderMin) thresholds.set(category, slider.valueAsNumber);
    else thresholds.delete(category);
    writeThresholds(thresholds);
    refreshPanel();
  }

  function clearThresholds() {
    writeThresholds(new Map());
    refreshPanel();
  }

  function selectFormat() {
    state.exportFormat = formatSelect.value;
    refreshPanel();
  }

  async function refreshPanel() {
    const threshold = getThreshold();
    slider.value = String(threshold);
    thresholdLabel.textContent = threshold.toFixed(3);
    bars.forEach((bar, index) => {
      const upperBound = minScore + ((maxScore - minScore) * (index + 1)) / bars.length;
      bar.classList.toggle("excluded", upperBound < threshold);
    });
    const isNameUnchanged = nameInput.value.trim() === (state.categoryNames[category] ?? "");
    nameCommand.row.hidden = Boolean(state.extensions.renameCategory) || isNameUnchanged;
    nameCommand.code.textContent = formatNameCommand(category, nameInput.value);
    exportCommand.code.textContent = formatExportCommand(category);
    const thresholdCount = readThresholds().size;
    clearButton.hidden = thresholdCount === 0;
    clearButton.textContent = `Clear ${formatCount(thresholdCount, "cut")}`;
    onChange();
    const includedCount = await countImagesWithMinScore(entry, threshold);
    // The slider may have moved during the search.
    if (threshold === getThreshold())
      countOutput.textContent = `keeps ${formatNumber(includedCount)} of ${formatNumber(entry.count)}`;
  }

  const panel = createElement(
    "div",
    { class: "panel threshold-panel", style: getCategoryStyle(category), onrefresh: refreshPanel },
    createElement(
      "div",
      {},
      createElement("label", {}, createElement("span", {}, "A cut at score ", thresholdLabel), countOutput),
      createElement("div", { class: "histogram", "aria-hidden": true }, bars),
      slider,
    ),
    createElement(
      "div",
      {},
      createElement(
        "div",
        { class: "fields" },
        createElement("label", {}, "Name", nameInput),
        createElement("label", {}, "Export as", formatSelect),
      ),
      createElement(
        "div",
        { class: "scopes" },
        renderScopeOption("All categories, with your cuts", true, refreshPanel),
        renderScopeOption("Only this category", false, refreshPanel),
        clearButton,
      ),
      nameCommand.row,
      state.extensions.renderExportForm?.(() => getExportOptions(category)) ?? exportCommand.row,
    ),
  );
  refreshPanel();
  return panel;
}
