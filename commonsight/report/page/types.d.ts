// The shapes of the report's data files and of the review's requests. Only the type checker reads this file.

/** x0, y0, x1, y1, in the pixels of the full-size image. */
export type Corners = [number, number, number, number];
export type DetectedObject = [...corners: Corners, category: number | null, score: number];
export type Status = "ok" | "off_topic" | "duplicate" | "unreadable";

/** One row of the image table, from `report/pages.py`. An image's id is its row number. */
export interface ImageRow {
  /** Identifies the image in URLs. Unlike the id, it is stable from run to run. */
  key: string;
  path: string;
  /** The absolute path of the image's directory, or null if `path` is absolute. */
  folder: string | null;
  status: Status;
  category: number | null;
  nearest: number | null;
  subcategory: number | null;
  score: number | null;
  rank: number | null;
  angle: number | null;
  reason: string | null;
  flags: string | null;
  /** The run that added the image. */
  added: number | null;
  /** The last run that changed its category. */
  recategorised: number | null;
  corrected: boolean | null;
  width: number | null;
  height: number | null;
  /** The data file with its thumbnail, or null if the image is unreadable. */
  thumbnails: string | null;
  /** The data file with its patch predictions, or null if the image is unreadable. */
  findings: string | null;
  /** The image's key within those two files. */
  slot: number | null;
  /** For a duplicate, the id of the image that it duplicates. */
  original: number | null;
  /** The number of its group of related images: a family, or an image and its duplicates. */
  kin: number | null;
  /** The main object comes first. */
  objects: DetectedObject[];
}

/** From `report/packs.py`. */
export interface PatchPredictions {
  /** Both are 0 if the patches are keypoint regions. */
  grid: [rows: number, columns: number];
  /** Hexadecimal bytes for each patch: posterior, reward and instance, then x and y for a keypoint. */
  patches: string;
  rewarded: boolean;
  /** For each exemplar, its key, and hexadecimal bytes x, y, x′, y′ for each pair of matched patches. */
  matches: [key: string, pointPairs: string][];
}

/** A contiguous range of the image table. */
export interface RowRange {
  start: number;
  count: number;
}

export interface Category extends RowRange {
  category: number;
  /** The minimum score. */
  least: number;
  /** The maximum score. */
  most: number;
  /** The run that created the category. */
  added: number | null;
  /** The number of images of other categories that contain an object of this one. */
  also: number;
  histogram: number[];
}

export interface Subcategory {
  /** The subcategory's number. */
  part: number;
  count: number;
  /** The ids of its first few images. */
  best: number[];
}

/** From `report/contents.py`. */
export interface Summary {
  /** The store's URL. */
  url: string;
  count: number;
  columns: string[];
  /** The minimum score of a secondary object that is exported by default. */
  likelyObject: number;
  pageRows: number;
  /** The data files of the image table. */
  pages: string[];
  /** The data files that map keys to ids. */
  index: string[];
  groups: Record<Status, RowRange>;
  categories: Category[];
  /** The subcategories by category. Those of -1 are the groups of off-topic images. */
  parts: Record<number, Subcategory[] | undefined>;
  /** The data files of the groups of related images, and how many of the first groups are families. */
  kin: { pages: string[]; families: number };
  issues: { issue: string; count: number; file: string }[] | null;
  /** A hash of the edits that the results include. */
  corrections: string;
  map: [x: number, y: number, id: number, category: number | null][];
  /** What the last `run` changed. `newest` is the last run that added images, and `count` their number. */
  news: { run: number | null; newest: number | null; count: number; moved: number; text: string };
}

export type Child = Node | string | number | false | null | undefined | Child[];
export type Attributes = Record<
  string,
  string | number | boolean | null | undefined | ((event: Event) => unknown)
>;
/** Renders a list page from the segments of its route that follow the page's name. */
export type PageRenderer = (...segments: string[]) => Child;

/** What the review adds to the static report. */
export interface Extensions {
  pages?: Record<string, PageRenderer>;
  navigationLinks?: [page: string, title: string][];
  decorateTile?(tile: HTMLElement): void;
  renderSearchToolbar?(query: string): Child;
  renderCategoryToolbar?(category: number, subcategory: Subcategory | undefined): Child;
  renderExportForm?(getOptions: () => ExportOptions): Child;
  renderBoxEditor?(image: ImageRow): Child;
  renameCategory?(category: number, name: string): unknown;
  handleError?(error: Error): unknown;
}

export type PendingImages = Record<string, Pick<ImageRow, "category" | "objects" | "corrected">>;

export interface State {
  summary: Summary;
  categoryNames: Record<number, string | undefined>;
  /** The categories whose names a network suggested. */
  suggestedCategories: number[];
  /** By key, the user's edits that the data files do not include yet. Always empty in the static report. */
  pendingImages: PendingImages;
  extensions: Extensions;
  /** The route of the displayed list, such as `#/category/2`. */
  listRoute: string;
  /** By route, the scroll position and length of each list that the user has left. */
  listPositions: Map<string, { scrollTop: number; itemCount: number }>;
  /** The image that is displayed or loading. A load is abandoned if this object is replaced meanwhile. */
  imageRequest: { key: string } | null;
  /** True from when the page opens the dialog until it closes it, or handles the user's closing of it. */
  isDialogActive: boolean;
  exportFormat: string;
  exportAllCategories: boolean;
  /** The score thresholds as JSON, if the page has no `localStorage`. */
  sandboxedThresholds: string | null;
  review: {
    selectedKeys: Set<string>;
    /** The key of the image from which Shift-click extends the selection. */
    selectionAnchor: string | null;
    /** This tab's last edit, for Ctrl-Z. */
    lastEditId: string | null;
    lastEditMessage: string;
    reportVersion: string;
    correctionsVersion: string;
    /** The last finished job that has been reported, or null before the first poll. */
    lastJobId: number | null;
    /** The tail of the chain that runs state requests one at a time. */
    lastSync: Promise<void>;
    /** The review queue. It stays fixed while the user works through it. */
    queueKeys: Promise<string[]> | null;
  };
}

/** From `reviewing/jobs.py`. */
export interface JobStatus {
  id: number;
  title: string;
  state: "queued" | "running" | "succeeded" | "failed";
  completed: number;
  total: number;
  message: string | null;
}

export interface StateResponse {
  version: string;
  corrections: string;
  names: State["categoryNames"];
  suggested: number[];
  active_job: JobStatus | null;
  finished_jobs: JobStatus[];
  learning_error: string | null;
  pending?: PendingImages;
  summary?: Summary;
}

export interface ExportOptions {
  format: string;
  min_scores: Record<string, number>;
  category: number | null;
}

/** The requests that save an edit, by action, from `reviewing/requests.py`. */
export interface EditRequests {
  move: { keys: string[]; label: string | null };
  draw: { key: string; boxes: { corners: number[]; label: string }[]; expected_corners: number[][] };
  name: { category: number; name: string };
  merge: { categories: number[] };
  split: { category: number; subcategories: number[] | null };
  drop: { category: number };
  undo: { edit_id: string };
}

export interface Requests extends EditRequests {
  state: { version: string; corrections: string };
  history: Record<string, never>;
  queue: Record<string, never>;
  similar: { keys: string[] };
  search: { text: string };
  index: Record<string, never>;
  export: ExportOptions & { output_directory: string };
}

/** The responses by action, from `reviewing/actions.py`. */
export interface Responses extends Record<keyof EditRequests, { id?: string; summary: string }> {
  state: StateResponse;
  history: { id: string; time: string; summary: string; undone: boolean }[];
  queue: string[];
  similar: string[];
  search: string[] | null;
  index: null;
  export: null;
}

declare global {
  interface Window {
    /** Defined by `names.js`. */
    NAMES: State["categoryNames"];
    SUGGESTED: number[];
    /** Called by each data file. */
    deliver(content: unknown): void;
  }
}
