const ROWS_AT_A_TIME = 200;
const MARKS = { culprit: "culprit", carries: "carries it", holds: "inf or nan", parts: "runs part" };
const NON_FINITE = /\b(nan|inf)\b/;

function showDetails(content) {
  const panel = document.getElementById("details");
  const close = html("button", { type: "button", class: "close", click: () => panel.classList.remove("open") }, "Close");
  panel.replaceChildren(html("div", {}, close, content));
  panel.classList.add("open");
  panel.scrollTop = 0;
}

function valueList(title, values) {
  const item = ([form, contents, moments]) =>
    html(
      "div",
      { class: NON_FINITE.test(contents) ? "item holds" : "item" },
      html("code", {}, form),
      html("strong", {}, contents),
      html("span", { class: "faint" }, moments),
    );
  return values.length ? [html("h3", {}, title), values.map(item)] : [];
}

function opFacts(op) {
  const frame = ([place, code, own]) =>
    html("div", { class: own ? "item" : "item faint" }, html("span", {}, place), html("code", {}, code));
  return [
    html("p", { class: "faint" }, [`op ${op.id}`, op.phase, op.module, MARKS[op.style]].filter(Boolean).join(" · ")),
    op.arguments.length && html("p", {}, html("code", {}, op.arguments.join(", "))),
    valueList("inputs", op.inputs),
    valueList("outputs", op.outputs),
    html("h3", {}, "stack, innermost first"),
    data.stacks[op.stack].map((index) => frame(data.frames[index])).reverse(),
  ];
}

function opDetails(op) {
  return [html("h2", {}, op.title), opFacts(op)];
}

function boxDetails(box) {
  const op = opsById.get(box.op);
  return [
    html("h2", {}, box.title),
    box.notes.map((note) => html("p", {}, prose(note))),
    Object.entries(box.lists).map(([title, values]) => valueList(title, values)),
    op && box.forward && html("h3", {}, `made by ${op.title}`),
    op && opFacts(op),
  ];
}

function opRow(op) {
  const output = op.outputs.find(([, contents]) => NON_FINITE.test(contents)) ?? op.outputs[0];
  const cells = [op.id, op.title, op.module, op.line, output ? `${output[0]}: ${output[1]}` : "", MARKS[op.style] ?? ""];
  const names = [...op.inputs, ...op.outputs].map(([form]) => form);
  return { cells, op: op.id, style: op.style, text: [...cells, op.phase, op.code, ...names].join(" ").toLowerCase() };
}

function opsBlock({ total }) {
  const rows = data.ops.map(opRow);
  const body = html("tbody");
  const count = html("span", { class: "faint", id: "op-count" });
  const more = html("button", { type: "button", click: showMore }, "Show more");
  const placeholder = "Search by op, module, line, code, phase or tensor";
  const search = html("input", { type: "search", class: "grow", placeholder, "aria-label": "Search ops", input: filter });
  const onlyMarked = html("input", { type: "checkbox", change: filter });
  let matches;

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/);
    matches = rows.filter((row) => (row.style || !onlyMarked.checked) && words.every((word) => row.text.includes(word)));
    const kept = rows.length < total ? ` kept here, out of ${total.toLocaleString("en")}` : "";
    count.textContent = `${matches.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} ops${kept}`;
    body.replaceChildren();
    showMore();
  }

  function showMore() {
    body.append(...matches.slice(body.children.length, body.children.length + ROWS_AT_A_TIME).map(tableRow));
    more.hidden = body.children.length === matches.length;
  }

  filter();
  return [
    html("div", { class: "toolbar" }, search, html("label", {}, onlyMarked, " marked only")),
    tableOf(["id", "op", "module", "line", "output", "mark"], body),
    html("p", {}, count, " ", more),
  ];
}
