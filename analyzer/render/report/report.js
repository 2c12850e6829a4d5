const NEAR_LINES = { before: 2, after: 1 };

function paragraphBlock({ text, style, label, op }) {
  return html("p", { class: style }, label && html("strong", {}, `${label}: `), prose(text), op && [" ", opLink(op, `op ${op}`)]);
}

// Other lines give way to the marked one, until the reader asks for them.
function sourceBlock({ title, lines, marked, style }) {
  const isNear = (number) => number >= marked - NEAR_LINES.before && number <= marked + NEAR_LINES.after;
  const place = (number) => (number === marked ? `marked ${style}` : isNear(number) ? "near" : "far");
  const line = ([number, text]) => {
    const [indent, code] = [text.slice(0, text.length - text.trimStart().length), text.trimStart()];
    const parts = [html("span", { class: "number" }, String(number)), html("span", { class: "indent" }, indent), html("code", {}, code)];
    return html("div", { class: place(number) }, parts);
  };
  const toggle = button("More lines", () => toggle.setAttribute("aria-pressed", figure.classList.toggle("whole")));
  const caption = html("figcaption", {}, html("span", {}, title), lines.length > 1 && toggle);
  const figure = html("figure", { class: "source" }, caption, html("pre", {}, lines.map(line)));
  return figure;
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

const THEME_KEY = "nananalyze-theme";

// The system's theme, unless the reader chose the other one here or in another report.
function followTheme() {
  const page = document.documentElement.dataset;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const system = () => (prefersDark.matches ? "dark" : "light");
  const follow = () => (page.theme = unlessForbidden(() => localStorage.getItem(THEME_KEY)) ?? system());
  prefersDark.addEventListener("change", follow);
  document.getElementById("theme").addEventListener("click", () => {
    page.theme = page.theme === "dark" ? "light" : "dark";
    unlessForbidden(() => (page.theme === system() ? localStorage.removeItem(THEME_KEY) : localStorage.setItem(THEME_KEY, page.theme)));
  });
  follow();
}

function scrollToSection(id) {
  if (id === "finding") scrollTo(0, 0); // the headline is above it
  else document.getElementById(id)?.scrollIntoView();
}

function sectionLink(id, title) {
  function click(event) {
    event.preventDefault(); // which would drop the rest of the address
    address.go({ at: id });
    scrollToSection(id);
  }
  return html("a", { href: `#${id}`, click }, title);
}

function buildPage() {
  document.title = `nananalyze: ${data.headline.replaceAll("`", "")}`;
  const badge = html("span", { class: `badge ${data.verdict}` }, data.verdict);
  const main = document.querySelector("main");
  main.append(html("header", {}, html("h1", {}, badge, prose(data.headline)), html("p", { class: "faint" }, data.subtitle)));
  for (const { title, blocks } of data.sections) {
    const id = title.toLowerCase();
    main.append(html("section", { id }, html("h2", {}, title), blocks.map((block) => BLOCKS[block.type](block))));
    document.getElementById("links").append(sectionLink(id, title));
  }
}

followTheme();
buildPage();
followSelection();
scrollToSection(address.get("at"));
