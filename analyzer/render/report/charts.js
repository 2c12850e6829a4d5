const LINE_STYLES = [
  ["var(--blue)", "none"],
  ["var(--amber)", "7 3"],
  ["var(--green)", "2 2"],
  ["var(--purple)", "8 2 2 2"],
  ["var(--faint)", "4 5"],
];
const PLOT = { width: 440, height: 200, left: 62, right: 425, top: 28, bottom: 176 };

// Non-finite numbers arrive as the strings "nan", "inf" and "-inf".
const isNumber = (value) => typeof value === "number";

function brief(value) {
  const size = Math.abs(value);
  return size && (size >= 1e5 || size < 1e-3) ? value.toExponential(1) : String(Number(value.toPrecision(3)));
}

function verticalScale(values) {
  const positive = values.filter((value) => value > 0);
  const log = values.every((value) => value >= 0) && Math.max(...positive) > 100 * Math.min(...positive);
  const shown = log ? positive.map(Math.log10) : values;
  const [low, high] = [Math.min(...shown), Math.max(...shown)];
  const share = (value) => (high > low ? (Math.max(log ? Math.log10(value) : value, low) - low) / (high - low) : 0.5);
  const ticks = shown.length ? [...new Set([low, low / 2 + high / 2, high])] : [];
  return {
    log,
    ticks: ticks.map((tick) => (log ? 10 ** tick : tick)),
    y: (value) => PLOT.bottom - share(value) * (PLOT.bottom - PLOT.top),
  };
}

function chartLine({ name, points }, [stroke, dashes], x, y) {
  const path = points.map(([step, value], index) => {
    const joined = index && isNumber(points[index - 1][1]);
    return isNumber(value) ? `${joined ? "L" : "M"}${x(step)},${y(value)}` : "";
  });
  const dots = points.filter(([, value]) => isNumber(value)).map(([step, value]) => {
    const place = { cx: x(step), cy: y(value), r: points.length > 60 ? 1 : 2.5 };
    const hoverArea = { stroke: "transparent", "stroke-width": 8 };
    return svg("circle", { ...place, ...hoverArea, fill: stroke }, svg("title", {}, `${name}, step ${step}: ${value}`));
  });
  return [svg("path", { d: path.join(""), fill: "none", stroke, "stroke-width": 1.6, "stroke-dasharray": dashes }), dots];
}

function nonFiniteMarks(points, x) {
  const bad = points.filter(([, value]) => !isNumber(value)).sort((a, b) => a[0] - b[0]);
  if (!bad.length) return [];
  const [step, value] = bad[0];
  const anchor = x(step) > PLOT.width / 2 ? "end" : "start";
  const strokes = [...new Set(bad.map(([at]) => `M${x(at)},${PLOT.top - 8}v6`))].join("");
  return [
    svg("path", { d: `M${x(step)},${PLOT.top - 8}V${PLOT.bottom}${strokes}`, stroke: "var(--red-line)", "stroke-width": 2 }),
    svg("text", { x: x(step), y: 14, class: "non-finite", "text-anchor": anchor }, `first ${value}: step ${step}`),
  ];
}

function chartBlock({ title, lines }) {
  const points = lines.flatMap((line) => line.points);
  const steps = points.map(([step]) => step);
  const [first, last] = [Math.min(...steps), Math.max(...steps)];
  const x = (step) => PLOT.left + (last > first ? (step - first) / (last - first) : 0.5) * (PLOT.right - PLOT.left);
  const { log, ticks, y } = verticalScale(points.map(([, value]) => value).filter(isNumber));
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": title },
    ticks.map((tick) => [
      svg("path", { d: `M${PLOT.left},${y(tick)}H${PLOT.right}`, stroke: "var(--rule)" }),
      svg("text", { x: PLOT.left - 6, y: y(tick) + 4, "text-anchor": "end" }, brief(tick)),
    ]),
    svg("text", { x: x(first), y: PLOT.height - 6 }, `step ${first}`),
    last > first && svg("text", { x: x(last), y: PLOT.height - 6, "text-anchor": "end" }, String(last)),
    nonFiniteMarks(points, x),
    lines.map((line, index) => chartLine(line, LINE_STYLES[index], x, y)),
  );
  const swatch = ([stroke, dashes]) => svg("path", { d: "M0,7h22", stroke, "stroke-width": 2, "stroke-dasharray": dashes });
  const legend = lines[0].name !== title && legendOf(lines.map(({ name }, index) => [swatch(LINE_STYLES[index]), name]));
  return html("figure", { class: "chart" }, html("h3", {}, log ? `${title} (log scale)` : title), picture, legend);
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
