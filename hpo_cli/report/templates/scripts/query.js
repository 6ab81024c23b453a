// The search box's query language. A query consists of:
//   #12             the trial with that number
//   width=512       a comparison of a column, with =, !=, <, <=, > or >=
//   other words     a phrase, if a line of some trial's error or log has it. Otherwise each word must be one of the
//                   trial's values, or be in the same line as the other words that are not.

const NUMBER_PATTERN = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/;
const COMPARISON_PATTERN = /([^\s=!<>]+)\s*(==?|!=|<=?|>=?)\s*([^\s=!<>]\S*)/g;
const ORDER_OPERATORS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };

/** Return the predicates on a row that the query `text` stands for. Case is ignored. */
function parseQuery(text) {
  const predicates = [];
  const remainder = text.toLowerCase().replace(COMPARISON_PATTERN, (comparison, name, operator, operand) => {
    const column = findColumn(name);
    if (!column) return comparison;
    predicates.push(createComparisonPredicate(column, operator, operand));
    return " ";
  });
  const words = [];
  for (const word of remainder.split(/\s+/).filter(Boolean)) {
    if (/^#\d+$/.test(word)) predicates.push((row) => `#${trialDetails[row].name}` === word);
    else words.push(word);
  }
  return words.length ? [...predicates, createWordsPredicate(words)] : predicates;
}

/** Return the column called `name`, or else the only one whose dotted name ends with it. */
function findColumn(name) {
  const exactColumn = columns.find((column) => column.name.toLowerCase() === name);
  const nestedColumns = columns.filter((column) => column.name.toLowerCase().endsWith(`.${name}`));
  return exactColumn ?? (nestedColumns.length === 1 ? nestedColumns[0] : undefined);
}

/** Return the value of `column` in `row`: a number, a category in lower case, or null. */
function getComparableValue(column, row) {
  const value = column.values[row];
  if (value == null || !column.levels) return value;
  const level = column.levels[value].toLowerCase();
  return NUMBER_PATTERN.test(level) ? Number(level) : level;
}

function createComparisonPredicate(column, operator, operand) {
  const getValue = (row) => getComparableValue(column, row);
  if (operator in ORDER_OPERATORS) {
    return (row) => typeof getValue(row) === "number" && ORDER_OPERATORS[operator](getValue(row), Number(operand));
  }
  const exactValue = NUMBER_PATTERN.test(operand) ? Number(operand) : operand;
  const isExact = (value) => value === exactValue;
  const isNear = (value) => (typeof value === "string" ? value.startsWith(operand) : isWrittenAs(value, operand));
  const isEqual = allRows.map(getValue).some(isExact) ? isExact : isNear;
  return (row) => getValue(row) != null && isEqual(getValue(row)) === (operator !== "!=");
}

/** Return whether `text` is the number `value`, or a decimal to which `value` is rounded or truncated. */
function isWrittenAs(value, text) {
  if (!NUMBER_PATTERN.test(text)) return false;
  if (value === Number(text)) return true;
  if (Number.isInteger(value) || !/[.e]/.test(text)) return false;
  const [mantissa, exponent = 0] = text.split("e");
  const lastDigitUnit = 10 ** (exponent - (mantissa.split(".")[1] ?? "").length);
  const excess = (Math.sign(value) * (value - Number(text))) / lastDigitUnit;
  return excess >= -0.5 && excess < 1;
}

/** Return a pattern for `words` in sequence. A number in it matches only from its start, and an integer only whole. */
function createTextPattern(words) {
  const phrase = words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("[ \\t]+");
  const start = /^\d/.test(words[0]) ? "(?<!\\d\\.?)" : "";
  const end = /(^|[^\d.])\d+$/.test(words.at(-1)) ? "(?!\\.?\\d)" : "";
  return new RegExp(start + phrase + end);
}

function createWordsPredicate(words) {
  const phrasePattern = createTextPattern(words);
  const hasPhrase = (row) => phrasePattern.test(getOutputText(row));
  if (words.length > 1 && allRows.some(hasPhrase)) return hasPhrase;

  const terms = words.map((word) => ({ pattern: createTextPattern([word]), isValue: createValuePredicate(word) }));
  return (row) => {
    const patterns = terms.filter(({ isValue }) => !isValue(row)).map(({ pattern }) => pattern);
    const hasAllPatterns = (text) => patterns.every((pattern) => pattern.test(text));
    const text = getOutputText(row);
    return hasAllPatterns(text) && (patterns.length < 2 || text.split("\n").some(hasAllPatterns));
  };
}

/** Return a predicate for whether `word` is in one of a row's categories, or is one of its parameters or metrics. */
function createValuePredicate(word) {
  const pattern = createTextPattern([word]);
  // A cause is labeled with the error of only its first trial.
  const levelMatches = categoricalColumns
    .filter((column) => column !== builtinColumns.cause)
    .map(({ values, levels }) => [values, levels.map((level) => pattern.test(level.toLowerCase()))]);
  const numericColumns = NUMBER_PATTERN.test(word) ? [...parameterColumns, ...metricColumns] : [];
  const isNumberMatch = (value) => typeof value === "number" && isWrittenAs(value, word);
  return (row) =>
    levelMatches.some(([values, isMatchByLevel]) => isMatchByLevel[values[row]]) ||
    numericColumns.some((column) => isNumberMatch(getComparableValue(column, row)));
}

const outputTextCache = [];

/** Return the error, traceback and log of `row`, in lower case. */
function getOutputText(row) {
  const { error, traceback, log } = trialDetails[row];
  outputTextCache[row] ??= [error, traceback, log].join("\n").toLowerCase();
  return outputTextCache[row];
}
