// The table of selected trials. Only one page of rows is in the DOM, so that sorting 10,000 trials is immediate.

const PAGE_SIZE = 25;

function initTable(section) {
  const visibleColumns = columns.filter((column) => column.in_table && column !== builtinColumns.trial);
  const [previousButton, nextButton] = section.querySelectorAll(".pager button");
  let pageStart = 0;
  let sortColumn = null;
  let sortDirection = 1;

  function createRow(row) {
    const trialButton = createButton(formatCell(builtinColumns.trial, row), null, { class: "link" });
    const cells = visibleColumns
      .filter((column) => column !== builtinColumns.trial)
      .map((column) => createHtml("td", {}, createHtml("span", {}, formatCell(column, row))));
    const baselineLabel = isBaseline(row) && createHtml("small", {}, " baseline");
    const attributes = { "data-trial": trialDetails[row].name };
    if (isWinner(row)) attributes.class = "winner-row";
    else if (isInfeasible(row)) attributes.class = "infeasible";
    return createHtml("tr", attributes, createHtml("td", {}, trialButton, baselineLabel), cells);
  }

  function renderPage(start) {
    const rows = selection.sortedRows;
    const end = Math.min(start + PAGE_SIZE, rows.length);
    pageStart = start;
    setChildren(section.querySelector("tbody"), rows.slice(start, end).map(createRow));
    section.querySelector(".pager span").textContent = rows.length
      ? `${formatInteger(start + 1)} to ${formatInteger(end)} of ${formatInteger(rows.length)}`
      : "No trial passes the filters";
    previousButton.disabled = start === 0;
    nextButton.disabled = end === rows.length;
  }

  /** Order two rows by `sortColumn`, with missing values last in either direction. */
  function compareRows(rowA, rowB) {
    const valueA = sortColumn.values[rowA];
    const valueB = sortColumn.values[rowB];
    if (valueA == null || valueB == null) return Number(valueA == null) - Number(valueB == null);
    return sortDirection * (valueA - valueB);
  }

  function sortRows() {
    selection.sortedRows = sortColumn ? [...selection.rows].sort(compareRows) : selection.rows;
    renderPage(0);
  }

  function describeSort(column) {
    if (column !== sortColumn) return "none";
    return sortDirection > 0 ? "ascending" : "descending";
  }

  function createHeaderCell(column) {
    function sortByColumn() {
      sortDirection = sortColumn === column ? -sortDirection : 1;
      sortColumn = column;
      for (const sibling of cell.parentNode.cells) sibling.ariaSort = "none";
      cell.ariaSort = describeSort(column);
      sortRows();
    }
    const button = createButton(insertWordBreaks(column.name), null, { class: "link" });
    const cell = createHtml("th", { "aria-sort": describeSort(column), onclick: sortByColumn }, button);
    return cell;
  }

  /** Rebuild the header from `visibleColumns`. The order and the page stay, unless the sort column is hidden. */
  function renderTable() {
    const headerColumns = [...new Set([builtinColumns.trial, ...visibleColumns])];
    setChildren(section.querySelector("thead"), createHtml("tr", {}, headerColumns.map(createHeaderCell)));
    if (sortColumn && !headerColumns.includes(sortColumn)) {
      sortColumn = null;
      sortRows();
    } else {
      renderPage(pageStart);
    }
  }

  section.querySelector(".head").append(createColumnPicker("Columns", visibleColumns, renderTable));
  previousButton.onclick = () => renderPage(pageStart - PAGE_SIZE);
  nextButton.onclick = () => renderPage(pageStart + PAGE_SIZE);
  selection.listeners.push(sortRows);
  renderTable();
}
