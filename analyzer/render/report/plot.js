// Draws lines over steps. charts.js says which.
const LINE_COLOURS = ["blue", "amber", "green", "purple", "faint"].map((name) => `var(--${name})`);
const LINE_DASHES = ["none", "7 3", "2 2", "8 2 2 2"];
const PLOT = { width: 440, height: 210, left: 56, right: 428, lane: 24, top: 40, bottom: 186 };
const FARTHEST_LIMIT = 1e5; // times the largest number; an axis that reached farther would flatten the lines
const MOST_MARKS = 40; // of inf and nan on one line

// Non-finite numbers arrive as the strings "nan", "inf" and "-inf".
const isNumber = (value) => typeof value === "number";
const lineStyle = (index) => ({ stroke: LINE_COLOURS[index % LINE_COLOURS.length], "stroke-dasharray": LINE_DASHES[index % LINE_DASHES.length] });

function brief(value, digits = 3) {
  if (!isNumber(value)) return value;
  const [size, rounded] = [Math.abs(value), Number(value.toPrecision(digits))];
  return size && (size >= 1e6 || size < 1e-3) ? rounded.toExponential() : String(rounded);
}

function verticalScale(values) {
  const positive = values.filter((value) => value > 0);
  const log = values.every((value) => value >= 0) && Math.max(...positive) > 100 * Math.min(...positive);
  const shown = log ? positive.map(Math.log10) : values;
  const [low, high] = [Math.min(...shown), Math.max(...shown)];
  const share = (value) => (high > low ? (Math.max(log ? Math.log10(value) : value, low) - low) / (high - low) : 0.5);
  const ticks = shown.length ? [...new Set([low, low / 2 + high / 2, high])].map((tick) => (log ? 10 ** tick : tick)) : [];
  const digits = [3, 5, 7].find((count) => new Set(ticks.map((tick) => brief(tick, count))).size === ticks.length) ?? 7;
  return {
    log,
    ticks: ticks.map((tick) => [tick, brief(tick, digits)]),
    y: (value) => (isNumber(value) ? PLOT.bottom - share(value) * (PLOT.bottom - PLOT.top) : PLOT.lane),
  };
}

// An inf or nan is a cross in a lane above the plot, and the line rises to it.
function plotLine({ points }, index, x, y) {
  const style = lineStyle(index);
  const at = ([step, value]) => `${x(step)},${y(value)}`;
  const path = points.map((point, place) => `${place ? "L" : "M"}${at(point)}`).join("");
  const dots = points.filter(([, value]) => isNumber(value)).map(([step, value]) =>
    svg("circle", { cx: x(step), cy: y(value), r: points.length > 60 ? 1 : 2.5, fill: style.stroke }));
  const bad = points.filter(([, value]) => !isNumber(value));
  const crosses = bad.filter((_, place) => place % Math.ceil(bad.length / MOST_MARKS) === 0).map((point) =>
    svg("path", { class: "cross", d: `M${at(point)}m-3,-3l6,6m0,-6l-6,6` }));
  return [svg("path", { class: "line", d: path, ...style }), dots, crosses];
}

function firstNonFinite(points, x) {
  const [step, value] = points.filter(([, each]) => !isNumber(each)).sort((a, b) => a[0] - b[0])[0] ?? [];
  if (!value) return [];
  return [
    svg("path", { d: `M${x(step)},${PLOT.lane - 8}V${PLOT.bottom}`, stroke: "var(--red-line)" }),
    svg("text", { x: x(step), y: 12, class: "non-finite", "text-anchor": x(step) > PLOT.width / 2 ? "end" : "start" }, `first ${value}: step ${step}`),
    svg("text", { x: PLOT.left - 6, y: PLOT.lane + 4, class: "non-finite", "text-anchor": "end" }, "inf, nan"),
  ];
}

function limitLine([limit, dtype], y) {
  return [
    svg("path", { class: "limit", d: `M${PLOT.left},${y(limit)}H${PLOT.right}` }),
    svg("text", { class: "limit", x: PLOT.left + 4, y: y(limit) + 12 }, `${dtype} ends at ${brief(limit, 5)}`),
  ];
}

function stepAxis([first, last], x, spikes) {
  const middle = Math.round((first + last) / 2);
  const label = (step, anchor, text = String(step)) => svg("text", { class: "step", x: x(step), y: PLOT.height - 6, "text-anchor": anchor }, text);
  return [
    label(first, "start", `step ${first}`),
    last - first > 3 && label(middle, "middle"),
    label(last, "end"),
    spikes.map((step) => svg("path", { class: "spike", d: `M${x(step)},${PLOT.bottom + 2}l4,7h-8z` }, svg("title", {}, `spike in step ${step}`))),
  ];
}

// The picture, its way from a step to a place, and what the title should add.
function plot({ title, steps, spikes = [] }, lines) {
  const [first, last] = steps;
  const x = (step) => PLOT.left + (last > first ? (step - first) / (last - first) : 0.5) * (PLOT.right - PLOT.left);
  const points = lines.flatMap((line) => line.points);
  const values = points.map(([, value]) => value).filter(isNumber);
  const limit = lines.map((line) => line.limit).filter(Boolean).sort((a, b) => a[0] - b[0])[0];
  const isNear = limit && limit[0] < FARTHEST_LIMIT * Math.max(...values);
  const { log, ticks, y } = verticalScale(isNear ? [...values, limit[0]] : values);
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": title, tabindex: 0 },
    ticks.map(([tick, label]) => [
      svg("path", { d: `M${PLOT.left},${y(tick)}H${PLOT.right}`, stroke: "var(--rule)" }),
      svg("text", { x: PLOT.left - 6, y: y(tick) + 4, "text-anchor": "end" }, isNear && tick > 0.999 * limit[0] ? brief(tick, 5) : label),
    ]),
    stepAxis(steps, x, spikes),
    isNear && limitLine(limit, y),
    firstNonFinite(points, x),
    lines.map((line, index) => plotLine(line, index, x, y)),
  );
  const remarks = [log && "log scale", spikes.length && "▲ spike", limit && !isNear && `${limit[1]} ends at ${brief(limit[0], 2)}`];
  return { picture, x, remark: remarks.filter(Boolean).join("; ") };
}
