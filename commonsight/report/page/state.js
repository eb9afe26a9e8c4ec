// The page's mutable state. `State` in types.d.ts describes each field.

/** @import { State } from "#page/types.js" */
import { queryElement } from "#page/dom.js";

/** @type {State} */
export const state = {
  summary: JSON.parse(queryElement("#summary", HTMLScriptElement).text),
  categoryNames: window.NAMES,
  suggestedCategories: window.SUGGESTED,
  pendingImages: {},
  extensions: {},
  listRoute: "",
  listPositions: new Map(),
  imageRequest: null,
  isDialogActive: false,
  exportFormat: "yolo",
  exportAllCategories: true,
  sandboxedThresholds: null,
  review: {
    selectedKeys: new Set(),
    selectionAnchor: null,
    lastEditId: null,
    lastEditMessage: "",
    reportVersion: "",
    correctionsVersion: "",
    lastJobId: null,
    lastSync: Promise.resolve(),
    queueKeys: null,
  },
};
