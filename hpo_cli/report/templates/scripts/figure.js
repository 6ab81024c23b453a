// The base class of all charts: the card, scheduled drawing, hit testing, and opening a trial by pointer or keyboard.
// A point is `[x, y]`, and a path is a list of one or more points.

const DRAW_DELAY_MS = 50;
const DRAW_SLICE_MS = 20;
const MOUSE_HIT_RADIUS_PX = 12;
const TOUCH_HIT_RADIUS_PX = 24;
const LINE_HIT_PENALTY_PX = 4;
const DRAG_THRESHOLD_PX = 5;
const TOOLTIP_OFFSET_PX = 14;
const GROUP_COLOR_COUNT = 6;

const registeredFigures = new Set();
let drawTimer;
let viewportWidth = innerWidth;

/** Draw the visible figures now and the others in time slices, so that a long page responds as fast as a short one. */
function drawFigures() {
  clearTimeout(drawTimer);
  delete document.body.dataset.drawn;
  const visibleFigures = [...registeredFigures].filter((figure) => figure.isVisible());
  const pendingFigures = [...registeredFigures].filter((figure) => !visibleFigures.includes(figure));
  visibleFigures.forEach((figure) => figure.draw());

  function drawPendingFigures() {
    const deadline = performance.now() + DRAW_SLICE_MS;
    while (pendingFigures.length && performance.now() < deadline) pendingFigures.shift().draw();
    if (pendingFigures.length) drawTimer = setTimeout(drawPendingFigures);
    else document.body.dataset.drawn = "true";
  }
  drawTimer = setTimeout(drawPendingFigures, DRAW_DELAY_MS);
}

addEventListener("resize", () => {
  if (innerWidth === viewportWidth) return;
  viewportWidth = innerWidth;
  drawFigures();
});

/** A chart in a card. A subclass implements `draw()`. */
class Figure {
  /** `{ describeTrial(row), openTrial(row) }` on a page that has trials. */
  static trialHandlers = null;

  /** The `{ row, path }` of each mark that can be hovered or clicked, in pixels and in drawing order. */
  hitTargets = [];

  constructor(container, title, controls = []) {
    this.canvas = createSvg("svg", { role: "img", "aria-label": title });
    this.chartArea = createHtml("div", { class: "chart" }, this.canvas);
    this.legend = createHtml("p", { class: "legend" });
    this.caption = createHtml("figcaption");
    const heading = title && createHtml("h3", {}, insertWordBreaks(title));
    const header = createHtml("div", { class: "head" }, heading, controls);
    this.card = createHtml("figure", {}, header, this.legend, this.chartArea, this.caption);
    container.append(this.card);
  }

  isVisible() {
    const { top, bottom } = this.card.getBoundingClientRect();
    return bottom > 0 && top < innerHeight;
  }

  /** Redraw this figure whenever the selection or the viewport width changes, and make its trials interactive. */
  registerFigure() {
    registeredFigures.add(this);
    if (!Figure.trialHandlers) return this;
    this.tooltip = createHtml("div", { class: "tooltip", role: "status" });
    const attributes = {
      tabindex: 0,
      role: "group",
      "aria-label": "Arrow keys pick a trial, and Enter opens it",
      onpointermove: (event) => {
        const target = event.buttons ? null : this.findNearestTarget(event);
        this.highlightTarget(target, this.toCanvasPoint(event));
      },
      onpointerleave: () => this.highlightTarget(null),
      onblur: () => this.highlightTarget(null),
      onclick: (event) => this.openTarget(this.isDragging ? null : this.findNearestTarget(event)),
      onkeydown: (event) => this.handleKeyDown(event),
    };
    updateElement(this.chartArea, attributes, [this.tooltip]);
    return this;
  }

  toCanvasPoint({ clientX, clientY }) {
    const { left, top } = this.canvas.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }

  /** Return the target nearest to `event` within the hit radius, preferring points to lines and then the topmost. */
  findNearestTarget(event) {
    const pointer = this.toCanvasPoint(event);
    let nearestTarget = null;
    let minDistance = event.pointerType === "touch" ? TOUCH_HIT_RADIUS_PX : MOUSE_HIT_RADIUS_PX;
    for (const target of this.hitTargets) {
      const penalty = target.path.length > 1 ? LINE_HIT_PENALTY_PX : 0;
      const distance = computeDistanceToPath(target.path, pointer) + penalty;
      if (distance <= minDistance) {
        nearestTarget = target;
        minDistance = distance;
      }
    }
    return nearestTarget;
  }

  /** Outline `target` and show its tooltip next to the point `anchor`. A null `target` clears both. */
  highlightTarget(target, anchor = target?.path.at(-1)) {
    this.highlightedTarget = target;
    this.canvas.querySelector(".highlight")?.remove();
    setChildren(this.tooltip, target && Figure.trialHandlers.describeTrial(target.row));
    this.chartArea.style.cursor = target ? "pointer" : "";
    if (!target) return;
    const outline = target.path.length > 1 ? formatLinePath(target.path) : formatMarkerPath("ring", target.path[0]);
    this.canvas.append(createSvg("path", { class: "highlight", d: outline }));
    const left = clampValue(anchor[0] + TOOLTIP_OFFSET_PX, 0, this.chartArea.clientWidth - this.tooltip.offsetWidth);
    this.tooltip.style.translate = `${left}px ${anchor[1] + TOOLTIP_OFFSET_PX}px`;
  }

  openTarget(target) {
    this.highlightTarget(null);
    if (target) Figure.trialHandlers.openTrial(target.row);
  }

  /** Move the highlight through the trials with the left and right arrow keys, and open a trial with Enter. */
  handleKeyDown(event) {
    const offset = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (!offset && event.key !== "Enter") return;
    event.preventDefault();
    if (!offset) {
      this.openTarget(this.highlightedTarget);
      return;
    }
    const targetsByRow = new Map(this.hitTargets.map((target) => [target.row, target]));
    const targets = [...targetsByRow.values()];
    targets.sort((a, b) => a.path.at(-1)[0] - b.path.at(-1)[0] || a.path.at(-1)[1] - b.path.at(-1)[1]);
    const index = clampValue(targets.indexOf(this.highlightedTarget) + offset, 0, targets.length - 1);
    this.highlightTarget(targets[index]);
  }

  /** Track drags that start on `element`. `onMove` and `onEnd` receive the start point and the current point. */
  addDragListener(element, onMove, onEnd) {
    element.addEventListener("pointerdown", (downEvent) => {
      this.isDragging = false;
      if (downEvent.button) return;
      const start = this.toCanvasPoint(downEvent);
      const controller = new AbortController();
      const addListener = (type, listener) => addEventListener(type, listener, { signal: controller.signal });
      addListener("pointermove", (event) => {
        const current = this.toCanvasPoint(event);
        this.isDragging ||= computeDistanceToPath([start], current) > DRAG_THRESHOLD_PX;
        if (this.isDragging) onMove(start, current);
      });
      addListener("pointerup", (event) => {
        controller.abort();
        if (this.isDragging) onEnd(start, this.toCanvasPoint(event));
        setTimeout(() => (this.isDragging = false)); // Deferred, so that the click event that follows is ignored.
      });
      addListener("pointercancel", () => {
        controller.abort(); // The browser has taken the gesture over for scrolling.
        if (this.isDragging) this.draw();
      });
    });
  }

  /** Show one legend entry for each distinct name in `seriesList`. */
  drawLegend(seriesList) {
    const seriesByName = new Map(seriesList.filter(({ name }) => name).map((series) => [series.name, series]));
    const entries = [...seriesByName].map(([name, series]) => createHtml("span", {}, createSwatch(series), name));
    setChildren(this.legend, entries);
  }
}

// SVG path data of each marker, relative to its center.
const MARKER_SHAPES = {
  dot: "h0",
  cross: "m-3-3l6 6m0-6l-6 6",
  triangle: "m-4-3h8l-4 7z",
  diamond: "m-8 0l8-8 8 8-8 8z",
  stop: "m-4.5-4.5l9 9m0-9l-9 9",
  ring: "m-7 0a7 7 0 1 0 14 0a7 7 0 1 0-14 0",
  star: "m0-9l2.4 5.7 6.2.5-4.7 4.1 1.4 6-5.3-3.2-5.3 3.2 1.4-6-4.7-4.1 6.2-.5z",
};

const getGroupColor = (index) => `group-${index % GROUP_COLOR_COUNT}`;
const formatPoint = ([x, y]) => `${Math.round(2 * x) / 2} ${Math.round(2 * y) / 2}`;
const formatMarkerPath = (marker, point) => `M${formatPoint(point)}${MARKER_SHAPES[marker]}`;
const formatLinePath = (path) => `M${path.map(formatPoint).join("L")}${path.length > 1 ? "" : "h0"}`;
const formatBarPath = ([start, end]) => `M${formatPoint(start)}h${Math.max(0.5, end[0] - start[0] - 0.5).toFixed(1)}`;

/**
 * Create one SVG element for all `paths` of a series, which renders much faster than one element for each trial.
 * `color` names a CSS variable, and `variant` is a CSS class. A series without a `marker` is drawn as lines.
 */
function createSeriesElement({ name, marker, color, variant = "", width }, paths) {
  let formatPath = variant === "bar" ? formatBarPath : formatLinePath;
  if (marker) formatPath = (path) => formatMarkerPath(marker, path[0]);
  const uniqueSubpaths = new Set(paths.map(formatPath));
  const widthStyle = width ? `; stroke-width: ${width}` : "";
  return createSvg("path", {
    class: `series ${marker ?? "line"} ${variant}`,
    style: `color: var(--${color})${widthStyle}`,
    "data-name": name,
    d: [...uniqueSubpaths].join(""),
  });
}

function createSwatch({ marker, color, variant }) {
  const path = (marker ? [9] : [1, 17]).map((x) => [x, 7]);
  const style = { marker, color, variant: variant === "dashed" ? variant : "" };
  return createSvg("svg", { width: 18, height: 14 }, createSeriesElement(style, [path]));
}

/** Return the Euclidean distance from the point `[x, y]` to the nearest segment of `path`. */
function computeDistanceToPath(path, [x, y]) {
  let minDistance = Math.hypot(path[0][0] - x, path[0][1] - y);
  for (let index = 1; index < path.length; index++) {
    const [startX, startY] = path[index - 1];
    const dx = path[index][0] - startX;
    const dy = path[index][1] - startY;
    const projection = clampValue(((x - startX) * dx + (y - startY) * dy) / (dx ** 2 + dy ** 2 || 1), 0, 1);
    minDistance = Math.min(minDistance, Math.hypot(startX + projection * dx - x, startY + projection * dy - y));
  }
  return minDistance;
}
