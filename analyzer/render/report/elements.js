"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const opsById = new Map(data.ops.map((op) => [op.id, op]));

// Children that are strings become text nodes. Nothing in these scripts parses markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child));
  return node;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Findings put `identifiers` between backticks.
function prose(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html("code", {}, part) : part));
}

function button(label, click, attributes = {}) {
  return html("button", { type: "button", click, ...attributes }, label);
}

function onActivate(node, action) {
  function keydown(event) {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault(); // Space would scroll the page
    action();
  }
  return fill(node, { tabindex: 0, click: action, keydown }, []);
}

function unlessForbidden(action) {
  try {
    return action();
  } catch (error) {
    if (!(error instanceof DOMException)) throw error;
  }
}

function tableRow({ cells, op, style, chart }) {
  const isShort = (text) => text.length < (text.includes(" ") ? 24 : 36);
  const cell = (text) => html("td", { class: isShort(text) && "short" }, style === "code" ? text : prose(text));
  const row = html("tr", { class: style }, cells.map(cell));
  if (!op && !chart) return row;
  row.classList.add("link");
  if (chart) return onActivate(row, () => addToChart(...chart));
  row.dataset.op = op;
  row.classList.toggle("selected", op === address.get("op"));
  return onActivate(row, () => showOp(op));
}

function tableOf(columns, body) {
  const head = columns.some(Boolean) && html("thead", {}, html("tr", {}, columns.map((name) => html("th", {}, name))));
  return html("div", { class: "scroll" }, html("table", {}, head, body));
}

function legendOf(entries) {
  const entry = ([swatch, text]) => html("span", {}, svg("svg", { width: 22, height: 12 }, swatch), text);
  return html("div", { class: "legend" }, entries.map(entry));
}
