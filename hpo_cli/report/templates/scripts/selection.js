// The run's trials, and the one filtered selection of them that the table and every chart display.
// A trial is identified by its row index, and rows are ordered from best to worst. Earlier repeats and auxiliary
// trials start at row `pageData.trial_count`, and are never selected.

const { columns, details: trialDetails } = pageData;
const filterColumns = (...kinds) => columns.filter((column) => kinds.includes(column.kind));
const builtinColumns = Object.fromEntries(filterColumns("builtin").map((column) => [column.id, column]));
const objectiveColumns = filterColumns("objective");
const parameterColumns = filterColumns("parameter");
const metricColumns = filterColumns("objective", "metric");
const categoricalColumns = columns.filter((column) => column.levels);
const allRows = makeRange(pageData.trial_count);
const rowsByName = new Map(trialDetails.map(({ name }, row) => [name, row]));

function formatCell(column, row, digits) {
  const value = column.values[row];
  if (value == null) return "";
  if (column.levels) return column.levels[value];
  return Number.isSafeInteger(value) ? String(value) : formatNumber(value, digits);
}

/** Return whether the categorical `column`, which may be undefined, has `level` in `row`. */
const hasLevel = (column, row, level) => Boolean(column) && formatCell(column, row) === level;
const getStatus = (row) => formatCell(builtinColumns.status, row);
const getTrialNumber = (row) => builtinColumns.trial.values[row];
const getParentRow = (row) => rowsByName.get(String(builtinColumns.parent?.values[row]));
const compareTrialNumbers = (rowA, rowB) => getTrialNumber(rowA) - getTrialNumber(rowB);
const isWinner = (row) => row === pageData.winner_row;
const isBaseline = (row) => row === pageData.baseline_row;
const isEligible = (row) => row < pageData.eligible_count;
const isInfeasible = (row) => hasLevel(builtinColumns.constraints, row, "infeasible");
const isParetoOptimal = (row) => hasLevel(builtinColumns.front, row, "Pareto-optimal");

const selection = {
  rows: allRows,
  /** The same rows, in the table's sort order. */
  sortedRows: allRows,
  /** The row that the dialog shows, or null. */
  openRow: null,
  /** The text in the search box. */
  query: "",
  /**
   * Maps a column to `{ low, high }`, either of which may be null, or to `{ levels }`, a set of level indices.
   * With `includesFailed`, a filter also passes the failed trials that have no value in the column.
   */
  filters: new Map(),
  /** Called after `rows` changes. */
  listeners: [],

  applyFilters() {
    const predicates = [
      ...[...this.filters].map(([column, filter]) => createFilterPredicate(column, filter)),
      ...parseQuery(this.query),
    ];
    this.rows = allRows.filter((row) => predicates.every((predicate) => predicate(row)));
    this.listeners.forEach((listener) => listener());
  },

  /** Set a filter for each `[column, low, high, includesFailed]` in `ranges`. Axes that are not columns are skipped. */
  setRanges(ranges) {
    for (const [column, low, high, includesFailed] of ranges) {
      if (!column.values) continue;
      if (column.levels) {
        const levels = makeRange(column.levels.length).filter((level) => isInRange(level, low, high));
        this.filters.set(column, { levels: new Set(levels), includesFailed });
      } else {
        this.filters.set(column, { low, high, includesFailed });
      }
    }
    refreshFilters();
  },

  /** Clear all filters and the query, and then set `ranges`. */
  resetFilters(ranges = []) {
    this.filters.clear();
    this.query = "";
    this.setRanges(ranges);
  },

  removeFilter(column) {
    this.filters.delete(column);
    refreshFilters();
  },
};

function createFilterPredicate({ values }, { levels, low, high, includesFailed }) {
  if (!levels && low == null && high == null) return () => true;
  return (row) => {
    if (values[row] == null) return includesFailed && getStatus(row) === "failed";
    return levels ? levels.has(values[row]) : isInRange(values[row], low, high);
  };
}

/** Return `[at most maxCount rows, caption note]`: a tenth from the best `rows`, and the others evenly spaced. */
function sampleRows(rows, maxCount) {
  if (rows.length <= maxCount) return [rows, ""];
  const topCount = Math.ceil(maxCount / 10);
  const sampledRows = [...rows.slice(0, topCount), ...subsampleEvenly(rows.slice(topCount), maxCount - topCount)];
  const counts = `${formatInteger(maxCount)} of ${formatCount(rows.length, "trial")}`;
  return [sampledRows, `Shows ${counts}: the best, and an even spread of the rest.`];
}

function createLevelCheckboxes(column) {
  const selectedLevels = selection.filters.get(column)?.levels ?? new Set(makeRange(column.levels.length));
  return column.levels.map((label, level) =>
    createCheckbox(label, selectedLevels.has(level), (isChecked) => {
      if (isChecked) selectedLevels.add(level);
      else selectedLevels.delete(level);
      if (selectedLevels.size === column.levels.length) selection.filters.delete(column);
      else selection.filters.set(column, { ...selection.filters.get(column), levels: selectedLevels });
      selection.applyFilters();
    }),
  );
}

function createRangeInputs(column, filter) {
  return Object.entries({ low: "from", high: "to" }).map(([bound, label]) => {
    const input = createHtml("input", {
      type: "number",
      step: "any",
      value: filter[bound],
      "aria-label": `${column.name} ${label}`,
      oninput: () => {
        filter[bound] = Number.isNaN(input.valueAsNumber) ? null : input.valueAsNumber;
        selection.applyFilters();
      },
    });
    return createHtml("label", {}, `${label} `, input);
  });
}

function createFilterChip([column, filter]) {
  function setIncludesFailed(isChecked) {
    (selection.filters.get(column) ?? filter).includesFailed = isChecked;
    selection.applyFilters();
  }
  return createHtml(
    "div",
    { class: "chip", role: "group", "aria-label": column.name },
    createHtml("b", {}, insertWordBreaks(column.name)),
    column.levels ? createLevelCheckboxes(column) : createRangeInputs(column, filter),
    filter.includesFailed && createCheckbox("or failed", true, setIncludesFailed),
    createButton("×", () => selection.removeFilter(column), { "aria-label": `Remove the filter on ${column.name}` }),
  );
}

/** Rebuild the filter controls from `selection`, and apply its filters. */
function refreshFilters() {
  const chipFilters = [...selection.filters].filter(([column]) => column !== builtinColumns.status);
  setChildren(getElement("statuses"), createLevelCheckboxes(builtinColumns.status));
  setChildren(getElement("chips"), chipFilters.map(createFilterChip));
  getElement("search").value = selection.query;
  selection.applyFilters();
}

function showSelectedCount() {
  const isFiltered = selection.rows.length < pageData.trial_count;
  const prefix = isFiltered ? `${formatInteger(selection.rows.length)} of` : "All";
  getElement("selected").textContent = `${prefix} ${formatCount(pageData.trial_count, "trial")}`;
}

function initFilters() {
  const filterableColumns = columns.filter((column) => column !== builtinColumns.status);
  const columnSelect = getElement("filter-by");
  columnSelect.append(...filterableColumns.map((column) => createHtml("option", {}, column.name)));
  getElement("add-filter").onclick = () => {
    const column = filterableColumns[columnSelect.selectedIndex];
    if (!selection.filters.has(column)) selection.setRanges([[column, null, null]]);
    const chip = [...getElement("chips").children].find((element) => element.ariaLabel === column.name);
    chip.querySelector("input")?.focus();
  };
  getElement("search").oninput = ({ target }) => {
    selection.query = target.value;
    selection.applyFilters();
  };
  getElement("clear").onclick = () => selection.resetFilters();
  selection.listeners.unshift(showSelectedCount);
}

/** Create a collapsible list of checkboxes that add columns to the array `visibleColumns` or remove them. */
function createColumnPicker(label, visibleColumns, onChange) {
  const checkboxes = columns.map((column) =>
    createCheckbox(column.name, visibleColumns.includes(column), (isChecked) => {
      if (isChecked) visibleColumns.push(column);
      else visibleColumns.splice(visibleColumns.indexOf(column), 1);
      onChange();
    }),
  );
  const summary = createHtml("summary", {}, label);
  return createHtml("details", { class: "picker" }, summary, createHtml("div", {}, checkboxes));
}

/** Create a drop-down list of the columns in `options`. `onChange` receives the selected column. */
function createColumnDropdown(label, options, selectedColumn, onChange) {
  const names = options.map((column) => column.name);
  return createDropdown(label, names, options.indexOf(selectedColumn), (index) => onChange(options[index]));
}
