// The side panel: the op or box that the address names, or else the report's subject.
const NON_FINITE = /\b(nan|inf)\b/;
const MARKS = { culprit: "culprit", born: "born here", carries: "carries it", holds: "passes it on", harmless: "harmless", parts: "runs part" };

const showOp = (op) => address.go({ op, box: null });
const closeDetails = () => address.go({ op: null, box: null });

function opLink(id, label = `${opsById.get(id).title} (${id})`) {
  return button(label, () => showOp(id), { class: "op-link", "data-op": id });
}

function valueItem([form, contents, moments, producer]) {
  const parts = [html("code", {}, form), html("strong", {}, contents), html("span", { class: "faint" }, moments)];
  const item = html("div", { class: NON_FINITE.test(contents) ? "item holds" : "item" }, parts);
  if (!producer) return item;
  if (!opsById.has(producer)) {
    return fill(item, {}, [html("span", { class: "faint" }, prose(`from an op that this page leaves out: \`nananalyze show TRACE ${producer}\``))]);
  }
  item.classList.add("link");
  item.append(html("span", { class: "op-link" }, `from ${opsById.get(producer).title} (${producer})`));
  return onActivate(fill(item, { role: "button", "data-op": producer }, []), () => showOp(producer));
}

function valueList(title, values) {
  return values.length ? html("div", { "data-list": title }, html("h3", {}, title), values.map(valueItem)) : [];
}

function opFacts(op) {
  const frame = ([place, code, own]) =>
    html("div", { class: own ? "item" : "item faint" }, html("span", {}, place), html("code", {}, code));
  return [
    html("p", { class: "faint" }, [`op ${op.id}`, op.phase, op.module, MARKS[op.style]].filter(Boolean).join(" · ")),
    op.arguments.length && html("p", {}, html("code", {}, op.arguments.join(", "))),
    valueList("inputs", op.inputs),
    valueList("outputs", op.outputs),
    opsById.has(op.forward) && html("p", { class: "forward" }, "forward op: ", opLink(op.forward)),
    html("h3", {}, "stack, innermost first"),
    data.stacks[op.stack].map((index) => frame(data.frames[index])).reverse(),
  ];
}

function opDetails(op) {
  return [html("h2", {}, op.title), opFacts(op)];
}

function boxDetails(box) {
  const op = opsById.get(box.op);
  const lists = Object.entries(box.lists).map(([title, values]) => valueList(title, values));
  return [
    html("h2", {}, box.title),
    box.notes.map((note) => html("p", {}, prose(note))),
    box.span && html("p", {}, button("List its ops", () => searchOps(box.span))),
    box.ran.length > 1 && html("p", {}, "ran ", box.ran.map((id, at) => [at && ", ", opLink(id, opsById.get(id).title.split(" ")[0])])),
    op && op.title !== box.title && html("h3", {}, op.phase === "backward" ? op.title : `forward op ${op.title}`),
    op ? opFacts(op) : lists,
  ];
}

function chosenDetails() {
  const box = currentGraph()?.boxes[address.get("box")];
  const id = address.get("op");
  if (box?.title !== undefined) return boxDetails(box);
  if (opsById.has(id)) return opDetails(opsById.get(id));
  return id && html("p", {}, "This page holds no op ", html("code", {}, id), ".");
}

function showDetails() {
  const panel = document.getElementById("details");
  const hadFocus = panel.contains(document.activeElement);
  const chosen = chosenDetails();
  const hint = html("p", { class: "faint" }, "Click a box in the graph or an op in a table to see it here.");
  const resting = data.subject ? opDetails(opsById.get(data.subject)) : hint;
  panel.replaceChildren(html("div", {}, chosen && button("Close", closeDetails, { class: "close" }), chosen || resting));
  panel.classList.toggle("open", Boolean(chosen));
  panel.scrollTop = 0;
  if (hadFocus) panel.focus({ preventScroll: true }); // so that Tab goes on from here to the next operand
  for (const row of document.querySelectorAll("tr[data-op]")) row.classList.toggle("selected", row.dataset.op === address.get("op"));
}

function followSelection() {
  address.watch(["op", "graph", "box"], showDetails);
  addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.target.value) return; // in a search field, Esc first clears the text
    if (document.getElementById("details").classList.contains("open")) closeDetails();
    else if (event.target.closest?.("#graph")) leaveFold();
  });
}
