// DOM construction and number formatting.
// Text enters the page only as text nodes, so a parameter name or a log line is never parsed as HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const COPY_FEEDBACK_MS = 2500;

const getElement = (id) => document.getElementById(id);
const pageData = JSON.parse(getElement("data").textContent);

/**
 * Set `attributes` on `element`, append `children`, and return the element.
 * An attribute named `on...` is an event handler. False or null attributes and falsy children (except 0) are skipped.
 */
function updateElement(element, attributes, children = []) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

function createHtml(tag, attributes = {}, ...children) {
  return updateElement(document.createElement(tag), attributes, children);
}

function createSvg(tag, attributes = {}, ...children) {
  return updateElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

function setChildren(element, ...children) {
  element.replaceChildren();
  updateElement(element, {}, children);
}

function createButton(label, onclick, attributes = {}) {
  return createHtml("button", { type: "button", onclick, ...attributes }, label);
}

/** Create a labeled drop-down list of `optionNames`. `onChange` receives the selected index. */
function createDropdown(label, optionNames, selectedIndex, onChange) {
  const options = optionNames.map((name, index) => createHtml("option", { selected: index === selectedIndex }, name));
  const onchange = () => onChange(select.selectedIndex);
  const select = createHtml("select", { "aria-label": label, onchange }, options);
  return createHtml("label", { class: "menu" }, label, select);
}

/** Create a labeled checkbox. `onChange` receives whether it is checked. */
function createCheckbox(label, checked, onChange) {
  const onchange = () => onChange(input.checked);
  const input = createHtml("input", { type: "checkbox", checked, onchange });
  return createHtml("label", { class: "check" }, input, label);
}

function createCopyableBlock(text) {
  return createHtml("div", { class: "copyable" }, createHtml("pre", {}, text), createButton("Copy"));
}

/** Return `name` as nodes that allow a line break after each dot, slash and underscore. */
function insertWordBreaks(name) {
  return name.split(/(?<=[._/])/).flatMap((segment) => [segment, createHtml("wbr")]);
}

const formatInteger = (value) => value.toLocaleString("en");
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Round `value` to `digits` significant digits, in scientific notation if it is very small or very large. */
function formatNumber(value, digits = 5) {
  if (Number.isInteger(value) && Math.abs(value) < 1e7) return String(value);
  const [mantissa, exponent] = value.toExponential(digits - 1).split("e");
  if (exponent < -4 || exponent > 6) return `${Number(mantissa)}e${Number(exponent)}`;
  return String(Number(`${mantissa}e${exponent}`));
}

const clampValue = (value, low, high) => Math.min(high, Math.max(low, value));
const isInRange = (value, low, high) => value >= (low ?? -Infinity) && value <= (high ?? Infinity);
const compareNumbers = (a, b) => a - b;
const makeRange = (length) => Array.from({ length }, (_, index) => index);

/** Return at most `maxCount` evenly spaced `items`, including the first and the last. */
function subsampleEvenly(items, maxCount) {
  if (items.length <= maxCount) return items;
  const intervalCount = Math.max(1, maxCount - 1);
  return makeRange(maxCount).map((index) => items[Math.round((index * (items.length - 1)) / intervalCount)]);
}

/** Copy the text of a `.copyable` block to the clipboard if the click's `target` is its button. */
async function handleCopyClick({ target }) {
  if (!target.matches(".copyable button")) return;
  const block = target.previousElementSibling;
  getSelection().selectAllChildren(block);
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(block.textContent);
  } catch {
    isCopied = document.execCommand("copy"); // The Clipboard API is unavailable over plain HTTP.
  }
  target.ariaLive = "polite";
  target.textContent = isCopied ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (target.textContent = "Copy"), COPY_FEEDBACK_MS);
}

addEventListener("click", handleCopyClick);
