// Charts of Population Based Training. Each shows the selected trials, and the winner's complete ancestry.

const MAX_PLOTTED_INTERVALS = 2000;
const MAX_RANKED_MEMBERS = 20;

// The style of an edge in the lineage plot, by the child's origin.
const ORIGIN_STYLES = {
  continued: { color: "worse" },
  clone: { color: "stopped" },
  migrant: { color: "group-2", variant: "dashed" },
};

const getStartStep = (row) => builtinColumns.start_step.values[row];
const getEndStep = (row) => builtinColumns.end_step.values[row];
const buildItems = (rows, buildPath) => rows.map((row) => ({ row, path: buildPath(row) }));

const winnerAncestry = [];
for (let row = pageData.winner_row; row != null; row = getParentRow(row)) winnerAncestry.unshift(row);

/** Group `rows` into one series for each subpopulation. */
function buildSubpopulationSeries(rows, buildPath, style) {
  const { levels = ["members"], values } = builtinColumns.subpopulation ?? {};
  return levels.map((name, level) => {
    const memberRows = rows.filter((row) => !values || values[row] === level);
    return { name, color: getGroupColor(level), ...style, items: buildItems(memberRows, buildPath) };
  });
}

function buildAncestrySeries(buildPath, name = "winner's ancestry") {
  return { name, color: "winner", width: 3, items: buildItems(winnerAncestry, buildPath) };
}

/** Return two path builders for `column`: an interval's end point, and the edge from its parent's end point. */
function createPathBuilders(column) {
  const buildEndPoint = (row) => [[getEndStep(row), column.values[row]]];
  function buildEdge(row) {
    const parentRow = getParentRow(row);
    return parentRow == null ? buildEndPoint(row) : [...buildEndPoint(parentRow), ...buildEndPoint(row)];
  }
  return { buildEndPoint, buildEdge };
}

/** Return `[at most maxCount selected rows, caption note]`, evenly spaced by trial number. */
function sampleIntervals(maxCount) {
  const rows = subsampleEvenly([...selection.rows].sort(compareTrialNumbers), maxCount);
  if (rows.length === selection.rows.length) return [rows, ""];
  const counts = `${formatInteger(rows.length)} of ${formatCount(selection.rows.length, "trial")}`;
  return [rows, `Shows an even spread of ${counts}.`];
}

function addFitnessPlot(container) {
  let metric = objectiveColumns[0];

  function buildSpec() {
    const [rows, samplingNote] = sampleIntervals(MAX_PLOTTED_INTERVALS);
    const { buildEndPoint, buildEdge } = createPathBuilders(metric);
    const omittedCount = selection.rows.filter((row) => metric.values[row] == null).length;
    const series = [
      ...buildSubpopulationSeries(rows, buildEdge, { variant: "translucent" }),
      ...buildSubpopulationSeries(rows, buildEndPoint, { marker: "dot", width: 3 }),
      buildAncestrySeries(buildEdge),
    ];
    const notes = [samplingNote, describeOmittedTrials(omittedCount, "no value here")];
    return { x: STEP_AXIS, y: metric, series, notes };
  }

  function selectMetric(column) {
    metric = column;
    plot.draw();
  }

  const controls = [metricColumns.length > 1 && createColumnDropdown("Metric", metricColumns, metric, selectMetric)];
  const plot = new Plot(container, "Fitness of every member", buildSpec, { controls }).registerFigure();
}

/** Add the ranking of the members at the step where the winner ended. */
function addRankingPlot(container) {
  if (pageData.winner_row == null) return;
  const [objective] = objectiveColumns;
  const finalStep = getEndStep(pageData.winner_row);

  function buildSpec() {
    const finalRows = selection.rows.filter((row) => getEndStep(row) === finalStep && getStatus(row) === "completed");
    const rows = finalRows.slice(0, MAX_RANKED_MEMBERS);
    const buildPath = (row) => [[objective.values[row], rows.indexOf(row)]];
    const series = [
      ...buildSubpopulationSeries(rows, buildPath, { marker: "dot", width: 9 }),
      { name: "winner", ...CATEGORY_STYLES.winner, items: buildItems(rows.filter(isWinner), buildPath) },
    ];
    const labels = rows.length ? rows.map((row) => formatCell(builtinColumns.member, row)) : [""];
    const notes = [
      `At step ${formatInteger(finalStep)}.`,
      finalRows.length > rows.length && `Shows the best ${rows.length} of ${finalRows.length} members.`,
    ];
    return { x: objective, y: { name: "member", labels, isFlipped: true }, series, notes };
  }
  new Plot(container, "Final ranking", buildSpec).registerFigure();
}

function addLineagePlot(container) {
  const memberCount = countIndices(builtinColumns.member);
  const memberAxis = { name: "member", labels: makeRange(memberCount).map(String), isFlipped: true };
  const { buildEndPoint, buildEdge } = createPathBuilders(builtinColumns.member);

  function buildSpec() {
    const [rows, samplingNote] = sampleIntervals(MAX_PLOTTED_INTERVALS);
    const edgeSeries = Object.entries(ORIGIN_STYLES).map(([origin, style]) => {
      const childRows = rows.filter((row) => hasLevel(builtinColumns.origin, row, origin));
      return { name: origin, ...style, items: buildItems(childRows, buildEdge) };
    });
    const failedRows = rows.filter((row) => getStatus(row) === "failed");
    const nonFailedRows = rows.filter((row) => getStatus(row) !== "failed");
    const series = [
      ...edgeSeries,
      ...buildSubpopulationSeries(nonFailedRows, buildEndPoint, { marker: "dot", width: rows.length < 400 ? 6 : 3 }),
      { name: "failed", ...CATEGORY_STYLES.failed, items: buildItems(failedRows, buildEndPoint) },
      buildAncestrySeries(buildEdge),
    ];
    const notes = ["Each line leads from a checkpoint to the trial that started from it.", samplingNote];
    return { x: STEP_AXIS, y: memberAxis, series, notes };
  }
  new Plot(container, "Lineage", buildSpec, { height: Math.min(620, 80 + 20 * memberCount) }).registerFigure();
}

/** Add a plot for each parameter of its value over the training steps, with the winner's schedule highlighted. */
function addSchedulePlots(section) {
  for (const parameter of parameterColumns) {
    const buildSegment = (row) => [getStartStep(row), getEndStep(row)].map((step) => [step, parameter.values[row]]);
    const buildConnectedSegment = (row) => {
      const parentRow = getParentRow(row);
      return parentRow == null ? buildSegment(row) : [buildSegment(parentRow)[1], ...buildSegment(row)];
    };
    const buildSpec = () => {
      const [rows, samplingNote] = sampleIntervals(MAX_PLOTTED_INTERVALS / 2);
      const series = [
        ...buildSubpopulationSeries(rows, buildSegment, { variant: "translucent" }),
        buildAncestrySeries(buildConnectedSegment, "winner's schedule"),
      ];
      return { x: STEP_AXIS, y: { ...parameter, name: "" }, series, notes: [samplingNote], hasLegend: false };
    };
    new Plot(section.querySelector(".grid"), parameter.name, buildSpec, { height: 220 }).registerFigure();
  }
}
