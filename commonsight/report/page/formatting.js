// Formatting of numbers, paths and shell commands.

/** @param {number} value */
export function formatNumber(value) {
  return value.toLocaleString("en");
}

/**
 * Return `count` followed by the noun's `singular` or `plural` form.
 * @param {number} count
 * @param {string} singular
 */
export function formatCount(count, singular, plural = `${singular}s`) {
  return `${formatNumber(count)} ${count === 1 ? singular : plural}`;
}

/** @param {string} path */
export function getFileName(path) {
  return path.split(/[\\/]/).findLast(Boolean) ?? path;
}

/**
 * Quote `text` as one argument for the shell of the browser's system, by the same rules as base/paths.py.
 * @param {string} text
 */
export function quoteShellArgument(text) {
  if (/^[\w./:-]+$/.test(text)) return text;
  if (!navigator.userAgent.includes("Windows")) return `'${text.replaceAll("'", "'\\''")}'`;
  return /[$`"%!“”„]/.test(text) ? `'${text.replace(/['‘’‚‛]/g, "$&$&")}'` : `"${text}"`;
}
