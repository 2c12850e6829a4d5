const MOST_CHOSEN = 20; // as many as there are styles of line
const chartsWithChoice = new Map(); // by their key in the address

function addToChart(key, name) {
  const chart = chartsWithChoice.get(key);
  chart?.add(name);
  chart?.figure.scrollIntoView({ block: "nearest" });
}

function swatch(index) {
  return svg("svg", { width: 22, height: 12 }, svg("path", { d: "M0,7h22", "stroke-width": 2, ...lineStyle(index) }));
}

// The numbers of the step under the pointer, or of the one that the arrow keys reached.
function withReadout({ picture, x }, lines) {
  const steps = [...new Set(lines.flatMap(({ points }) => points.map(([step]) => step)))].sort((a, b) => a - b);
  const [readout, cursor] = [html("div", { class: "readout", hidden: "" }), svg("path", { class: "cursor" })];
  let current = -1;

  function show(index) {
    const step = steps[(current = index)];
    readout.hidden = step === undefined;
    cursor.setAttribute("d", readout.hidden ? "M0,0" : `M${x(step)},${PLOT.lane}V${PLOT.bottom}`);
    const rows = lines.map(({ name, points }, at) => {
      // The lines of a long run do not all keep the same steps.
      const [own, value] = points.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a));
      return html("div", {}, swatch(at), own === step ? `${name}: ` : `${name}, in step ${own}: `, html("strong", {}, brief(value, 7)));
    });
    readout.replaceChildren(html("div", {}, `step ${step}`, rows));
    const left = (100 * x(step)) / PLOT.width; // beside the cursor, on the side with more room
    readout.style.cssText = left < 50 ? `left: ${left + 2}%; max-width: ${98 - left}%` : `right: ${102 - left}%; max-width: ${left - 2}%`;
  }

  function point(event) {
    const frame = picture.getBoundingClientRect();
    const gaps = steps.map((step) => Math.abs(x(step) - ((event.clientX - frame.x) / frame.width) * PLOT.width));
    show(gaps.indexOf(Math.min(...gaps)));
  }

  function keydown({ key }) {
    const way = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (way) show(Math.max(0, Math.min(steps.length - 1, current + way)));
  }

  const pointerleave = (event) => event.pointerType === "mouse" && show(-1); // a finger leaves at once
  fill(picture, { pointermove: point, pointerdown: point, pointerleave, keydown, blur: () => show(-1) }, [cursor]);
  return html("div", { class: "plot" }, picture, readout);
}

function chartParts(block, lines) {
  const drawn = plot(block, lines);
  return [html("h3", {}, block.title, html("span", { class: "faint" }, drawn.remark)), withReadout(drawn, lines)];
}

function lineChooser({ key, noun }, names, add) {
  const list = html("datalist", { id: `${key}-names` }, [...names].sort().map((value) => html("option", { value })));
  function take(name) {
    if (name === undefined) return;
    add(name);
    field.value = "";
  }
  const exact = () => names.find((name) => name === field.value);
  // A pick from the list counts at once. Typing waits for Enter, since one name may begin with another.
  const input = (event) => event.inputType !== "insertText" && !event.inputType?.startsWith("delete") && take(exact());
  const keydown = (event) => event.key === "Enter" && field.value && take(exact() ?? names.find((name) => name.includes(field.value)));
  const label = `Add a ${noun}`;
  const field = html("input", { type: "search", list: list.id, placeholder: `${label} (${names.length})`, "aria-label": label, input, keydown });
  return [field, list];
}

function chartOfChoice(block) {
  const { key, first } = block.choice;
  const names = block.lines.map((line) => line.name);
  const [drawing, legend] = [html("div"), html("div", { class: "legend" })];
  const chosen = () =>
    address.get(key)?.split(",").filter((at) => /^\d+$/.test(at) && at < names.length).map(Number) ?? [...names.keys()].slice(0, first);
  const choose = (indices) => address.go({ [key]: [...new Set(indices)].slice(-MOST_CHOSEN).join(","), at: "timeline" });
  const add = (name) => names.includes(name) && choose([...chosen(), names.indexOf(name)]);
  const entry = (at, index) =>
    button([swatch(index), names[at], " ×"], () => choose(chosen().filter((each) => each !== at)), { "aria-label": `Remove ${names[at]}` });
  address.watch([key], () => {
    drawing.replaceChildren(...chartParts(block, chosen().map((at) => block.lines[at])));
    legend.replaceChildren(...chosen().map(entry));
  });
  const figure = html("figure", { class: "chart", id: `${key}-chart` }, drawing, legend, lineChooser(block.choice, names, add));
  chartsWithChoice.set(key, { add, figure });
  return figure;
}

function chartBlock(block) {
  if (block.choice) return chartOfChoice(block);
  const entries = block.lines.map(({ name }, index) => html("span", {}, swatch(index), name));
  const legend = block.lines[0].name !== block.title && html("div", { class: "legend" }, entries);
  return html("figure", { class: "chart" }, chartParts(block, block.lines), legend);
}

function barsBlock({ title, bars }) {
  const logs = bars.map(([, size]) => size).filter((size) => isNumber(size) && size > 0).map(Math.log10);
  const [low, high] = [Math.min(...logs) - 1, Math.max(...logs)];
  const rows = bars.map(([name, size, label]) => {
    const bar = html("div", { class: isNumber(size) ? "bar" : "bar non-finite" });
    if (isNumber(size)) bar.style.width = size > 0 ? `${(100 * (Math.log10(size) - low)) / (high - low)}%` : "0";
    return [html("span", {}, name), bar, html("span", {}, label)];
  });
  return [html("h3", {}, title), html("div", { class: "scroll" }, html("div", { class: "bars" }, rows))];
}
