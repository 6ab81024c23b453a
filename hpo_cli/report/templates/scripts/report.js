// Entry point of a run's page.

function addCharts() {
  const mainCharts = getElement("main-charts");
  const wideCharts = getElement("wide-charts");
  const parameterSection = getElement("each-parameter");
  const [firstObjective, secondObjective] = objectiveColumns;

  if (secondObjective) addScatterPlot(getElement("front-chart"), "Pareto front", secondObjective, firstObjective, 380);
  if (builtinColumns.member) {
    addFitnessPlot(mainCharts);
    addRankingPlot(mainCharts);
    addLineagePlot(wideCharts);
    addSchedulePlots(parameterSection);
  } else {
    objectiveColumns.forEach((objective) => addBestSoFarPlot(mainCharts, objective));
    addSlicePlots(parameterSection);
  }
  addLearningCurvePlot(mainCharts);
  if (!secondObjective) {
    const constrainedMetric = metricColumns.find((column) => column.in_table && column.kind === "metric");
    const xColumn = constrainedMetric ?? parameterColumns[0] ?? builtinColumns.seconds;
    addScatterPlot(mainCharts, "Any two columns", xColumn, firstObjective, 300);
  }
  mainCharts.append(...document.querySelectorAll(".importance"));
  new ParallelCoordinatesPlot(wideCharts, listDefaultAxes()).registerFigure();
  addTimelinePlot(getElement("timeline"));
}

/** Make each failure cause's button select the trials that failed with that cause. */
function initFailureButtons() {
  for (const button of document.querySelectorAll("[data-cause]")) {
    const level = Number(button.dataset.cause);
    button.onclick = () => {
      selection.resetFilters(builtinColumns.cause ? [[builtinColumns.cause, level, level]] : []);
      getElement("trials").scrollIntoView();
    };
  }
}

if (pageData.trial_count) {
  initTrialDialog();
  initFilters();
  initTable(getElement("trials"));
  addCharts();
  initFailureButtons();
  selection.listeners.push(drawFigures);
  document.querySelector("#show-schedule")?.addEventListener("click", () => getElement("schedule").scrollIntoView());
  initLocation();
} else {
  drawFigures();
}
