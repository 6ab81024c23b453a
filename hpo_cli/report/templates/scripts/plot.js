// A chart with an x and a y axis. Its `buildSpec()` callback returns what to draw:
//   x, y            the axes, as described in scales.js
//   series          a list of series, each with `items` of `{ row, path }` in data coordinates. The markers of a
//                   series that `isPinned` are drawn at the edge of an axis that is zoomed past them
//   notes           sentences for the caption; falsy ones are skipped
//   referenceLine   an optional labeled vertical line, `{ value, label }`
//   hasLegend       true by default

const CHARACTER_WIDTH_PX = 6.6; // The mean over a tick label's characters.
const TOP_EDGE_PX = 6;
const MARKER_RADIUS_PX = 4;
const TOP_EDGE = Symbol("the y coordinate of a trial that has no value");

// A browser drops a path that contains a huge coordinate.
const clampPosition = (position) => clampValue(position, -50, 50);

class Plot extends Figure {
  excludeOutliers = true;

  /** Dragging a rectangle with the mouse calls `onSelect` with `[axis, low, high, hasTopEdge]` for each axis. */
  constructor(container, title, buildSpec, { height = 300, controls = [], onSelect } = {}) {
    super(container, title, controls);
    this.buildSpec = buildSpec;
    this.height = height;
    this.xLabel = createHtml("p", { class: "axis-name horizontal" });
    this.yLabel = createHtml("p", { class: "axis-name" });
    this.chartArea.style.height = `${height}px`;
    this.chartArea.before(this.yLabel);
    this.chartArea.after(this.xLabel);
    if (onSelect) this.enableBoxSelection(onSelect);
  }

  draw() {
    const { x, y, series: allSeries, notes = [], referenceLine, hasLegend = true } = this.buildSpec();
    const seriesList = allSeries
      .map((series) => ({ ...series, items: dropMissingPoints(series.items) }))
      .filter((series) => series.items.length);
    this.axes = [x, y];
    // A pinned marker repeats the y value of another mark, which must not count twice in the search for outliers.
    const unpinnedSeries = seriesList.filter((series) => !series.isPinned);
    const coordinates = [collectCoordinates(seriesList, 0), collectCoordinates(unpinnedSeries, 1)];
    this.scales = this.axes.map((axis, dimension) =>
      createScale(axis, coordinates[dimension], { excludeOutliers: this.excludeOutliers }),
    );

    this.usesTopEdge = seriesList.some(({ items }) => items.some(({ path }) => path[0][1] === TOP_EDGE));
    const axisElements = this.drawAxes();
    const { seriesElements, pinnedElements, clippedRows } = this.drawSeries(seriesList);
    const viewBox = [this.plotBox.x, this.plotBox.y, this.plotBox.width, this.plotBox.height].join(" ");
    const viewport = createSvg("svg", { ...this.plotBox, viewBox }, seriesElements);
    const referenceElements = referenceLine && this.drawReferenceLine(referenceLine);
    setChildren(this.canvas, axisElements, viewport, pinnedElements, referenceElements);

    this.drawLegend(hasLegend ? seriesList : []);
    setChildren(this.xLabel, insertWordBreaks(x.name));
    setChildren(this.yLabel, insertWordBreaks(y.name));
    const captionText = [...notes, !seriesList.length && "Nothing to show."].filter(Boolean).join(" ");
    setChildren(this.caption, captionText, this.createZoomControl(clippedRows));
  }

  /** Fit `plotBox` inside the tick labels, and return the grid and label elements. */
  drawAxes() {
    const [xScale, yScale] = this.scales;
    const chartWidth = this.chartArea.clientWidth;
    const yTicks = yScale.computeTicks(Math.max(4, Math.round(this.height / 50)));
    const leftMargin = Math.min(chartWidth / 2, estimateLabelWidth(yTicks) + 10);
    const xTicks = xScale.computeTicks(Math.max(4, Math.round((chartWidth - leftMargin) / 80)));
    const isRotated = estimateLabelWidth(xTicks) + 4 > (chartWidth - leftMargin) / xTicks.length;
    const bottomMargin = 20 + (isRotated ? Math.min(this.height / 3, 0.6 * estimateLabelWidth(xTicks)) : 0);
    const width = Math.max(1, chartWidth - leftMargin - 8);
    const height = this.height - bottomMargin;
    this.plotBox = { x: leftMargin, y: 0, width, height };
    this.topPadding = this.usesTopEdge ? 18 : 4;

    const gridLines = [
      ...xTicks.map(([position]) => `M${this.toPixelX(position)} 0v${height}`),
      ...yTicks.map(([position]) => `M${leftMargin} ${this.toPixelY(position)}h${width}`),
    ];
    const xTickLabels = xTicks.map(([position, label]) => {
      const transform = `translate(${this.toPixelX(position)} ${height + 14}) rotate(${isRotated ? -35 : 0})`;
      return createSvg("text", { transform, "text-anchor": isRotated ? "end" : "middle" }, label);
    });
    const yTickLabels = yTicks.map(([position, label]) =>
      createSvg("text", { x: leftMargin - 6, y: this.toPixelY(position) + 4, "text-anchor": "end" }, label),
    );
    return [createSvg("path", { class: "gridlines", d: gridLines.join("") }), ...xTickLabels, ...yTickLabels];
  }

  toPixelX(position) {
    return this.plotBox.x + clampPosition(position) * this.plotBox.width;
  }

  toPixelY(position) {
    return this.plotBox.height - clampPosition(position) * (this.plotBox.height - this.topPadding);
  }

  /** Rebuild `hitTargets`. Return an element for each series, and the rows (null for no trial) outside the axes. */
  drawSeries(seriesList) {
    const [xScale, yScale] = this.scales;
    const seriesElements = [];
    const pinnedElements = [];
    const clippedRows = new Set();
    this.hitTargets = [];
    for (const series of seriesList) {
      const pixelPaths = [];
      for (const { row = null, path } of series.items) {
        const pixelPath = [];
        for (const [x, y] of path) {
          const xPosition = xScale.toPosition(x);
          const yPosition = y === TOP_EDGE ? 0 : yScale.toPosition(y);
          if (isOutsideAxis(xPosition) || isOutsideAxis(yPosition)) clippedRows.add(row);
          const pin = (position) => (series.isPinned ? clampValue(position, 0, 1) : position);
          pixelPath.push([this.toPixelX(pin(xPosition)), y === TOP_EDGE ? TOP_EDGE_PX : this.toPixelY(pin(yPosition))]);
        }
        const isClippedMarker = series.marker && !series.isPinned && clippedRows.has(row);
        if (row !== null && !isClippedMarker) this.hitTargets.push({ row, path: pixelPath });
        pixelPaths.push(pixelPath);
      }
      (series.isPinned ? pinnedElements : seriesElements).push(createSeriesElement(series, pixelPaths));
    }
    return { seriesElements, pinnedElements, clippedRows };
  }

  drawReferenceLine({ value, label }) {
    const position = this.scales[0].toPosition(value);
    const isInRightHalf = position > 0.5;
    const labelAttributes = {
      x: this.toPixelX(position) + (isInRightHalf ? -5 : 5),
      y: this.plotBox.height / 2,
      "text-anchor": isInRightHalf ? "end" : "start",
    };
    return [
      createSvg("path", { class: "reference-line", d: `M${this.toPixelX(position)} 0v${this.plotBox.height}` }),
      createSvg("text", labelAttributes, label),
    ];
  }

  /** Return the caption nodes that count the `clippedRows` and toggle `excludeOutliers`. */
  createZoomControl(clippedRows) {
    const toggleZoom = () => {
      this.excludeOutliers = !this.excludeOutliers;
      this.draw();
      this.caption.querySelector("button")?.focus();
    };
    if (!this.excludeOutliers) return [" ", createButton("Zoom in", toggleZoom)];
    if (!clippedRows.size) return [];
    clippedRows.delete(null);
    const countText = clippedRows.size ? `, of ${formatCount(clippedRows.size, "trial")}` : "";
    return [` The axis is zoomed past the worst values${countText}. `, createButton("Show all", toggleZoom)];
  }

  enableBoxSelection(onSelect) {
    if (!matchMedia("(pointer: fine)").matches) return;
    const rectangle = createSvg("path", { class: "selection-box" });
    const onMove = ([startX, startY], [endX, endY]) => {
      rectangle.setAttribute("d", `M${startX} ${startY}H${endX}V${endY}H${startX}z`);
      this.canvas.append(rectangle);
    };
    const onEnd = (...corners) => {
      const positions = [
        corners.map(([x]) => (x - this.plotBox.x) / this.plotBox.width),
        corners.map(([, y]) => (this.plotBox.height - y) / (this.plotBox.height - this.topPadding)),
      ];
      const [top, bottom] = corners.map(([, y]) => y).sort(compareNumbers);
      const hasTopEdge = this.usesTopEdge && isInRange(TOP_EDGE_PX, top - MARKER_RADIUS_PX, bottom + MARKER_RADIUS_PX);
      const ranges = this.axes.map((axis, dimension) => {
        const bounds = positions[dimension].map(this.scales[dimension].toRoundedValue).sort(compareNumbers);
        return [axis, ...bounds, dimension === 1 && hasTopEdge];
      });
      onSelect(ranges);
    };
    this.addDragListener(this.canvas, onMove, onEnd);
  }
}

function estimateLabelWidth(ticks) {
  return CHARACTER_WIDTH_PX * Math.max(1, ...ticks.map(([, label]) => label.length));
}

/** Return the x (`dimension` 0) or y (`dimension` 1) coordinate of every point in `seriesList`. */
function collectCoordinates(seriesList, dimension) {
  const coordinates = [];
  for (const { items } of seriesList) {
    for (const { path } of items) {
      for (const point of path) {
        if (point[dimension] !== TOP_EDGE) coordinates.push(point[dimension]);
      }
    }
  }
  return coordinates;
}

/** Remove the points that have a null coordinate, and then the `items` that have no points. */
function dropMissingPoints(items) {
  const isDefined = ([x, y]) => x != null && y != null;
  return items
    .map((item) => (item.path.every(isDefined) ? item : { ...item, path: item.path.filter(isDefined) }))
    .filter(({ path }) => path.length);
}

/** Return the step function through `points`, which holds each y until the next x. */
function buildStepPath(points) {
  return points.flatMap((point, index) => (index ? [[point[0], points[index - 1][1]], point] : [point]));
}
