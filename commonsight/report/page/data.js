// Loads the report's data files. They are scripts, because a page on a `file:` URL cannot use `fetch`.

/** @import { ImageRow, PatchPredictions, RowRange } from "#page/types.js" */
import { createElement } from "#page/dom.js";
import { state } from "#page/state.js";

const MAX_CACHED_FILES = 200;

/**
 * A least-recently-used cache of parsed files, by name.
 * @type {Map<string, Promise<unknown>>}
 */
const fileCache = new Map();
/** @type {WeakMap<Element, unknown>} */
const scriptContents = new WeakMap();

window.deliver = (content) => {
  if (document.currentScript) scriptContents.set(document.currentScript, content);
};

/** A data file does not exist, usually because a later run has replaced the report. */
export class MissingFileError extends Error {}

/**
 * Run the data file `name`, and return the value that it passes to `deliver`.
 * @param {string} name
 * @returns {Promise<unknown>}
 */
function runDataScript(name) {
  return new Promise((resolve, reject) => {
    const script = createElement("script", { src: `data/${name}.js` });
    script.onload = () => {
      resolve(scriptContents.get(script));
      script.remove();
    };
    script.onerror = () => {
      fileCache.delete(name);
      reject(new MissingFileError(`data/${name}.js is missing.`));
      script.remove();
    };
    document.head.append(script);
  });
}

/**
 * Return the content of the data file `name`, converted by `parse`, and cache it.
 * @template T
 * @param {string} name
 * @param {(content: any) => T | Promise<T>} parse
 * @returns {Promise<T>}
 */
export function loadFile(name, parse = (content) => content) {
  const content = fileCache.get(name) ?? runDataScript(name).then(parse);
  fileCache.delete(name);
  fileCache.set(name, content);
  if (fileCache.size > MAX_CACHED_FILES) {
    const [oldestName] = fileCache.keys();
    fileCache.delete(oldestName);
  }
  return /** @type {Promise<T>} */ (content);
}

/**
 * Convert `values`, which are in the order of `summary.columns`, to an object.
 * @param {unknown[]} values
 * @returns {ImageRow}
 */
function parseImageRow(values) {
  /** @type {any} */
  const image = {};
  state.summary.columns.forEach((column, index) => {
    image[column] = values[index];
  });
  return image;
}

/**
 * @param {number} pageIndex
 * @returns {Promise<ImageRow[]>}
 */
function loadTablePage(pageIndex) {
  return loadFile(state.summary.pages[pageIndex], (rows) => rows.map(parseImageRow));
}

/**
 * Return the image whose row number in the table is `id`.
 * @param {number} id
 */
export async function loadImageById(id) {
  const images = await loadTablePage(Math.floor(id / state.summary.pageRows));
  return images[id % state.summary.pageRows];
}

/**
 * Return the image with this `key`, or null if the store has none.
 * @param {string} key
 */
export async function loadImageByKey(key) {
  const indexFiles = state.summary.index;
  const keyPrefix = parseInt(key.slice(0, 6), 16) || 0;
  /** @type {Record<string, number>} */
  const ids = await loadFile(indexFiles[keyPrefix % indexFiles.length]);
  return Object.hasOwn(ids, key) ? loadImageById(ids[key]) : null;
}

/**
 * Yield the images in `range`, from the last to the first if `isReversed`.
 * @param {RowRange} range
 */
export async function* iterateImages(range, isReversed = false) {
  for (let offset = 0; offset < range.count; offset++) {
    yield loadImageById(range.start + (isReversed ? range.count - 1 - offset : offset));
  }
}

/**
 * Scan the whole table, and yield the images that satisfy `predicate`.
 * @param {(image: ImageRow) => boolean} predicate
 */
export async function* filterImages(predicate) {
  for (const pageIndex of state.summary.pages.keys()) {
    const images = await loadTablePage(pageIndex);
    yield* images.filter(predicate);
  }
}

/**
 * Yield the members of a family, or an image and its duplicates.
 * @param {number} groupIndex
 */
export async function* iterateRelatedImages(groupIndex) {
  const { kin, pageRows } = state.summary;
  /** @type {number[][]} */
  const groups = await loadFile(kin.pages[Math.floor(groupIndex / pageRows)]);
  for (const id of groups[groupIndex % pageRows]) yield loadImageById(id);
}

/**
 * Count the images that score at least `minScore`, by binary search. `range` is sorted by descending score.
 * @param {RowRange} range
 * @param {number} minScore
 */
export async function countImagesWithMinScore(range, minScore) {
  let low = 0;
  let high = range.count;
  while (low < high) {
    const middle = (low + high) >> 1;
    const image = await loadImageById(range.start + middle);
    if ((image.score ?? 0) >= minScore) low = middle + 1;
    else high = middle;
  }
  return low;
}

/**
 * Return the entry of `image` in the pack file that its `column` names.
 * @template T
 * @param {ImageRow} image
 * @param {"thumbnails" | "findings"} column
 * @param {(content: any) => Promise<Record<number, T>>} [parse]
 */
async function loadPackEntry(image, column, parse) {
  const fileName = image[column];
  if (fileName == null || image.slot == null) throw new Error(`${image.path} has no ${column} file.`);
  const entries = await loadFile(fileName, parse);
  return entries[image.slot];
}

/** @param {ImageRow} image */
export async function loadThumbnailUrl(image) {
  return `data:image/webp;base64,${await loadPackEntry(image, "thumbnails")}`;
}

/**
 * @param {ImageRow} image
 * @returns {Promise<PatchPredictions>}
 */
export function loadPredictions(image) {
  return loadPackEntry(image, "findings", decompressJson);
}

/** @param {string} base64Text */
function decompressJson(base64Text) {
  const bytes = Uint8Array.from(atob(base64Text), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

/**
 * Decode the bytes in `hexText` as numbers from 0 to 1, in arrays of `recordLength`.
 * @param {string} hexText
 * @param {number} recordLength
 */
export function decodeRecords(hexText, recordLength) {
  const values = (hexText.match(/../g) ?? []).map((byte) => parseInt(byte, 16) / 255);
  return Array.from({ length: values.length / recordLength }, (_, index) =>
    values.slice(index * recordLength, (index + 1) * recordLength),
  );
}
