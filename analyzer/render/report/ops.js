const ROWS_AT_A_TIME = 200;
const KIND_WORDS = { nan: ["nan"], inf: ["inf", "-inf"], "+inf": ["inf"], "-inf": ["-inf"] };
const RANKS = { culprit: 0, parts: 0, born: 1, carries: 3, harmless: 4, ordinary: 5, mask: 6 };
const MAKES_THE_NAMED_TENSOR = 2;

function searchOps(q) {
  address.go({ q, marked: null, box: null, at: "ops" });
  scrollToSection("ops");
}

function opRow(op) {
  const output = op.outputs.find(([, contents]) => NON_FINITE.test(contents)) ?? op.outputs[0];
  const cells = [op.id, op.title, op.module, op.line, output ? `${output[0]}: ${output[1]}` : "", MARKS[op.style] ?? ""];
  const [read, made] = [op.inputs, op.outputs].map((values) => values.map(([form]) => form).join(" ").toLowerCase());
  const text = [op.title, op.module, op.line, op.phase, op.code, MARKS[op.style], read, made].join(" ").toLowerCase();
  // A mask's -inf is in every op up to the softmax that reads it.
  const isMask = ["harmless", "holds"].includes(op.style) && String(op.kinds) === "-inf";
  const [step, index] = op.id.split(":").map(Number);
  return { cells, op: op.id, style: op.style, kinds: op.kinds, isMask, step, index, text, made };
}

// "nan" and "inf" ask for what an op made, "3:" for a step, "3:17" for an op and "3:17-40" for a run of ops.
function testFor(word) {
  if (Object.hasOwn(KIND_WORDS, word)) return (row) => row.kinds.some((kind) => KIND_WORDS[word].includes(kind));
  const [, step, first, last = first] = word.match(/^(\d+):(?:(\d+)(?:-(\d+))?)?$/) ?? [];
  if (step) return (row) => row.step === Number(step) && (!first || (row.index >= Number(first) && row.index <= Number(last)));
  return (row) => row.text.includes(word);
}

function matching(rows, query, onlyMarked) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const tests = words.map(testFor);
  const found = rows.filter((row) => (!onlyMarked || (row.style && !row.isMask)) && tests.every((test) => test(row)));
  const subjects = words.filter((word) => !/^\d+:/.test(word));
  if (!subjects.length) return found;
  const names = subjects.filter((word) => !Object.hasOwn(KIND_WORDS, word));
  function rank(row) {
    const usual = RANKS[row.isMask ? "mask" : row.style] ?? RANKS.ordinary;
    const madeIt = !row.isMask && names.some((name) => row.made.includes(name));
    return madeIt ? Math.min(usual, MAKES_THE_NAMED_TENSOR) : usual;
  }
  return found.sort((a, b) => rank(a) - rank(b));
}

// One search is one entry of the history, however many keys it took.
function searchField() {
  let typed = null;
  function input() {
    address.go({ q: field.value || null, at: "ops" }, { replace: typed === String(address.state) });
    typed = String(address.state);
  }
  const placeholder = "nan, inf, an op, module, line or tensor, or 3: for step 3";
  const attributes = { type: "search", class: "grow", placeholder, "aria-label": "Search ops" };
  const field = html("input", { ...attributes, input, change: () => (typed = null) });
  return field;
}

function opsBlock({ total }) {
  const rows = data.ops.map(opRow);
  const body = html("tbody");
  const list = tableOf(["id", "op", "module", "line", "output", "mark"], body);
  const count = html("span", { class: "faint", id: "op-count" });
  const more = button("Show more", showMore);
  const search = searchField();
  const onlyMarked = html("input", { type: "checkbox", change: () => address.go({ marked: onlyMarked.checked ? 1 : null, at: "ops" }) });
  let matches;

  function filter() {
    const query = address.get("q") ?? "";
    if (search.value !== query) search.value = query;
    onlyMarked.checked = Boolean(address.get("marked"));
    matches = matching(rows, query, onlyMarked.checked);
    const kept = rows.length < total ? ` kept here, out of ${total.toLocaleString("en")}` : "";
    count.textContent = `${matches.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} ops${kept}`;
    body.replaceChildren();
    showMore();
    list.scrollTop = 0;
  }

  function showMore() {
    body.append(...matches.slice(body.children.length, body.children.length + ROWS_AT_A_TIME).map(tableRow));
    more.hidden = body.children.length === matches.length;
  }

  address.watch(["q", "marked"], filter);
  return [html("div", { class: "toolbar" }, search, html("label", {}, onlyMarked, " marked only")), list, html("p", {}, count, " ", more)];
}
