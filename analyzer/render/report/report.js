function paragraphBlock({ text, style, label }) {
  return html("p", { class: style }, label && html("strong", {}, `${label}: `), prose(text));
}

function sourceBlock({ title, lines, marked, style }) {
  const line = ([number, text]) =>
    html("div", { class: number === marked && style }, html("span", {}, `${number === marked ? "> " : ""}${number}`), text);
  return html("figure", { class: "source" }, html("figcaption", {}, title), html("pre", {}, lines.map(line)));
}

function tableBlock({ title, columns, rows, closed }) {
  const summary = html("summary", {}, closed ? `${title} (${rows.length})` : title);
  return html("details", { open: !closed }, summary, tableOf(columns, html("tbody", {}, rows.map(tableRow))));
}

const BLOCKS = {
  paragraph: paragraphBlock,
  source: sourceBlock,
  table: tableBlock,
  chart: chartBlock,
  bars: barsBlock,
  graphs: graphsBlock,
  ops: opsBlock,
};

function followTheme() {
  const theme = document.documentElement.dataset;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const follow = () => (theme.theme = prefersDark.matches ? "dark" : "light");
  prefersDark.addEventListener("change", follow);
  document.getElementById("theme").addEventListener("click", () => (theme.theme = theme.theme === "dark" ? "light" : "dark"));
  follow();
}

function buildPage() {
  document.title = `nananalyze: ${data.headline.replaceAll("`", "")}`;
  const badge = html("span", { class: `badge ${data.verdict}` }, data.verdict);
  const main = document.querySelector("main");
  main.append(html("header", {}, html("h1", {}, badge, prose(data.headline)), html("p", { class: "faint" }, data.subtitle)));
  for (const { title, blocks } of data.sections) {
    const id = title.toLowerCase();
    main.append(html("section", { id }, html("h2", {}, title), blocks.map((block) => BLOCKS[block.type](block))));
    document.getElementById("links").append(html("a", { href: `#${id}` }, title));
  }
  const subject = opsById.get(data.subject);
  const hint = html("p", { class: "faint" }, "Click a box in the graph or an op in a table to see it here.");
  document.getElementById("details").append(html("div", {}, subject ? opDetails(subject) : hint));
}

followTheme();
buildPage();
