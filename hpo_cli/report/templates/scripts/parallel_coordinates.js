// The parallel coordinates plot. CSS lays out the axes, vertically or (on a narrow screen) horizontally, and the lines
// follow their measured positions. Brushing an axis sets a filter on its column.

const MISSING_VALUE_POSITION = -0.1;
const MAX_DEFAULT_PARAMETER_AXES = 10;
const MAX_SELECTED_LINES = 400;
const MAX_UNSELECTED_LINES = 100;

/** Return the initial axes: PBT's step, the most important parameters, the objectives and the constrained metrics. */
function listDefaultAxes() {
  return [
    builtinColumns.end_step,
    ...parameterColumns.slice(0, MAX_DEFAULT_PARAMETER_AXES),
    ...metricColumns.filter((column) => column.in_table),
  ].filter(Boolean);
}

class ParallelCoordinatesPlot extends Figure {
  constructor(container, visibleColumns) {
    super(container, "Parallel coordinates", [createColumnPicker("Axes", visibleColumns, () => this.draw())]);
    this.visibleColumns = visibleColumns;
    this.axisCache = new Map();
    this.axisContainer = createHtml("div", { class: "axes" });
    this.chartArea.append(this.axisContainer);
    this.chartArea.classList.add("parallel");
    const scrollContainer = createHtml("div", { class: "sideways" });
    this.chartArea.before(scrollContainer);
    scrollContainer.append(this.chartArea);
  }

  /** Return the axis of `column`. It is cached, because its scale must not change with the selection under a brush. */
  getAxis(column) {
    if (!this.axisCache.has(column)) this.axisCache.set(column, this.createAxis(column));
    return this.axisCache.get(column);
  }

  createAxis(column) {
    const values = allRows.map((row) => column.values[row]).filter((value) => value != null);
    const scale = createScale(column, values, { margin: 0 });
    const ticks = scale.computeTicks(column.labels ? 3 : 5);
    if (values.length < pageData.trial_count) {
      ticks.push([MISSING_VALUE_POSITION, column.kind === "parameter" ? "off" : "none"]);
    }
    const tickLabels = ticks.map(([position, label]) =>
      createHtml("span", { style: `--position: ${position}` }, label),
    );
    const brush = createHtml("div", { class: "brush" });
    const track = createHtml("div", { class: "track" }, brush, tickLabels);
    const element = createHtml("div", { class: "axis" }, createHtml("b", {}, insertWordBreaks(column.name)), track);
    const axis = { column, scale, track, brush, element };
    this.enableBrushing(axis);
    return axis;
  }

  /** Set a range filter when `axis` is dragged along, and remove it when the axis is clicked. */
  enableBrushing(axis) {
    const { column, scale, track, brush } = axis;
    const toExtent = (start, end) => [axis.toPosition(start), axis.toPosition(end)].sort(compareNumbers);
    const onMove = (start, end) => drawBrush(brush, toExtent(start, end));
    const onEnd = (start, end) => {
      const [lowPosition, highPosition] = toExtent(start, end);
      const low = lowPosition > 0 ? scale.toRoundedValue(lowPosition) : null;
      const high = highPosition < 1 ? scale.toRoundedValue(highPosition) : null;
      selection.setRanges([[column, low, high]]);
    };
    this.addDragListener(track, onMove, onEnd);
    track.onclick = (event) => {
      if (this.isDragging || !selection.filters.has(column)) return;
      event.stopPropagation();
      selection.removeFilter(column);
    };
  }

  /** Set the conversions between positions on `axis` and canvas points, from its current layout. */
  measureAxis(axis) {
    const { x: clientX, y: clientY, width, height } = axis.track.getBoundingClientRect();
    const [left, top] = this.toCanvasPoint({ clientX, clientY });
    if (height > width) {
      axis.toPoint = (position) => [left + width / 2, top + (1 - position) * height];
      axis.toPosition = ([, y]) => clampValue(1 - (y - top) / height, 0, 1);
    } else {
      axis.toPoint = (position) => [left + position * width, top + height / 2];
      axis.toPosition = ([x]) => clampValue((x - left) / width, 0, 1);
    }
  }

  draw() {
    const axes = this.visibleColumns.map((column) => this.getAxis(column));
    const axisElements = axes.map((axis) => axis.element);
    setChildren(this.axisContainer, axisElements);
    for (const axis of axes) {
      this.measureAxis(axis);
      drawBrush(axis.brush, getBrushExtent(axis));
    }

    const [rows, samplingNote] = sampleRows(axes.length ? selection.rows : [], MAX_SELECTED_LINES);
    const selectedRows = new Set(selection.rows);
    const unselectedRows = axes.length ? allRows.filter((row) => !selectedRows.has(row)) : [];
    const buildPath = (row) => axes.map((axis) => locateValue(axis, row));
    const unselectedPaths = subsampleEvenly(unselectedRows, MAX_UNSELECTED_LINES).map(buildPath);
    this.hitTargets = rows.map((row) => ({ row, path: buildPath(row) })).reverse();
    const baselinePaths = axes.length ? selection.rows.filter(isBaseline).map(buildPath) : [];
    const seriesList = [...groupLinesByRank(this.hitTargets), { ...BASELINE_LINE_STYLE, paths: baselinePaths }];
    setChildren(
      this.canvas,
      createSeriesElement({ color: "line" }, unselectedPaths),
      seriesList.map((series) => createSeriesElement(series, series.paths)),
    );
    this.drawLegend(seriesList.filter(({ paths }) => paths.length));

    const hiddenCount = parameterColumns.filter((column) => !this.visibleColumns.includes(column)).length;
    const clampedCount = rows.filter((row) => axes.some((axis) => isValueClamped(axis, row))).length;
    const notes = [
      "Drag along an axis to select a range, and click it to clear the range.",
      samplingNote,
      hiddenCount && `Leaves out ${formatCount(hiddenCount, "parameter")}; see Axes.`,
      clampedCount &&
        `The worst results, of ${formatCount(clampedCount, "trial")}, are drawn at the end of their axis.`,
    ];
    setChildren(this.caption, notes.filter(Boolean).join(" "));
  }
}

/** Return the canvas point of `row` on an axis, clamped to the axis's ends. */
function locateValue({ column, scale, toPoint }, row) {
  const value = column.values[row];
  return toPoint(value == null ? MISSING_VALUE_POSITION : clampValue(scale.toPosition(value), 0, 1));
}

function isValueClamped({ column, scale }, row) {
  const value = column.values[row];
  return value != null && isOutsideAxis(scale.toPosition(value));
}

/** Group the lines of `targets` into series, in drawing order. A line joins the last group that it matches. */
function groupLinesByRank(targets) {
  const quantileGroups = [
    { name: "worse half", color: "worse", matchesRow: () => true },
    { name: "better half", color: "better", matchesRow: (row) => row < pageData.eligible_count / 2 },
    { name: "best tenth", color: "best", matchesRow: (row) => row < pageData.eligible_count / 10 },
  ];
  const paretoGroups = [
    { name: "completed", color: "better", matchesRow: () => true },
    { name: "Pareto-optimal", color: "front", matchesRow: isParetoOptimal },
  ];
  const groups = [
    ...(builtinColumns.front ? paretoGroups : quantileGroups),
    { name: "cannot win", color: "stopped", variant: "translucent", matchesRow: (row) => !isEligible(row) },
    { name: "failed", color: "failed", variant: "translucent", matchesRow: (row) => getStatus(row) === "failed" },
    { name: WINNER_LABEL, color: "winner", width: 3, matchesRow: isWinner },
  ].map((group) => ({ ...group, paths: [] }));
  for (const { row, path } of targets) groups.findLast((group) => group.matchesRow(row)).paths.push(path);
  return [...groups.filter((group) => group.variant), ...groups.filter((group) => !group.variant)];
}

/** Return the `[low, high]` positions of the filter on an axis's `column`, or null if it has none. */
function getBrushExtent({ column, scale }) {
  const { levels, low, high } = selection.filters.get(column) ?? {};
  if (levels?.size) return [Math.min(...levels) - 0.4, Math.max(...levels) + 0.4].map(scale.toPosition);
  if (low == null && high == null) return null;
  const toPosition = (bound) => scale.toPosition(bound) || 0; // A negative bound on a log scale gives NaN.
  return [low == null ? 0 : toPosition(low), high == null ? 1 : toPosition(high)];
}

function drawBrush(brush, extent) {
  brush.hidden = !extent;
  if (extent) brush.style.cssText = `--from: ${clampValue(extent[0], 0, 1)}; --to: ${clampValue(extent[1], 0, 1)}`;
}
