// Charts of a search. Each shows the selected trials.

const MAX_SCATTER_POINTS = 3000;
const MAX_SLICE_POINTS = 800;
const MAX_LEARNING_CURVES = 200;
const MAX_POINTS_PER_CURVE = 100;
const MAX_TIMELINE_BARS = 10_000;
const WINNER_LABEL = objectiveColumns.length > 1 ? "most balanced" : "winner";

// The style of each category of trial, in drawing order.
const CATEGORY_STYLES = {
  infeasible: { color: "infeasible", marker: "dot" },
  stopped: { color: "stopped", marker: "cross" },
  failed: { color: "failed", marker: "triangle" },
  completed: { color: "completed", marker: "dot" },
  unfinished: { color: "unfinished", marker: "dot" },
  running: { color: "unfinished", marker: "dot" },
  "Pareto-optimal": { color: "front", marker: "dot", width: 9 },
  [WINNER_LABEL]: { color: "winner", marker: "star" },
};

// Drawn over the baseline's own mark.
const BASELINE_STYLE = { name: "baseline", color: "text", marker: "diamond", isPinned: true };
const BASELINE_LINE_STYLE = { name: "baseline", color: "text", variant: "dashed", width: 1.5 };

function classifyTrial(row) {
  if (isWinner(row)) return WINNER_LABEL;
  if (isParetoOptimal(row)) return "Pareto-optimal";
  if (isInfeasible(row) && getStatus(row) === "completed") return "infeasible";
  return getStatus(row);
}

const trialCategories = allRows.map(classifyTrial);

const selectRanges = (ranges) => selection.setRanges(ranges);
const getLossSign = (objective) => (objective.goal === "minimize" ? 1 : -1);
const describeOmittedTrials = (count, reason) => count && `Leaves out ${formatCount(count, "trial")} with ${reason}.`;

/** Return one more than the largest value of a `column` of indices, such as workers or members. */
const countIndices = (column) => 1 + column.values.reduce((maximum, value) => Math.max(maximum, value ?? 0), 0);

/** Group `rows` into one series for each category. `overrideStyle(category, style)` may return style overrides. */
function buildCategorySeries(rows, buildPath, overrideStyle) {
  const itemsByCategory = Object.fromEntries(Object.keys(CATEGORY_STYLES).map((category) => [category, []]));
  for (const row of rows) itemsByCategory[trialCategories[row]].push({ row, path: buildPath(row) });
  return Object.entries(CATEGORY_STYLES).map(([category, style]) => ({
    name: category,
    ...style,
    ...overrideStyle(category, style),
    items: itemsByCategory[category],
  }));
}

/** Return a series that marks the baseline, if it is among `rows`. */
function buildBaselineSeries(rows, buildPath, style = BASELINE_STYLE) {
  return { ...style, items: rows.filter(isBaseline).map((row) => ({ row, path: buildPath(row) })) };
}

/** Return the value of `column` in `row`, with deterministic jitter if it is categorical, to limit overplotting. */
function getJitteredValue(column, row) {
  const jitter = column.levels ? ((getTrialNumber(row) * 0.618) % 1) * 0.3 - 0.15 : 0;
  return column.values[row] + jitter;
}

/** Build a scatter plot of at most `maxPoints` trials. A failed trial without a y value is drawn at the top edge. */
function buildScatterSpec(xColumn, yColumn, maxPoints) {
  const plottableRows = selection.rows.filter(
    (row) => xColumn.values[row] != null && (yColumn.values[row] != null || trialCategories[row] === "failed"),
  );
  const [rows, samplingNote] = sampleRows(plottableRows, maxPoints);
  const buildPath = (row) => {
    const y = yColumn.values[row] == null ? TOP_EDGE : getJitteredValue(yColumn, row);
    return [[getJitteredValue(xColumn, row), y]];
  };
  const shrinkDots = (_, style) => (rows.length > 500 && style.marker === "dot" && !style.width ? { width: 4 } : {});
  const notes = [samplingNote, describeOmittedTrials(selection.rows.length - plottableRows.length, "no value here")];
  const series = [buildBaselineSeries(plottableRows, buildPath), ...buildCategorySeries(rows, buildPath, shrinkDots)];
  return { x: xColumn, y: yColumn, series, notes };
}

/** Return `[trial number, value]` at each improvement of `objective`, extended to the last selected trial. */
function computeBestSoFar(objective) {
  const sign = getLossSign(objective);
  const eligibleRows = selection.rows.filter(isEligible).sort(compareTrialNumbers);
  const points = [];
  for (const row of eligibleRows) {
    const value = objective.values[row];
    if (!points.length || sign * value < sign * points.at(-1)[1]) points.push([getTrialNumber(row), value]);
  }
  const lastNumber = selection.rows.reduce((maximum, row) => Math.max(maximum, getTrialNumber(row)), 0);
  if (points.length) points.push([lastNumber, points.at(-1)[1]]);
  return points;
}

function addBestSoFarPlot(container, objective) {
  function buildSpec() {
    const spec = buildScatterSpec(builtinColumns.trial, objective, MAX_SCATTER_POINTS);
    const path = buildStepPath(computeBestSoFar(objective));
    // Drawn below the last series, which is the winner's marker.
    spec.series.splice(-1, 0, { name: "best so far", color: "winner", width: 2, items: [{ path }] });
    return spec;
  }
  const title = objectiveColumns.length > 1 ? `Best ${objective.name} so far` : "Best so far";
  new Plot(container, title, buildSpec, { onSelect: selectRanges }).registerFigure();
}

function addLearningCurvePlot(container) {
  const metricNames = [...new Set(allRows.flatMap((row) => Object.keys(trialDetails[row].curves ?? {})))];
  if (!metricNames.length) return;
  let metricName = metricNames.includes(objectiveColumns[0].name) ? objectiveColumns[0].name : metricNames[0];

  const buildPath = (row) =>
    subsampleEvenly(buildCurvePath(trialDetails[row].curves[metricName]), MAX_POINTS_PER_CURVE);
  const buildEndPoint = (row) => buildPath(row).slice(-1);
  const findNonFinite = (row) => findNonFinitePoint(trialDetails[row].curves[metricName]);
  const hideFromLegend = () => ({ name: null });

  function getLineStyle(category) {
    if (category === WINNER_LABEL || category === "running") return { marker: null, width: 2.5 };
    return { marker: null, width: 1, variant: "translucent" };
  }

  function buildSpec() {
    const rowsWithCurve = selection.rows.filter((row) => Object.hasOwn(trialDetails[row].curves ?? {}, metricName));
    const [sampledRows, samplingNote] = sampleRows(rowsWithCurve, MAX_LEARNING_CURVES);
    const requiredRows = rowsWithCurve.filter((row) => trialCategories[row] === "running" || isBaseline(row));
    const rows = [...new Set([...sampledRows, ...requiredRows])];
    const nonFiniteItems = rows.filter(findNonFinite).map((row) => ({ row, path: [findNonFinite(row)] }));
    return {
      x: STEP_AXIS,
      y: { name: metricName, goal: objectiveColumns.find(({ name }) => name === metricName)?.goal },
      series: [
        ...buildCategorySeries(rows, buildPath, getLineStyle),
        buildBaselineSeries(rows, buildPath, BASELINE_LINE_STYLE),
        ...buildCategorySeries(rows, buildEndPoint, hideFromLegend),
        { ...NON_FINITE_STYLE, items: nonFiniteItems },
      ],
      notes: [samplingNote, describeOmittedTrials(selection.rows.length - rowsWithCurve.length, "no curve")],
    };
  }

  function selectMetric(index) {
    metricName = metricNames[index];
    plot.draw();
  }

  const selectedIndex = metricNames.indexOf(metricName);
  const controls = [metricNames.length > 1 && createDropdown("Metric", metricNames, selectedIndex, selectMetric)];
  const plot = new Plot(container, "Learning curves", buildSpec, { controls }).registerFigure();
}

/** Add a scatter plot with selectable axes. If they are the run's two objectives, it outlines the Pareto front. */
function addScatterPlot(container, title, xColumn, yColumn, height) {
  const axes = { x: xColumn, y: yColumn };

  function buildSpec() {
    const { x, y } = axes;
    const spec = buildScatterSpec(x, y, MAX_SCATTER_POINTS);
    if (objectiveColumns.length === 2 && objectiveColumns.every((objective) => objective === x || objective === y)) {
      const paretoPoints = selection.rows.filter(isParetoOptimal).map((row) => [x.values[row], y.values[row]]);
      paretoPoints.sort((a, b) => getLossSign(x) * (a[0] - b[0]));
      spec.series.unshift({ color: "front", items: [{ path: buildStepPath(paretoPoints) }] });
    }
    spec.notes.unshift("Click a point to open its trial.");
    return spec;
  }

  function createAxisDropdown(label, axisName) {
    return createColumnDropdown(label, columns, axes[axisName], (column) => {
      axes[axisName] = column;
      plot.draw();
    });
  }

  const controls = [createAxisDropdown("Y axis", "y"), createAxisDropdown("X axis", "x")];
  const plot = new Plot(container, title, buildSpec, { controls, height, onSelect: selectRanges }).registerFigure();
}

/** Add a slice plot for each parameter: its values against one selectable metric. */
function addSlicePlots(section) {
  let metric = objectiveColumns[0];

  function selectMetric(column) {
    metric = column;
    drawFigures();
  }

  if (metricColumns.length > 1) {
    section.querySelector(".head").append(createColumnDropdown("Result", metricColumns, metric, selectMetric));
  }
  for (const parameter of parameterColumns) {
    const buildSpec = () => ({
      ...buildScatterSpec(parameter, metric, MAX_SLICE_POINTS),
      x: { ...parameter, name: "" },
      hasLegend: false,
    });
    // The x axis is an unnamed copy of `parameter`, but filters are keyed by the column itself.
    const onSelect = ([[, low, high], yRange]) => selectRanges([[parameter, low, high], yRange]);
    new Plot(section.querySelector(".grid"), parameter.name, buildSpec, { height: 190, onSelect }).registerFigure();
  }
}

function addTimelinePlot(container) {
  const { worker, started, seconds } = builtinColumns;
  if (!worker || !started) return;
  const workerCount = countIndices(worker);
  const height = Math.min(420, 50 + 22 * workerCount);
  const barStyle = { marker: null, variant: "bar", width: Math.max(1, (0.6 * (height - 24)) / workerCount) };
  const buildPath = (row) =>
    [0, seconds.values[row]].map((elapsed) => [started.values[row] + elapsed, worker.values[row]]);

  function buildSpec() {
    const startedRows = selection.rows.filter((row) => started.values[row] != null);
    const [rows, samplingNote] = sampleRows(startedRows, MAX_TIMELINE_BARS);
    return {
      x: { name: "seconds" },
      y: { name: "worker", labels: makeRange(workerCount).map(String) },
      series: buildCategorySeries(rows, buildPath, () => barStyle),
      notes: [samplingNote],
    };
  }
  new Plot(container, "Worker timeline", buildSpec, { height }).registerFigure();
}
