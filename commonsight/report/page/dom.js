// DOM helpers. Text enters the page only as text nodes and attribute values, and is never parsed as HTML.

/** @import { Attributes, Child } from "#page/types.js" */

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/**
 * Create an HTML element. Attributes named `on…` are event handlers. Null and false values are omitted.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  populateElement(element, attributes, children);
  return element;
}

/**
 * Create an SVG element, with the same rules as `createElement`.
 * @template {keyof SVGElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function createSvgElement(tag, attributes = {}, ...children) {
  const element = document.createElementNS(SVG_NAMESPACE, tag);
  populateElement(element, attributes, children);
  return element;
}

/**
 * @param {Element} element
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value !== false && value != null) element.setAttribute(name, String(value));
  }
  appendChildren(element, children);
}

/**
 * Append `content` to `parent`, flattening arrays and omitting null and false.
 * @param {Element} parent
 * @param {Child} content
 */
export function appendChildren(parent, content) {
  if (Array.isArray(content)) {
    for (const child of content) appendChildren(parent, child);
  } else if (content !== false && content != null) {
    parent.append(typeof content === "number" ? String(content) : content);
  }
}

/**
 * Return the first element that matches `selector`. Throw unless it is an instance of `elementClass`.
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} elementClass
 */
export function queryElement(selector, elementClass) {
  const element = document.querySelector(selector);
  if (!(element instanceof elementClass)) throw new Error(`No ${elementClass.name} matches ${selector}.`);
  return element;
}

/**
 * Return the HTML elements that match `selector`.
 * @param {string} selector
 */
export function queryElements(selector) {
  return [...document.querySelectorAll(selector)].filter((element) => element instanceof HTMLElement);
}

/**
 * Return the target of `event`, or its closest ancestor, that matches `selector`.
 * @param {Event} event
 * @param {string} selector
 */
export function findEventTarget(event, selector) {
  const element = event.target instanceof Element ? event.target.closest(selector) : null;
  return element instanceof HTMLElement ? element : null;
}

/** @param {HTMLCanvasElement} canvas */
export function getCanvasContext(canvas) {
  const context = canvas.getContext("2d");
  if (!context) throw new Error("The browser has no 2D canvas.");
  return context;
}

/**
 * Show `content` at the bottom of the window, replacing any previous toast.
 * @param {Child[]} content
 */
export function showToast(...content) {
  document.querySelector(".toast")?.remove();
  const dismissButton = createElement("button", { "aria-label": "Dismiss" }, "✕");
  const toast = createElement(
    "div",
    { class: "toast", role: "alert", popover: "manual" },
    content,
    dismissButton,
  );
  dismissButton.onclick = () => toast.remove();
  // Everything outside an open modal dialog is inert.
  (document.querySelector("dialog[open]") ?? document.body).append(toast);
  toast.showPopover();
}

/** @type {WeakMap<Element, () => unknown>} */
const visibilityCallbacks = new WeakMap();
const visibilityObserver = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (!isIntersecting) continue;
      visibilityObserver.unobserve(target);
      visibilityCallbacks.get(target)?.();
    }
  },
  { rootMargin: "250px" },
);

/**
 * Call `callback` once, when `element` comes near the viewport.
 * @param {Element} element
 * @param {() => unknown} callback
 */
export function callWhenVisible(element, callback) {
  visibilityCallbacks.set(element, callback);
  visibilityObserver.observe(element);
}

/** Cancel every pending `callWhenVisible`, so that elements that were never seen can be garbage-collected. */
export function cancelVisibilityCallbacks() {
  visibilityObserver.disconnect();
}
