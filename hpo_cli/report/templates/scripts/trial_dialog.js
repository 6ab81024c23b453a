// The tooltip and the dialog that show one trial.

const MAX_TOOLTIP_PARAMETERS = 8;
const MAX_MARKED_CURVE_POINTS = 40;
const STEP_AXIS = { name: "step", is_integer: true };

const buildCurvePath = ([steps, values]) => steps.map((step, index) => [step, values[index]]);
const NON_FINITE_STYLE = { name: "turns NaN or infinite", color: "failed", marker: "stop", isPinned: true };

/** Return the step at which `curve` first has no finite value, with the value before it. Null if there is none. */
function findNonFinitePoint([steps, values]) {
  const index = values.indexOf(null);
  return index < 0 ? null : [steps[index], values[index - 1] ?? TOP_EDGE];
}

const createSection = (title, ...content) => createHtml("section", {}, createHtml("h3", {}, title), ...content);
const createNote = (text) => createHtml("p", { class: "note" }, text);
const formatTrialCommand = (subcommand, row) =>
  `hpo ${subcommand} ${pageData.quoted_run_directory} --trial ${getTrialNumber(row)}`;

/** Return the tooltip's elements for `row`. */
function describeTrial(row) {
  const states = [builtinColumns.status, builtinColumns.constraints]
    .map((column) => column && formatCell(column, row))
    .concat(isBaseline(row) && "baseline")
    .filter(Boolean);
  const lines = [...objectiveColumns, ...parameterColumns.slice(0, MAX_TOOLTIP_PARAMETERS)]
    .filter((column) => column.values[row] != null)
    .map((column) => {
      const text = column.labels?.[column.values[row]] ?? formatCell(column, row);
      return createHtml("div", {}, `${column.name} = ${text}`);
    });
  return [createHtml("b", {}, `trial ${trialDetails[row].name}: ${states.join(", ")}`), ...lines];
}

/** List the values of `listedColumns` in `row`, rounded to `digits`, or at full precision without `digits`. */
function createValueList(listedColumns, row, digits) {
  const entries = listedColumns
    .filter((column) => column.values[row] != null)
    .flatMap((column) => {
      const text = column.levels || digits ? formatCell(column, row, digits) : String(column.values[row]);
      return [createHtml("dt", {}, insertWordBreaks(column.name)), createHtml("dd", {}, text)];
    });
  return createHtml("dl", {}, entries);
}

function createValueSections(row) {
  const roundingNote = pageData.is_rounded && createNote(`Rounded. For all digits: ${formatTrialCommand("best", row)}`);
  const hasMetrics = metricColumns.some((column) => column.values[row] != null);
  const runColumns = Object.values(builtinColumns).filter(({ id }) => id !== "trial" && id !== "cause");
  return createHtml(
    "div",
    { class: "lists" },
    createSection("Parameters", createValueList(parameterColumns, row), roundingNote),
    hasMetrics && createSection("Metrics", createValueList(metricColumns, row, 7)),
    createSection("Run", createValueList(runColumns, row, 5)),
  );
}

function createErrorSection({ error, traceback }) {
  return createSection("Error", createHtml("pre", {}, error), traceback && createHtml("pre", {}, traceback));
}

/** Create a section with a button that opens each of `rows`. */
function createLinkSection(title, rows) {
  const buttons = rows.map((row) => {
    const label = `${trialDetails[row].name} (${getStatus(row)})`;
    return createButton(label, () => openTrial(row));
  });
  return createSection(title, createHtml("p", { class: "links" }, buttons));
}

function createLogSection({ name, log }) {
  const placeholder = log === "" ? "It printed nothing." : "It is not in this page.";
  const content = log ? createHtml("pre", { class: "log" }, log) : createNote(placeholder);
  const directory = name.includes("/") ? name : `trials/${name}`;
  const directoryNote = createNote(`Its directory is ${pageData.run_directory}/${directory}`);
  return createSection("End of the log", content, directoryNote);
}

function createCommandSection(row) {
  const { command } = trialDetails[row];
  if (command) return createSection("Command", createCopyableBlock(command));
  if (!pageData.has_commands) return null;
  const printCommand = `${formatTrialCommand("best", row)} --format command`;
  return createSection("To print its command", createCopyableBlock(printCommand));
}

/** Point the Previous and Next buttons at the neighbors of `row` in the table's sort order. */
function updateNavigation(row) {
  const index = selection.sortedRows.indexOf(row);
  for (const [id, offset] of Object.entries({ previous: -1, next: 1 })) {
    const neighborRow = index < 0 ? undefined : selection.sortedRows[index + offset];
    const button = getElement(id);
    button.disabled = neighborRow === undefined;
    button.onclick = () => openTrial(neighborRow);
  }
}

/** Plot each of a trial's `curves`. `container` must be visible, because a plot measures its width. */
function drawTrialCurves(container, curves) {
  const plots = Object.entries(curves).map(([name, curve]) => {
    const path = buildCurvePath(curve);
    const series = [{ color: "completed", width: 2, items: [{ path }] }];
    if (path.length <= MAX_MARKED_CURVE_POINTS) {
      series.push({ color: "completed", marker: "dot", items: path.map((point) => ({ path: [point] })) });
    }
    const nonFinitePoint = findNonFinitePoint(curve);
    if (nonFinitePoint) series.push({ ...NON_FINITE_STYLE, items: [{ path: [nonFinitePoint] }] });
    const notes = [nonFinitePoint && `It turns NaN or infinite at step ${formatInteger(nonFinitePoint[0])}.`];
    const spec = { x: STEP_AXIS, y: { name: "" }, series, notes, hasLegend: false };
    return new Plot(container, name, () => spec, { height: 150 });
  });
  plots.forEach((plot) => plot.draw()); // The grid's column width is final only after all plots are added.
}

function openTrial(row) {
  const trial = trialDetails[row];
  const sameConfigRows = makeRange(trialDetails.length).filter(
    (otherRow) => otherRow !== row && getTrialNumber(otherRow) === getTrialNumber(row),
  );
  const parentRow = getParentRow(row);
  const curveGrid = createHtml("div", { class: "grid small" });
  const exportCommand = `hpo report ${pageData.quoted_run_directory} --csv --curves`;

  const titleParts = [`Trial ${trial.name}`, isWinner(row) && "★", isBaseline(row) && "(baseline)"];
  getElement("trial-name").textContent = titleParts.filter(Boolean).join(" ");
  setChildren(
    getElement("trial-body"),
    trial.error && createErrorSection(trial),
    createValueSections(row),
    sameConfigRows.length > 0 && createLinkSection("The same configuration", sameConfigRows),
    parentRow != null && createLinkSection("Started from", [parentRow]),
    trial.curves && createSection("Curves", curveGrid),
    trial.is_subsampled && createNote(`The page holds only some of this trial's reports. For all: ${exportCommand}`),
    createLogSection(trial),
    createCommandSection(row),
    pageData.can_replay && createSection("Train again", createCopyableBlock(formatTrialCommand("replay", row))),
  );
  updateNavigation(row);

  const dialog = getElement("trial");
  if (!dialog.open) dialog.showModal();
  if (!dialog.contains(document.activeElement) || document.activeElement.disabled) getElement("close").focus();
  dialog.scrollTop = 0;
  dialog.querySelector(".log")?.scrollTo(0, 1e6);
  drawTrialCurves(curveGrid, trial.curves ?? {});
  selection.openRow = row;
  updateFragment();
}

function initTrialDialog() {
  const dialog = getElement("trial");
  Figure.trialHandlers = { describeTrial, openTrial };
  getElement("close").onclick = () => dialog.close();
  dialog.onclose = () => {
    if (dialog.open) return; // The event is asynchronous, and another trial has been opened since.
    selection.openRow = null;
    updateFragment();
  };
  dialog.onmousedown = ({ target, offsetX }) => {
    const isOnBackdrop = target === dialog && (offsetX < 0 || offsetX > dialog.offsetWidth);
    if (isOnBackdrop) dialog.close();
  };
  addEventListener("click", ({ target }) => {
    const row = rowsByName.get(target.closest("[data-trial]")?.dataset.trial);
    if (row !== undefined) openTrial(row);
  });
}
